"""Matrices in E4M3 with a scale for each row, and how one passes from its kernel to the next matmul.

A kernel that writes a tensor in FP8 as well attaches that copy to the tensor's memory. So the copy follows
a gradient through autograd, and a value that was summed or changed on the way is quantised afresh.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.ops.linear.formats import as_rows
from flag_gems.ops.quantized.ops import quantize_op, quantize_reference
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.torch_adapter import version_of

E4M3 = torch.float8_e4m3fn
_ATTACHED = "flag_gems_fp8"


class Fp8Rows(NamedTuple):
    values: Tensor
    scales: Tensor
    """Of the values' shape, with a last size of 1."""


def quantize_rows(x: Tensor) -> Fp8Rows:
    """A pass of its own."""
    return Fp8Rows(*quantize_op(as_rows(x), E4M3, "row"))


def attach(x: Tensor, values: Tensor | None, scales: Any) -> Tensor:
    if values is not None:
        vars(x.untyped_storage())[_ATTACHED] = Fp8Rows(values, scales), _state(x)
    return x


def only_in_fp8(shape: torch.Size, dtype: torch.dtype, values: Tensor | None, scales: Any) -> Tensor:
    """Stands for a tensor that only FP8 matmuls read, so that it was not written in its own dtype."""
    return attach(torch.empty(shape, dtype=dtype, device="meta"), values, scales)


def in_fp8(x: Tensor) -> Fp8Rows:
    """The copy that is attached to x, which is then let go, or else a new one."""
    rows, state = vars(x.untyped_storage()).pop(_ATTACHED, (None, None))
    return rows if state == _state(x) else quantize_rows(x)


def _state(x: Tensor) -> tuple[Any, ...]:
    return x.numel(), x.shape[-1], x.dtype, x.is_contiguous(), x.is_inference() or version_of(x)


# For the ops' references and planners.


def rows_reference(x: Any, is_wanted: bool = True) -> tuple[Any, Any]:
    return quantize_reference(as_rows(x), E4M3, "row") if is_wanted else (None, None)


def empty_rows(ctx: Context, rows: int, width: int, is_wanted: bool = True) -> tuple[Any, Any]:
    if not is_wanted:
        return None, None
    ctx.require_dtypes((E4M3,), E4M3)
    return ctx.empty((rows, width), E4M3), ctx.empty((rows, 1), torch.float32)


def require_rows(ctx: Context, values: TensorSpec, scales: TensorSpec) -> None:
    ctx.require_dtypes((E4M3,), values)
    fits = (scales.shape, scales.dtype) == ((*values.shape[:-1], 1), torch.float32) and scales.contiguous
    require(fits, "each row must have a scale of float32")
    require(values.numel and (values.strides[-1] == 1 or values.shape[-1] == 1), "rows are empty or strided")
