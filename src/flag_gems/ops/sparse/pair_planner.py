"""Packs 2:4 weights, unpacks them, and multiplies by them."""

import torch

from flag_gems.ops.gemm.epilogue_kernels import scale_and_add
from flag_gems.ops.gemm.template import Epilogue, Variation, multiply
from flag_gems.ops.gemm.tiles import FEW_ROWS
from flag_gems.ops.layout.planner import as_matrix, contiguous, with_contiguous_rows
from flag_gems.ops.mapping.planner import map_elements
from flag_gems.ops.sparse import cases, pair_kernels, reference
from flag_gems.ops.tile.sizes import FLOATS, ceil_div, gather_cost, power_of_two
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec


@declare("pack_2_4", reference=reference.pack_2_4, cases=cases.pack_2_4)
def pack_2_4(ctx: Context, weight: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    ctx.require_dtypes(FLOATS, weight)
    require(weight.ndim == 2 and weight.shape[1] % 8 == 0, "the rows are not a multiple of 8 long")
    rows, cols = weight.shape
    values, positions = ctx.empty((rows, cols // 2), weight.dtype), ctx.empty((rows, cols // 8), torch.uint8)
    outputs = [*_interleaved(values, 4), positions]
    map_elements(ctx, pair_kernels.pack_eight, outputs, *_interleaved(weight, 8), cost=4)
    return values, positions


@declare("unpack_2_4", reference=reference.unpack_2_4, cases=cases.unpack_2_4)
def unpack_2_4(ctx: Context, values: TensorSpec, positions: TensorSpec) -> TensorSpec:
    return _unpack(ctx, *_packed(ctx, values, positions))


@declare("linear_2_4", reference=reference.linear_2_4, cases=cases.linear_2_4)
def linear_2_4(
    ctx: Context, x: TensorSpec, values: TensorSpec, positions: TensorSpec, bias: TensorSpec | None
) -> TensorSpec:
    values, positions = _packed(ctx, values, positions)
    n, k = values.shape[0], 2 * values.shape[1]
    require(all(other is None or other.dtype == x.dtype for other in (values, bias)), "dtypes differ")
    require(x.shape[-1:] == (k,) and (bias is None or bias.shape == (n,)), "shapes do not multiply")
    require(k, "the weight has no columns")
    out = ctx.empty((*x.shape[:-1], n), x.dtype)
    if not out.numel:
        return out

    a = with_contiguous_rows(ctx, as_matrix(ctx, x, x.ndim - 1)).unsqueeze(0)
    c = out.view((1, a.shape[1], n), (0, n, 1))
    epilogue = Epilogue() if bias is None else Epilogue(scale_and_add, extra=bias.expand(c.shape))
    # Past a few rows, each band of them would unpack the weight again. A cube core cannot unpack at all.
    if a.shape[1] > FEW_ROWS or ctx.target.tiles == "cube":
        multiply(ctx, a, _unpack(ctx, values, positions).transpose(0, 1).unsqueeze(0), c, epilogue)
    else:
        # The step loads the weight for itself. A row of a, repeated, gives the template b's shape and layout.
        stand_in = a.view((1, k, n), (0, 1, 0))
        arguments = values, positions, k // 2, k // 8
        variation = Variation("2:4", {"add_step": pair_kernels.add_unpacked_step}, arguments)
        multiply(ctx, a, stand_in, c, epilogue, variation)
    return out


def _interleaved(x: TensorSpec, ways: int) -> list[TensorSpec]:
    """`x[:, first::ways]` for each `first`."""
    (rows, cols), (down, across) = x.shape, x.strides
    return [x.view((rows, cols // ways), (down, across * ways), first * across) for first in range(ways)]


def _packed(ctx: Context, values: TensorSpec, positions: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    ctx.require_dtypes(FLOATS, values)
    require(positions.ndim == 2 and positions.dtype == torch.uint8, "the positions are not a matrix of uint8")
    require(values.shape == (positions.shape[0], 4 * positions.shape[1]), "values and positions do not match")
    require(2 * max(values.shape) < INT32_LIMIT, "a dimension is too long")
    return contiguous(ctx, values), contiguous(ctx, positions)


def _unpack(ctx: Context, values: TensorSpec, positions: TensorSpec) -> TensorSpec:
    rows, cols = values.shape[0], 2 * values.shape[1]
    out = ctx.empty((rows, cols), values.dtype)
    elements = power_of_two(ctx.target.max_block // 4 // gather_cost(ctx.target))
    block_cols = power_of_two(cols, 16, min(elements, 512))
    block_rows = power_of_two(rows, most=elements // block_cols)
    ctx.launch(
        pair_kernels.unpack,
        ceil_div(rows, block_rows) * ceil_div(cols, block_cols),
        values=values,
        positions=positions,
        out=out,
        rows=rows,
        cols=cols,
        values_row=cols // 2,
        positions_row=cols // 8,
        ROWS=block_rows,
        COLS=block_cols,
        INDEX=ctx.index_type(out),
    )
    return out
