"""Quantises a matrix."""

import math

import torch

from flag_gems.ops.mapping.operands import As, Constant
from flag_gems.ops.mapping.planner import fill, map_elements
from flag_gems.ops.quantized import cases, kernels, reference
from flag_gems.ops.quantized.formats import BLOCK, LARGEST, SCALINGS, scale_order, scale_shape
from flag_gems.ops.reduce.planner import linalg_vector_norm
from flag_gems.ops.tile.sizes import FLOATS, ceil_div, gather_cost, power_of_two, warps_for
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec

_PER_THREAD = 32
_CUBE_COST = 8
"""Ascend narrows to 8 bits through some 400 bytes of its buffer for each column, so tiles must be narrow."""


@declare("quantize", reference=reference.quantize, cases=cases.quantize)
def quantize(ctx: Context, x: TensorSpec, dtype: torch.dtype, scaling: str) -> tuple[TensorSpec, TensorSpec]:
    """q has contiguous rows whatever x has, so quantising a transposed view transposes too."""
    ctx.require_dtypes(FLOATS, x)
    ctx.require_dtypes(tuple(LARGEST), dtype)
    require(x.ndim == 2 and max(x.shape) < INT32_LIMIT, "x must be a matrix with sides under 2^31")
    require(scaling in SCALINGS, "no such scaling")
    rows, cols = x.shape
    q = ctx.empty(x.shape, dtype)
    scale = ctx.empty(scale_shape(scaling, rows, cols), torch.float32, scale_order(scaling))
    elements = ctx.target.max_block // 4 // (1 if x.strides[1] == 1 else gather_cost(ctx.target))
    cube = ctx.target.tiles == "cube"
    require(scaling != "block" or not cube, f"{ctx.target.name} cannot quantise by blocks")
    if not x.numel:
        fill(ctx, scale, 1.0)
    elif scaling == "block":
        _launch_tiles(ctx, x, q, scale, BLOCK, BLOCK, one_scale=True)
    elif scaling == "group":
        _launch_tiles(ctx, x, q, scale, power_of_two(rows, 1, elements // BLOCK), BLOCK)
    elif scaling == "row" and x.strides[1] == 1 and cols <= ctx.target.max_block and not cube:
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
    cost = _CUBE_COST if ctx.target.tiles == "cube" else 1
    map_elements(ctx, kernels.scaled_down, [q], As(x, torch.float32), inverse, integer, cost=cost)
