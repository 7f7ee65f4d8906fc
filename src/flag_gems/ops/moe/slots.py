"""Plans the sorting of tokens' slots by expert, and the sum that brings their rows back."""

from dataclasses import dataclass
from typing import Any

import torch

from flag_gems.ops.moe import kernels
from flag_gems.ops.moe.ops import elements, row_tile
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.mapping import contiguous
from flag_gems.templates.sizes import ceil_div, power_of_two


@dataclass(frozen=True)
class Sorted:
    places: TensorSpec
    """Of each slot."""
    slot_at: TensorSpec
    token_at: TensorSpec
    ends: TensorSpec
    """Of each expert's places."""


def sort_slots(ctx: Context, ids: TensorSpec, expert_map: TensorSpec | None, experts: int) -> Sorted:
    shapes = ids.shape, (ids.numel,), (ids.numel,), (experts,)
    order, block = Sorted(*(ctx.empty(shape, torch.int32) for shape in shapes)), elements(ctx.target)
    ctx.launch(
        kernels.place_slots,
        experts,
        **vars(order),
        ids=contiguous(ctx, ids),
        expert_map=expert_map and contiguous(ctx, expert_map),
        slots=ids.numel,
        k=ids.shape[1],
        mapped=expert_map.numel if expert_map else 0,
        experts=experts,
        BLOCK=power_of_two(ids.numel, most=block) if ctx.target.sizes_tiles_per_call else block,
        INDEX=ctx.index_type(order.places),
    )
    return order


def collect(
    ctx: Context, out: TensorSpec, rows: TensorSpec, places: TensorSpec | None, weights: TensorSpec | None
) -> None:
    """With no `places`, the rows are (tokens, k, width)."""
    ctx.launch(
        kernels.collect_tokens,
        **tiling(ctx, *out.shape),
        rows=rows,
        places=places,
        weights=weights,
        k=(places or rows).shape[1],
        **strided("out", out, "row", "col"),
        tokens=out.shape[0],
        INDEX=ctx.index_type(out, rows),
    )


def tiling(ctx: Context, count: int, width: int) -> dict[str, Any]:
    rows, cols = row_tile(count, width, ctx.target)
    programs = ceil_div(count, rows) * ceil_div(width, cols)
    return {"programs": programs, "width": width, "ROWS": rows, "COLS": cols}
