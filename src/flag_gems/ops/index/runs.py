"""A scatter with no races and no atomics: sort the rows by destination, then fold each run of them."""

import math
from dataclasses import replace

from flag_gems.ops.index import run_kernels
from flag_gems.ops.index.combination import Combination, accumulator_dtype
from flag_gems.ops.index.selection import Selection, counting_dtype
from flag_gems.ops.index.tiles import run_tile
from flag_gems.ops.layout.planner import as_matrix
from flag_gems.ops.mapping.operands import Inside, Position, Table
from flag_gems.ops.mapping.planner import map_elements
from flag_gems.ops.sort.planner import sort_rows
from flag_gems.ops.tile.dtypes import triton_dtype
from flag_gems.ops.tile.sizes import ceil_div
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.specs import TensorSpec

_SHORTEST_CHUNK = 64
"""Up to this many entries, a loop over all of them costs less than another launch."""
_MANY_ENTRIES = 4096
"""For each element of a row. An estimate, not a measurement."""


def combine_in_order(
    ctx: Context,
    selection: Selection,
    values: TensorSpec,
    how: Combination,
    skipped: int | None = None,
    checks: bool = True,
) -> None:
    """Values whose index is `skipped` are dropped, and without `checks` so are those whose index is bad."""
    table = selection.table
    row_dims = _row_dims(selection)
    entry_dims = [dim for dim in range(len(selection.shape)) if dim not in row_dims]
    rows = as_matrix(ctx, values.expand(selection.shape).permute(*entry_dims, *row_dims), len(entry_dims))
    entries, width = rows.shape
    if entries > _MANY_ENTRIES * width:
        ctx.weakness = "sorting is most of the work, and a radix sort makes fewer passes"

    destinations = _row_starts(selection, entry_dims).as_axis(ctx, skipped, checks)
    keys, order = sort_rows(ctx, destinations.index.view((entries,), (1,)))
    lengths = ctx.empty((entries,), counting_dtype(ctx, entries))
    search = Table(keys), entries, entries.bit_length()
    operands = keys, Position((1,)), *search, destinations.size, Inside()
    map_elements(ctx, run_kernels.run_lengths, [lengths], *operands, cost=4)

    accumulator = accumulator_dtype(table.dtype)
    chunk = max(math.isqrt(entries), _SHORTEST_CHUNK)
    chunks = ceil_div(entries, chunk)
    partials = ctx.empty((chunks, width), accumulator) if chunks > 1 and how.reduction != "last" else None
    shared = {
        **strided("values", rows, "row", "col"),
        "order": order,
        "lengths": lengths,
        "partials": partials,
        "chunk": chunk,
        "width": width,
        "REDUCTION": how.reduction,
        "INDEX": ctx.index_type(table, rows, partials),
    }
    if partials is not None:
        tile = run_tile(chunks, rows, ctx.target)
        ctx.launch(run_kernels.fold_chunks, tile.programs, chunks=chunks, **shared, **tile.constants)
    tile = run_tile(entries, rows, ctx.target)
    ctx.launch(
        run_kernels.fold_runs,
        tile.programs,
        table=table,
        table_row=destinations.step,
        table_col=selection.steps[row_dims[-1]] if row_dims else 0,
        keys=keys,
        scale=None if how.scale is None else ctx.number(how.scale, accumulator),
        entries=entries,
        INCLUDE_SELF=how.include_self,
        ACCUMULATOR=triton_dtype(accumulator),
        **shared,
        **tile.constants,
    )


def _row_dims(selection: Selection) -> list[int]:
    """The last dimensions along which no index changes, as many as one stride of the table spans."""
    shape, steps = selection.shape, selection.steps
    index_strides = [axis.index.expand(shape).strides for axis in selection.axes]
    dims: list[int] = []
    for dim in reversed(range(len(shape))):
        moves_alone = shape[dim] > 1 and steps[dim] and not any(own[dim] for own in index_strides)
        if moves_alone and (not dims or steps[dim] == steps[dims[0]] * shape[dims[0]]):
            dims.insert(0, dim)
    return dims


def _row_starts(selection: Selection, entry_dims: list[int]) -> Selection:
    def kept(own: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(own[dim] for dim in entry_dims)

    shape = kept(selection.shape)
    axes = (
        replace(axis, index=axis.index.view(shape, kept(axis.index.expand(selection.shape).strides)))
        for axis in selection.axes
    )
    return replace(selection, shape=shape, steps=kept(selection.steps), axes=tuple(axes))
