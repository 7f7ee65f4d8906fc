"""Plans the ordering of rows: all of each, or its first few."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton.language as tl

from flag_gems.backends import Target
from flag_gems.ops.sorting import kernels
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates import sizes
from flag_gems.templates.mapping import (
    Addresses,
    Constant,
    Inside,
    Position,
    as_matrix,
    copy,
    map_elements,
    with_contiguous_rows,
)
from flag_gems.templates.reduction import MAX, MIN, reduce_into
from flag_gems.templates.sizes import ceil_div, gather_cost, power_of_two, warps_for

# Tile sizes for sorting. They are reasoned from register counts, not measured.

LONGEST_RUN = 128
"""Counting costs each element a comparison with its whole run. Past this, a merge is worth its launch."""
_MERGED_RUN = 64
MOST_ROUNDS = 64
"""The most elements worth picking from a row one at a time."""


@dataclass(frozen=True)
class RunTile:
    run: int
    runs: int
    step: int
    """Rivals that each element meets at once."""


def run_tile(x: TensorSpec, target: Target) -> RunTile:
    rows, length = x.shape
    run = power_of_two(length) if length <= LONGEST_RUN else _MERGED_RUN
    if target.sizes_tiles_per_call:
        runs = power_of_two(rows * ceil_div(length, run), most=max(target.max_block // run // run, 1))
        return RunTile(run, runs, run)
    elements = target.max_block // 16 if target.has_vector_buffer else 4 * target.warp_size * 8
    return RunTile(run, max(elements // run, 1), 1)


def longest_picked_row(target: Target) -> int:
    return min(4096, target.max_block // 8 if target.has_vector_buffer else target.max_block)


def picking_tile(x: TensorSpec, target: Target) -> tuple[int, int, int]:
    """Rows, columns and warps. A short row stays within one warp, whose reductions need no barrier."""
    rows, block = x.shape[0], power_of_two(x.shape[1])
    if target.sizes_tiles_per_call:
        return power_of_two(rows, most=max(target.max_block // block, 1)), block, 1
    elements = longest_picked_row(target) if target.has_vector_buffer else 8 * target.warp_size
    return max(elements // block, 1), block, warps_for(block, 8, target.warp_size)


# One request to order rows, and the merge sort that answers any such request.


@dataclass(frozen=True)
class Ranking:
    """The first `keep` elements of each row of x, in order, for the contiguous `values` and `indices`."""

    x: TensorSpec
    """A matrix with contiguous rows."""
    descending: bool
    keep: int
    values: TensorSpec | None
    indices: TensorSpec
    labels: TensorSpec | None = None
    """Contiguous, of x's shape: what to store in `indices` in place of each element's column."""

    def arguments(self, ctx: Context) -> dict[str, Any]:
        rows, length = self.x.shape
        # A merge looks up to four runs past a row's end.
        wide = max(self.x.numel, 4 * length) >= INT32_LIMIT
        return {
            "x": self.x,
            "labels": self.labels,
            "values": self.values,
            "indices": self.indices,
            "rows": rows,
            "length": length,
            "keep": self.keep,
            "x_row": self.x.strides[0],
            "DESCENDING": self.descending,
            "INDEX": tl.int64 if wide else ctx.index_type(self.x),
        }


Method = Callable[[Context, Ranking], None]


def key_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of `kernels.order_key`."""
    return torch.int64 if dtype.itemsize == 8 else torch.int32


def rank_along(
    ctx: Context, method: Method, x: TensorSpec, dim: int, descending: bool, outs: Sequence[TensorSpec]
) -> None:
    """Has `method(ctx, ranking)` fill `outs`, the values and the indices, whatever the strides."""
    if not outs[0].numel:
        return
    order = [*(other for other in outs[0].order if other != dim), dim]
    x, *outs = (own.permute(*order) if own.ndim else own.unsqueeze(0) for own in (x, *outs))
    values, indices = (out if out.contiguous else ctx.empty(out.shape, out.dtype) for out in outs)
    matrix = with_contiguous_rows(ctx, as_matrix(ctx, x, x.ndim - 1))
    method(ctx, Ranking(matrix, descending, values.shape[-1], values, indices))
    for written, out in zip((values, indices), outs, strict=True):
        if written is not out:
            copy(ctx, written, out)


def merge_sort(ctx: Context, ranking: Ranking) -> None:
    x, shared = ranking.x, ranking.arguments(ctx)
    rows, length = x.shape
    tile = run_tile(x, ctx.target)
    shifts = range(tile.run.bit_length() - 1, (length - 1).bit_length(), 2)
    dtypes = key_dtype(x.dtype), torch.int64 if shared["INDEX"] == tl.int64 else torch.int32
    buffers = [[ctx.empty(x.shape, dtype) for dtype in dtypes] for _ in shifts[:2]]
    # The keys and columns that each launch writes. The last one writes the results instead.
    stages: list[Sequence[TensorSpec | None]] = [buffers[done % 2] for done in range(len(shifts))]
    stages.append((None, None))

    runs = rows * ceil_div(length, tile.run)
    ctx.launch(
        kernels.sort_runs,
        ceil_div(runs, tile.runs),
        **shared,
        out_keys=stages[0][0],
        out_cols=stages[0][1],
        runs=runs,
        RUNS=tile.runs,
        RUN=tile.run,
        STEP=tile.step,
    )
    block = sizes.search_block(x.numel, ctx.target)
    for shift, (keys, cols), (out_keys, out_cols) in zip(shifts, stages, stages[1:], strict=False):
        ctx.launch(
            kernels.merge_runs,
            ceil_div(x.numel, block),
            **shared,
            keys=keys,
            cols=cols,
            out_keys=out_keys,
            out_cols=out_cols,
            count=x.numel,
            shift=shift,
            BLOCK=block,
        )


# Top-k: picks from short rows, and narrows long ones down to short ones.


def select(ctx: Context, ranking: Ranking) -> None:
    length = ranking.x.shape[1]
    if ranking.keep <= MOST_ROUNDS and length <= longest_picked_row(ctx.target):
        _pick(ctx, ranking)
    elif length >= 16 * ranking.keep:
        select(ctx, _narrowed(ctx, ranking))
    else:
        merge_sort(ctx, ranking)


def _pick(ctx: Context, ranking: Ranking) -> None:
    rows, block, warps = picking_tile(ranking.x, ctx.target)
    programs = ceil_div(ranking.x.shape[0], rows)
    shared, keep = ranking.arguments(ctx), power_of_two(ranking.keep)
    ctx.launch(kernels.pick, programs, warps=warps, **shared, ROWS=rows, BLOCK=block, KEEP=keep)


def _narrowed(ctx: Context, ranking: Ranking) -> Ranking:
    """The same request of fewer elements: the top k lie in the k chunks whose own best are best."""
    x, keep = ranking.x, ranking.keep
    rows, length = x.shape
    # Near the square root, there are as many chunks to rank as there are candidates afterwards.
    chunk = 2 ** round(math.log2(length / keep) / 2)
    chunks, remainder = divmod(length, chunk)
    index = torch.int32 if x.span < INT32_LIMIT and not ranking.labels else torch.int64

    bests, kept = ctx.empty((rows, chunks), key_dtype(x.dtype)), ctx.empty((rows, keep), index)
    best = replace(MAX if ranking.descending else MIN, prepare=kernels.ascending_key, state=key_dtype)
    reduce_into(ctx, best, x.view((rows, chunks, chunk), (x.strides[0], chunk, 1)), [2], bests)
    select(ctx, Ranking(bests, ranking.descending, keep, None, kept))

    shape = (rows, keep * chunk + remainder)
    candidates, labels = ctx.empty(shape, x.dtype), ctx.empty(shape, index)
    starts = [own and Addresses(own, (own.strides[0], 0, 0)) for own in (x, ranking.labels)]
    operands = (Position.along(2, 3), *starts, Inside(), Constant(chunk))

    def gather(numbers: TensorSpec | int, count: int, length: int, start: int) -> None:
        outs = [out.view((rows, count, length), (shape[1], chunk, 1), start) for out in (candidates, labels)]
        map_elements(ctx, kernels.candidate, outs, numbers, *operands, cost=gather_cost(ctx.target))

    gather(kept.unsqueeze(2), keep, chunk, 0)
    gather(chunks, 1, remainder, keep * chunk)  # What no chunk holds is always a candidate.
    return replace(ranking, x=candidates, labels=labels)
