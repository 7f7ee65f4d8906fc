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

from flag_gems.functional.tracing import hidden_from_dynamo

_NUMBERS = frozenset([bool, int, float, complex])
_errand = threading.local()


@hidden_from_dynamo
def _run_errand() -> None:
    _errand.result = _errand.call()


@functools.cache
def _carrier() -> tuple[torch.library.Library, Callable[[], None]]:
    library = torch.library.Library("prims", "FRAGMENT")
    library.define("_flag_gems_with_numbers() -> ()")
    library.impl("_flag_gems_with_numbers", _run_errand, "CPU")
    enter = torch.ops.prims._flag_gems_with_numbers.default._op_dk
    return library, functools.partial(enter, torch._C.DispatchKey.CPU)


@functools.cache
def _tensor_positions(overload: Any) -> tuple[int, ...]:
    arguments = enumerate(overload._schema.arguments)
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
        _errand.call = functools.partial(native, keys, *args, **kwargs)
        try:
            with torch._C.DisableTorchFunction():
                _carrier()[1]()
            return _errand.result
        finally:
            _errand.call = _errand.result = None

    return call
