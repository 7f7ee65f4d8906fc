"""Stands in for the ATen kernels that wrap a Python number in a tensor on the device, as `2 ** x` does.

They pass it to other ops, and PyTorch fails an assertion if a Python kernel is registered for one of those.
So while any is, the number becomes an ordinary tensor, of the dtype that wrapping would have led to.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flag_gems.runtime.registry import aten_overload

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
