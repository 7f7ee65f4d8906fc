"""Quantising a matrix."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.quantized import kernels, workloads
from flag_gems.ops.quantized.scalings import BLOCK, LARGEST, SCALINGS, scale_order, scale_shape, spread
from flag_gems.ops.reduce.ops import linalg_vector_norm
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.mapping import As, Constant, fill, map_elements
from flag_gems.templates.sizes import FLOATS, ceil_div, gather_cost, power_of_two, warps_for


def quantize_reference(x: Tensor, dtype: torch.dtype, scaling: str) -> tuple[Tensor, Tensor]:
    x, (rows, cols) = x.detach().float(), x.shape
    down, across = scale_shape(scaling, rows, cols)
    if not x.numel():
        return x.to(dtype), x.new_ones(down, across)
    height, width = {"tensor": (rows, cols), "row": (1, cols), "group": (1, BLOCK), "block": (BLOCK, BLOCK)}[
        scaling
    ]
    padded = F.pad(x.abs(), (0, across * width - cols, 0, down * height - rows))
    magnitude = padded.reshape(down, height, across, width).amax((1, 3))
    scale = (magnitude * (1 / LARGEST[dtype])).clamp(min=2.0**-126).where(magnitude.isfinite(), torch.nan)
    x = x * spread(scale.reciprocal(), x.shape)
    return (x.nan_to_num(0).round() if dtype == torch.int8 else x).to(dtype).contiguous(), scale


_PER_THREAD = 32
_BUFFER_COST = 8
"""Ascend narrows to 8 bits through some 400 bytes of its buffer for each column, so tiles must be narrow."""


@declare(
    "quantize",
    reference=quantize_reference,
    cases=workloads.quantize,
    custom_op=True,
    orders=lambda call: [None, scale_order(call.scaling)],
    falls_back=False,
)
def quantize_op(
    ctx: Context, x: TensorSpec, dtype: torch.dtype, scaling: str
) -> tuple[TensorSpec, TensorSpec]:
    """q has contiguous rows whatever x has, so quantising a transposed view transposes too."""
    ctx.require_dtypes(FLOATS, x)
    ctx.require_dtypes(tuple(LARGEST), dtype)
    require(x.ndim == 2 and max(x.shape) < INT32_LIMIT, "x must be a matrix with sides under 2^31")
    require(scaling in SCALINGS, "no such scaling")
    rows, cols = x.shape
    q = ctx.empty(x.shape, dtype)
    scale = ctx.empty(scale_shape(scaling, rows, cols), torch.float32, scale_order(scaling))
    elements = ctx.target.max_block // 4 // (1 if x.strides[1] == 1 else gather_cost(ctx.target))
    buffered = ctx.target.has_vector_buffer
    require(scaling != "block" or not buffered, f"{ctx.target.name} cannot quantise by blocks")
    if not x.numel:
        fill(ctx, scale, 1.0)
    elif scaling == "block":
        _launch_tiles(ctx, x, q, scale, BLOCK, BLOCK, one_scale=True)
    elif scaling == "group":
        _launch_tiles(ctx, x, q, scale, power_of_two(rows, 1, elements // BLOCK), BLOCK)
    elif scaling == "row" and x.strides[1] == 1 and cols <= ctx.target.max_block and not buffered:
        width = power_of_two(cols, 16)
        _launch_tiles(ctx, x, q, scale, power_of_two(rows, 1, elements // width), width)
    else:
        _in_two_passes(ctx, x, q, scale, (0, 1) if scaling == "tensor" else (1,))
    return q, scale


def _launch_tiles(
    ctx: Context,
    x: TensorSpec,
    q: TensorSpec,
    scale: TensorSpec,
    height: int,
    width: int,
    one_scale: bool = False,
) -> None:
    rows, cols = x.shape
    ctx.launch(
        kernels.quantize_tiles,
        ceil_div(rows, height) * ceil_div(cols, width),
        warps=warps_for(height * width, _PER_THREAD, ctx.target.warp_size),
        **strided("x", x, "row", "col"),
        **strided("scale", scale, "row", "col"),
        q=q,
        rows=rows,
        cols=cols,
        ROWS=height,
        COLS=width,
        ONE_SCALE=one_scale,
        LARGEST=LARGEST[q.dtype],
        INTEGER=q.dtype == torch.int8,
        INDEX=ctx.index_type(x, q),
    )


def _in_two_passes(
    ctx: Context, x: TensorSpec, q: TensorSpec, scale: TensorSpec, dims: tuple[int, ...]
) -> None:
    magnitude = linalg_vector_norm.planner(ctx, x, math.inf, dims, True)
    inverse = ctx.empty(scale.shape, torch.float32)
    largest, integer = Constant(LARGEST[q.dtype]), Constant(q.dtype == torch.int8)
    map_elements(ctx, kernels.scale_and_inverse, [scale, inverse], As(magnitude, torch.float32), largest)
    cost = _BUFFER_COST if ctx.target.has_vector_buffer else 1
    map_elements(ctx, kernels.scaled_down, [q], As(x, torch.float32), inverse, integer, cost=cost)


@quantize_op.public
def quantize(
    x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, scaling: str = "row"
) -> tuple[Tensor, Tensor]:
    """(q, scale), such that q times its scales is near the matrix x. Neither has a gradient."""
    if x.ndim != 2:
        raise ValueError(f"x must be a matrix; found shape {tuple(x.shape)}")
    if dtype not in LARGEST:
        raise ValueError(f"dtype is {dtype}; it must be one of {tuple(LARGEST)}")
    if scaling not in SCALINGS:
        raise ValueError(f"scaling is {scaling!r}; it must be one of {SCALINGS}")
    return quantize_op(x.detach(), dtype, scaling)
