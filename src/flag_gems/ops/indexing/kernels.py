# mypy: allow-untyped-defs, allow-incomplete-defs
"""Functions for `map_elements`. Their arguments from `inside` to `INDEX` are `Selection.lookup`'s."""

import triton
import triton.language as tl

from flag_gems.templates.tile_kernels import cast, count_up_to, lanes, number


@triton.jit
def _wrapped(index, size, WRAPS: tl.constexpr):
    if WRAPS:
        index = tl.where(index < 0, index + size, index)
    return index


@triton.jit
def _locate(
    inside, index, size, step, other, other_size, other_step, WRAPS: tl.constexpr, INDEX: tl.constexpr
):
    """The offsets that one or two indices select, and the lanes that may use them."""
    index = _wrapped(index, size, WRAPS)
    in_range = (index >= 0) & (index < size)
    offsets = index.to(INDEX) * step
    if other is not None:
        other = _wrapped(other, other_size, WRAPS)
        in_range = in_range & (other >= 0) & (other < other_size)
        offsets = offsets + other.to(INDEX) * other_step
    tl.device_assert(in_range, "index out of range")
    return offsets, in_range & inside


@triton.jit
def gather(
    table, inside, index, size, step, other, other_size, other_step, WRAPS: tl.constexpr, INDEX: tl.constexpr
):
    offsets, found = _locate(inside, index, size, step, other, other_size, other_step, WRAPS, INDEX)
    return tl.load(table + offsets, found)


@triton.jit
def scatter(
    value, inside, index, size, step, other, other_size, other_step, WRAPS: tl.constexpr, INDEX: tl.constexpr,
    table,
):  # fmt: skip
    offsets, found = _locate(inside, index, size, step, other, other_size, other_step, WRAPS, INDEX)
    tl.store(table + offsets, value, found)


@triton.jit
def scatter_add(
    value, scale,
    inside, index, size, step, other, other_size, other_step, WRAPS: tl.constexpr, INDEX: tl.constexpr,
    table,
):  # fmt: skip
    offsets, found = _locate(inside, index, size, step, other, other_size, other_step, WRAPS, INDEX)
    if scale is not None:
        value *= scale
    tl.atomic_add(table + offsets, value, found, sem="relaxed")


@triton.jit
def destinations(
    base, skipped, nowhere,
    inside, index, size, step, other, other_size, other_step, WRAPS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Where in the table each element is, or `nowhere` if its index is bad or is the one to be skipped."""
    if skipped is not None:
        inside = inside & (index != skipped)
    offsets, found = _locate(inside, index, size, step, other, other_size, other_step, WRAPS, INDEX)
    return tl.where(found, base + offsets, nowhere)


@triton.jit
def replace_where(old, mask, value):
    return tl.where(mask, value, old)


@triton.jit
def add_where(old, mask, value):
    return tl.where(mask, old + value, old)


@triton.jit
def take_in_turn(old, mask, taken, source, rows, width, inside):
    """`taken` counts the selected rows up to and including this one, and the source has `rows` whole ones."""
    tl.device_assert(taken <= rows, "the source has fewer elements than the mask selects")
    new = tl.load(source + (taken - 1) * width, mask & inside & (taken <= rows))
    return tl.where(mask, new.to(old.dtype), old)


# Scatters rows in a fixed order. Sorted by destination, the rows bound for one place are a run of entries.
#
# Entry e is row `order[e]` of the values. The entries are cut into chunks, and what a run has in each chunk
# after its first is folded beforehand, so that no lane's loop is much longer than the root of their number.


@triton.jit
def run_lengths(key, entry, keys, entries, probes, nowhere, inside):
    """The entries from this one to the end of its run: negated unless it is the first, 0 if it is dropped."""
    length = count_up_to(key, keys, entries, probes, inside, entry) - entry
    is_first = tl.load(keys + (entry - 1), inside & (entry > 0), other=-1) != key
    return tl.where(key == nowhere, 0, tl.where(is_first, length, -length))


@triton.jit
def _combine(a, b, REDUCTION: tl.constexpr):
    if REDUCTION == "prod":
        result = a * b
    elif REDUCTION == "amax":
        result = tl.where((a > b) | (a != a), a, b)
    elif REDUCTION == "amin":
        result = tl.where((a < b) | (a != a), a, b)
    else:
        result = a + b
    return result


@triton.jit
def _row(columns, row_step, order, entry, exists, in_cols, ACCUMULATOR: tl.constexpr):
    if order is not None:
        entry = tl.load(order + entry, exists, other=0).to(entry.dtype)
    return cast(tl.load(columns + entry[:, None] * row_step, exists[:, None] & in_cols), ACCUMULATOR)


@triton.jit
def _fold(
    total, columns, row_step, order, first, count, in_cols, REDUCTION: tl.constexpr, UNROLL: tl.constexpr
):
    """Combines each lane's total with its `count` entries from `first` on."""
    for done in range(0, tl.max(count), UNROLL):
        for ahead in tl.static_range(UNROLL):
            exists = done + ahead < count
            row = _row(columns, row_step, order, first + (done + ahead), exists, in_cols, total.dtype)
            total = tl.where(exists[:, None], _combine(total, row, REDUCTION), total)
    return total


@triton.jit
def _mean(total, count, DTYPE: tl.constexpr):
    count = tl.maximum(count, 1).to(total.dtype)
    if DTYPE.is_floating():
        result = total / count
    else:
        total = total.to(DTYPE).to(count.dtype)
        result = total // count - (total % count < 0).to(count.dtype)  # Rounds down, not towards zero.
    return result


@triton.jit(do_not_specialize=["chunks", "chunk", "first_program"])
def fold_chunks(
    values, order, lengths, partials, chunks, chunk, width, values_row, values_col, first_program,
    REDUCTION: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, UNROLL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A lane owns a chunk, and folds the entries there of the run that began before it, if there is one."""
    own, col = lanes(first_program, width, ROWS, COLS, INDEX)
    first, columns, in_cols = own * chunk, values + col * values_col, col < width
    count = tl.minimum(-tl.load(lengths + first, own < chunks, other=0), chunk)
    total = _row(columns, values_row, order, first, count > 0, in_cols, partials.dtype.element_ty)
    total = _fold(total, columns, values_row, order, first + 1, count - 1, in_cols, REDUCTION, UNROLL)
    tl.store(partials + (own[:, None] * width + col), total, (count > 0)[:, None] & in_cols)


@triton.jit(do_not_specialize=["scale", "entries", "chunk", "first_program"])
def fold_runs(
    table, values, keys, order, lengths, partials, scale, entries, chunk, width,
    table_row, table_col, values_row, values_col, first_program,
    REDUCTION: tl.constexpr, INCLUDE_SELF: tl.constexpr, ACCUMULATOR: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, UNROLL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A lane owns an entry. If a run begins there, it folds the run into row `keys[entry]` of the table."""
    entry, col = lanes(first_program, width, ROWS, COLS, INDEX)
    columns, in_cols = values + col * values_col, col < width
    length = tl.load(lengths + entry, entry < entries, other=0)
    begins = length > 0
    if REDUCTION == "last":
        total = _row(columns, values_row, order, entry + (length - 1), begins, in_cols, ACCUMULATOR)
    else:
        near = tl.minimum(length, chunk - entry % chunk)
        total = _row(columns, values_row, order, entry, begins, in_cols, ACCUMULATOR)
        total = _fold(total, columns, values_row, order, entry + 1, near - 1, in_cols, REDUCTION, UNROLL)
        if partials is not None:
            far = (length - near + (chunk - 1)) // chunk
            total = _fold(
                total, partials + col, width, None, entry // chunk + 1, far, in_cols, REDUCTION, UNROLL
            )
    if scale is not None:
        total *= number(scale, ACCUMULATOR)
    key = tl.load(keys + entry, begins, other=0).to(INDEX)
    destination, written = table + (key[:, None] * table_row + col * table_col), begins[:, None] & in_cols
    if INCLUDE_SELF:
        total = _combine(cast(tl.load(destination, written), ACCUMULATOR), total, REDUCTION)
        length += 1
    if REDUCTION == "mean":
        total = _mean(total, length[:, None], table.dtype.element_ty)
    tl.store(destination, cast(total, table.dtype.element_ty), written)


# Pools bags of a table's rows. Bag b has the rows `indices[offsets[b] : offsets[b + 1]]`.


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
