"""One request to order rows, and the merge sort that answers any such request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from flag_gems.ops.layout.planner import as_matrix, with_contiguous_rows
from flag_gems.ops.mapping.planner import copy
from flag_gems.ops.sort import kernels, tiles
from flag_gems.ops.tile.sizes import ceil_div
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.specs import TensorSpec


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
    tile = tiles.run_tile(x, ctx.target)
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
    block = tiles.search_block(x.numel, ctx.target)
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
