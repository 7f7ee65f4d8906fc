"""Sorts the slots by expert, runs two grouped products with the gate between, and sums each token's rows."""

from typing import Any

import torch

from flag_gems.ops.gate.kernels import gated
from flag_gems.ops.gate.reference import ACTIVATIONS
from flag_gems.ops.gemm.grouped_planner import multiply_row_groups
from flag_gems.ops.layout.planner import contiguous, contiguous_copy
from flag_gems.ops.mapping.operands import As, Constant
from flag_gems.ops.mapping.planner import map_elements, zeros
from flag_gems.ops.moe import cases, kernels, reference, tiles
from flag_gems.ops.moe.router_planner import ID_DTYPES
from flag_gems.ops.tile.sizes import FLOATS, ceil_div, power_of_two
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec


@declare(
    "fused_experts",
    aliases=("fused_experts_impl",),
    writes=("x",),
    reference=reference.fused_experts,
    cases=cases.fused_experts,
)
def fused_experts(
    ctx: Context,
    x: TensorSpec,
    w1: TensorSpec,
    w2: TensorSpec,
    weights: TensorSpec,
    ids: TensorSpec,
    expert_map: TensorSpec | None,
    activation: str,
    weigh_input: bool,
    inplace: bool = False,
) -> TensorSpec:
    ctx.require_dtypes(FLOATS, x, w1, w2, weights)
    ctx.require_dtypes(ID_DTYPES, ids, expert_map)
    require(x.dtype == w1.dtype == w2.dtype, "dtypes differ")
    require(activation in ACTIVATIONS, "no such activation")
    require(w2.ndim == 3 and ids.ndim == 2, "w2 must have 3 dimensions and the ids 2")
    (experts, width, inner), slots = w2.shape, ids.numel
    shapes = (ids.shape[0], width), (experts, 2 * inner, width), ids.shape
    require((x.shape, w1.shape, weights.shape) == shapes, "shapes do not match")
    require(expert_map is None or expert_map.ndim == 1, "the expert map is not a vector")
    require(max(slots, slots * max(width, 2 * inner) // 256) < INT32_LIMIT, "too many tokens")
    if inplace:
        ctx.require_writable(x, weights)
    if not (slots and w2.numel):
        require(not inplace, "there is nothing to multiply")
        return zeros(ctx, x.shape, x.dtype)

    weights = contiguous(ctx, weights)
    places, ends = _sort_slots(ctx, ids, expert_map, experts)
    rows, projected, hidden = (ctx.empty((slots, size), x.dtype) for size in (width, 2 * inner, inner))
    _spread(ctx, x, rows, places, weights if weigh_input else None)
    multiply_row_groups(ctx, rows, w1.transpose(1, 2), projected, ends)
    halves = (As(projected.narrow(1, start, inner), torch.float32) for start in (0, inner))
    map_elements(ctx, gated, [hidden], *halves, Constant(activation))
    multiply_row_groups(ctx, hidden, w2.transpose(1, 2), rows, ends)
    out = x if inplace else ctx.empty(x.shape, x.dtype)
    _collect(ctx, out, rows, places, None if weigh_input else weights)
    ctx.flops += 6 * slots * width * inner
    return out


def _sort_slots(
    ctx: Context, ids: TensorSpec, expert_map: TensorSpec | None, experts: int
) -> tuple[TensorSpec, TensorSpec]:
    """Each slot's place, and where each expert's places end."""
    places, ends = ctx.empty(ids.shape, torch.int32), ctx.empty((experts,), torch.int32)
    block = tiles.elements(ctx.target)
    ctx.launch(
        kernels.place_slots,
        experts,
        ids=contiguous(ctx, ids),
        expert_map=expert_map and contiguous(ctx, expert_map),
        places=places,
        ends=ends,
        slots=ids.numel,
        mapped=expert_map.numel if expert_map else 0,
        experts=experts,
        BLOCK=power_of_two(ids.numel, most=block) if ctx.target.tiles == "interpreter" else block,
        INDEX=ctx.index_type(places),
    )
    return places, ends


def _spread(
    ctx: Context, x: TensorSpec, rows: TensorSpec, places: TensorSpec, weights: TensorSpec | None
) -> None:
    if x.strides[1] != 1 or not x.aligned:  # Each token is read k times, so those reads should be wide.
        x = contiguous_copy(ctx, x)
    ctx.launch(
        kernels.spread_tokens,
        **_tiling(ctx, *rows.shape),
        rows=rows,
        places=places,
        weights=weights,
        k=places.shape[1],
        **strided("x", x, "row"),
        slots=places.numel,
        INDEX=ctx.index_type(x, rows),
    )


def _collect(
    ctx: Context, out: TensorSpec, rows: TensorSpec, places: TensorSpec, weights: TensorSpec | None
) -> None:
    ctx.launch(
        kernels.collect_tokens,
        **_tiling(ctx, *out.shape),
        rows=rows,
        places=places,
        weights=weights,
        k=places.shape[1],
        **strided("out", out, "row", "col"),
        tokens=out.shape[0],
        INDEX=ctx.index_type(out, rows),
    )


def _tiling(ctx: Context, count: int, width: int) -> dict[str, Any]:
    rows, cols = tiles.row_tile(count, width, ctx.target)
    programs = ceil_div(count, rows) * ceil_div(width, cols)
    return {"programs": programs, "width": width, "ROWS": rows, "COLS": cols}
