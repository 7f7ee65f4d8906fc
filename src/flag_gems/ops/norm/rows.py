"""Host code that RMSNorm and LayerNorm share. Both see a tensor as a matrix, and normalise its rows."""

import math
from typing import Any

from flag_gems.ops.layout.planner import as_matrix
from flag_gems.ops.norm import kernels, tiles
from flag_gems.ops.tile.sizes import ceil_div, power_of_two
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.specs import TensorSpec


def extent(x: TensorSpec, dims: int) -> tuple[int, int]:
    return math.prod(x.shape[:-dims]), math.prod(x.shape[-dims:])


def matrix_arguments(ctx: Context, dims: int, **tensors: TensorSpec | None) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, tensor in tensors.items():
        matrix = None if tensor is None else as_matrix(ctx, tensor, tensor.ndim - dims)
        arguments |= strided(name, matrix, "row", "col")
    return arguments


def choose_variant(
    ctx: Context, rows: int, width: int, arguments: dict[str, Any], backward: bool, cost: int = 1
) -> tiles.RowVariant:
    matrices = [value for value in arguments.values() if isinstance(value, TensorSpec)]
    gathered = width > 1 and any(x.strides[1] != 1 for x in matrices)
    vectorised = (
        not gathered and width % 16 == 0 and all(x.aligned and x.strides[0] % 16 == 0 for x in matrices)
    )
    problem = tiles.Problem(rows, width, arguments["x"].dtype.itemsize, vectorised, gathered, backward, cost)
    default = tiles.default_variant(problem, ctx.target)
    return ctx.choose(problem.shape_class, default, lambda: tiles.candidates(problem, ctx.target))


def sum_columns(ctx: Context, partials: TensorSpec, out: TensorSpec) -> None:
    rows, width = partials.shape
    # Narrow blocks, so that even one row of the weight spreads over the chip.
    block = power_of_two(ceil_div(width, ctx.target.processors), 32, ctx.target.max_block // 64)
    ctx.launch(
        kernels.sum_columns,
        ceil_div(width, block),
        warps=8,
        x=partials,
        out=out,
        rows=rows,
        width=width,
        ROWS=max(1, min(ctx.target.max_block // 2, 4096) // block),
        BLOCK=block,
        INDEX=ctx.index_type(partials),
    )
