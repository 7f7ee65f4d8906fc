# mypy: allow-untyped-defs, allow-incomplete-defs
"""Pools bags of a table's rows. Bag b has the rows `indices[offsets[b] : offsets[b + 1]]`."""

import triton
import triton.language as tl

from flag_gems.ops.index.run_kernels import count_up_to, lanes
from flag_gems.ops.tile.kernels import cast


@triton.jit
def bag_of(entry, index, table_rows, offsets, bags, probes, inside):
    """It checks the entry's index too, which keeps that out of the loop of `pool_bags`."""
    tl.device_assert(((index >= 0) & (index < table_rows)) | (inside == 0), "index out of range")
    return count_up_to(entry, offsets, bags, probes, inside, entry) - 1


@triton.jit(do_not_specialize=["bags", "bounds", "entries", "table_rows", "padding", "first_program"])
def pool_bags(
    table, indices, offsets, weights, out, sizes, winners, bags, bounds, entries, table_rows, width, padding,
    table_row, table_col, first_program,
    MODE: tl.constexpr, NO_WINNER: tl.constexpr, ACCUMULATOR: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, UNROLL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A lane owns a bag. The first `bounds` offsets count; a bag with none after it runs to the last entry.

    `sizes` gets the number of each bag's rows that are not padding, and `winners` the row of each maximum.
    """
    bag, col = lanes(first_program, width, ROWS, COLS, INDEX)
    in_bags, in_cols = bag < bags, col < width
    first = tl.load(offsets + bag, in_bags, other=0)
    end = tl.where(bag + 1 < bounds, tl.load(offsets + (bag + 1), bag + 1 < bounds, other=0), entries)
    ordered = ((first == 0) | ((first > 0) & (bag > 0))) & (first <= end) & (end <= entries)
    tl.device_assert(ordered | (bag >= bags), "offsets must rise from 0 to at most the number of indices")
    count = tl.where(ordered & in_bags, end - first, 0).to(INDEX)

    total = tl.zeros((ROWS, COLS), ACCUMULATOR)
    winner = tl.full((ROWS, COLS), -1, INDEX)
    size = count
    for done in range(0, tl.max(count), UNROLL):
        for ahead in tl.static_range(UNROLL):
            exists = done + ahead < count
            entry = first.to(INDEX) + (done + ahead)
            index = tl.load(indices + entry, exists, other=0)
            counts = exists & (index >= 0) & (index < table_rows)
            if padding is not None:
                size -= (exists & (index == padding)).to(INDEX)
                counts = counts & (index != padding)
            key = index.to(INDEX)[:, None]
            pointers = table + (key * table_row + col * table_col)
            row = cast(tl.load(pointers, counts[:, None] & in_cols, other=0), ACCUMULATOR)
            if MODE == "max":
                wins = counts[:, None] & ((winner < 0) | (row > total))
                total = tl.where(wins, row, total)
                winner = tl.where(wins, key, winner)
            elif weights is not None:
                total += row * cast(tl.load(weights + entry, counts, other=0), ACCUMULATOR)[:, None]
            else:
                total += row

    if MODE == "mean":
        total /= tl.maximum(size, 1).to(ACCUMULATOR)[:, None]
    places, inside = bag[:, None] * width + col, in_bags[:, None] & in_cols
    tl.store(out + places, cast(total, out.dtype.element_ty), inside)
    if MODE == "max":
        tl.store(winners + places, tl.maximum(winner, NO_WINNER), inside)
    if sizes is not None:
        tl.store(sizes + bag, size, in_bags & (tl.min(col) == 0))
