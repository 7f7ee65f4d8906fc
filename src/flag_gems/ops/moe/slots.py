"""Plans the sorting of tokens' slots by expert, and the sum that brings their rows back."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from flag_gems.ops.moe import kernels
from flag_gems.ops.moe.ops import elements, row_tile
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.mapping import contiguous, contiguous_copy
from flag_gems.templates.sizes import ceil_div, power_of_two

_SUMMED_ROWS, _SUMMED_COLS = 32, 128
_FEW_STEPS = 4


@dataclass(frozen=True)
class Sorted:
    places: TensorSpec
    """Of each slot."""
    slot_at: TensorSpec
    token_at: TensorSpec
    ends: TensorSpec
    """Of each expert's places."""


@dataclass(frozen=True)
class Rows:
    """An operand of a grouped matmul, with a row for each place."""

    matrix: TensorSpec
    order: Sorted
    picks: TensorSpec | None = None
    """Each place's row of the matrix, if they are not in order."""
    copy: "Callable[[], Rows] | None" = None
    """With picks: copies the rows into order, the first time that it is called."""


def sort_slots(ctx: Context, ids: TensorSpec, expert_map: TensorSpec | None, experts: int) -> Sorted:
    shapes = ids.shape, (ids.numel,), (ids.numel,), (experts,)
    order, block = Sorted(*(ctx.empty(shape, torch.int32) for shape in shapes)), elements(ctx.target)
    # Each step waits for the last one's count, and a multiprocessor has about one program.
    widening = 4 if ctx.target.has_threads and ids.numel > _FEW_STEPS * block else 1
    block *= widening
    ctx.launch(
        kernels.place_slots,
        experts,
        warps=4 * widening,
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


def by_place(ctx: Context, x: TensorSpec, order: Sorted, spare: Callable[[], TensorSpec]) -> Rows:
    """From a row for each token. `spare` gives a buffer with a row for each place, should one be needed."""
    if x.strides[1] != 1 or not x.aligned:  # Each token is read k times, so those reads should be wide.
        x = contiguous_copy(ctx, x)
    copy = functools.cache(lambda: _spread(ctx, x, order, spare()))
    return Rows(x, order, order.token_at, copy) if ctx.target.broadcasts_addresses else copy()


def _spread(ctx: Context, x: TensorSpec, order: Sorted, rows: TensorSpec) -> Rows:
    ctx.launch(
        kernels.spread_tokens,
        **tiling(ctx, *rows.shape),
        rows=rows,
        places=order.places,
        k=order.places.shape[1],
        **strided("x", x, "row"),
        slots=order.places.numel,
        INDEX=ctx.index_type(x, rows),
    )
    return Rows(rows, order)


def sum_by_expert(ctx: Context, sums: TensorSpec, rows: Rows) -> None:
    experts, width = sums.shape
    ctx.launch(
        kernels.sum_places,
        experts * ceil_div(width, _SUMMED_COLS),
        sums=sums,
        rows=rows.matrix,
        ends=rows.order.ends,
        width=width,
        ROWS=_SUMMED_ROWS,
        COLS=_SUMMED_COLS,
        INDEX=ctx.index_type(sums, rows.matrix),
    )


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
