"""What ATen's norms accept as parameters and statistics."""

import torch

from flag_gems.ops.layout.planner import contiguous
from flag_gems.ops.tile.dtypes import math_dtype
from flag_gems.ops.tile.sizes import ALL_FLOATS
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec


def parameter_dtype(
    ctx: Context, x: TensorSpec, *parameters: TensorSpec | None, may_be_wider: bool
) -> torch.dtype:
    """The one dtype of those that are given: x's, or fp32 beside a half type where that is allowed."""
    ctx.require_dtypes(ALL_FLOATS, x)
    dtypes = {parameter.dtype for parameter in parameters if parameter} or {x.dtype}
    allowed = (x.dtype, math_dtype(x.dtype)) if may_be_wider else (x.dtype,)
    require(len(dtypes) == 1 and dtypes <= set(allowed), "the parameters' dtypes do not suit the input")
    return dtypes.pop()


def require_per_channel(channels: int, *parameters: TensorSpec | None) -> None:
    require(all(x.shape == (channels,) for x in parameters if x), "a parameter does not match the channels")


def flat(ctx: Context, parameter: TensorSpec | None) -> TensorSpec | None:
    return parameter and contiguous(ctx, parameter)
