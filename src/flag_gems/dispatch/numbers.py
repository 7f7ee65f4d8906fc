"""Hands a call back to PyTorch when a Python number stands where its schema has a tensor.

`x * 0.5` reaches a Python kernel with a float for the tensor that wrapped it. Wrapping it again in an
ordinary tensor would change promotion, and PyTorch makes the special kind only while it calls certain ops,
those of its `prims` namespace among them. So the call is made from inside one of those.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flag_gems.runtime.registry import aten_overload
from flag_gems.runtime.torch_adapter import DispatchKey, disable_torch_function, kernel_at, schema_of
from flag_gems.runtime.tracing import hidden_from_dynamo

_NUMBERS = frozenset([bool, int, float, complex])
_pending = threading.local()


@hidden_from_dynamo
def _run_pending() -> None:
    _pending.result = _pending.call()


@functools.cache
def _carrier() -> tuple[torch.library.Library, Callable[[], None]]:
    library = torch.library.Library("prims", "FRAGMENT")
    library.define("_flag_gems_with_numbers() -> ()")
    library.impl("_flag_gems_with_numbers", _run_pending, "CPU")
    return library, kernel_at(torch.ops.prims._flag_gems_with_numbers.default, DispatchKey.CPU)


@functools.cache
def _tensor_positions(overload: Any) -> tuple[int, ...]:
    arguments = enumerate(schema_of(overload).arguments)
    return tuple(i for i, argument in arguments if str(argument.type) == "Tensor" and not argument.kwarg_only)


def accepting_numbers(overload: Any, native: Callable[..., Any]) -> Callable[..., Any]:
    """`native(keys, *args, **kwargs)` is a boxed kernel of `overload`."""
    positions = _tensor_positions(overload)

    def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
        for position in positions:
            if type(args[position]) in _NUMBERS:
                break
        else:
            return native(keys, *args, **kwargs)
        _pending.call = functools.partial(native, keys, *args, **kwargs)
        try:
            with disable_torch_function():
                _carrier()[1]()
            return _pending.result
        finally:
            _pending.call = _pending.result = None

    return call


# Stands in for the ATen kernels that wrap a Python number in a tensor on the device, as `2 ** x` does.
#
# They pass it to other ops, and PyTorch fails an assertion if a Python kernel is registered for one of those.
# So while any is, the number becomes an ordinary tensor, of the dtype that wrapping would have led to.

_ON_TENSORS = {
    "pow.Scalar": "pow.Tensor_Tensor_out",
    "pow.Scalar_out": "pow.Tensor_Tensor_out",
    "isin.Scalar_Tensor": "isin.Tensor_Tensor",
    "isin.Scalar_Tensor_out": "isin.Tensor_Tensor_out",
    "bucketize.Scalar": "bucketize.Tensor",
    "bucketize.Scalar_out": "bucketize.Tensor_out",
    "searchsorted.Scalar": "searchsorted.Tensor",
    "searchsorted.Scalar_out": "searchsorted.Tensor_out",
}
OVERLOADS = tuple(_ON_TENSORS)
_WRAPPED_AS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def unwrapping(overload: Any) -> Callable[..., Any] | None:
    """A boxed kernel for `overload`, if it is one of these."""
    name = overload.name().removeprefix("aten::")
    return functools.partial(_call, name) if name in _ON_TENSORS else None


def _call(name: str, keys: Any, first: Any, second: Any, **kwargs: Any) -> Tensor:
    number, tensor = (second, first) if isinstance(first, Tensor) else (first, second)
    dtype = torch.result_type(tensor, number)
    plain = torch.scalar_tensor(number, dtype=_WRAPPED_AS[type(number)], device=tensor.device)
    if not name.startswith("isin"):  # It compares views, which are not wrapped and so keep their width.
        plain = plain.to(dtype)
    if name == "pow.Scalar":  # Its result is contiguous.
        kwargs["out"] = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
    operands = (tensor, plain) if tensor is first else (plain, tensor)
    return aten_overload(_ON_TENSORS[name])(*operands, **kwargs)
