"""Top-k: picks from short rows, and narrows long ones down to short ones."""

import math
from dataclasses import replace

import torch

from flag_gems.ops.mapping.operands import Addresses, Constant, Inside, Position
from flag_gems.ops.mapping.planner import map_elements
from flag_gems.ops.reduce.reductions import MAX, MIN
from flag_gems.ops.reduce.template import reduce_into
from flag_gems.ops.sort import selection_kernels as kernels
from flag_gems.ops.sort import tiles
from flag_gems.ops.sort.ranking import Ranking, key_dtype, merge_sort
from flag_gems.ops.tile.sizes import ceil_div, gather_cost, power_of_two
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.specs import TensorSpec


def select(ctx: Context, ranking: Ranking) -> None:
    length = ranking.x.shape[1]
    if ranking.keep <= tiles.MOST_ROUNDS and length <= tiles.longest_picked_row(ctx.target):
        _pick(ctx, ranking)
    elif length >= 16 * ranking.keep:
        select(ctx, _narrowed(ctx, ranking))
    else:
        merge_sort(ctx, ranking)


def _pick(ctx: Context, ranking: Ranking) -> None:
    rows, block, warps = tiles.picking_tile(ranking.x, ctx.target)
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
