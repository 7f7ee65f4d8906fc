# mypy: allow-untyped-defs, allow-incomplete-defs
"""A stable merge sort in which every element works out its own rank, so that lanes never exchange data."""

import triton
import triton.language as tl

from flag_gems.templates.tile_kernels import cast


@triton.jit
def order_key(x, DESCENDING: tl.constexpr):
    """An integer that ascends as the sort does. All NaNs are one value above infinity, and both zeros one."""
    if x.dtype == tl.float64:
        key = _float_key(x.to(tl.int64, bitcast=True), 2**63 - 1, 0x7FF0000000000000)
    elif x.dtype.is_floating():
        key = _float_key(x.to(tl.float32).to(tl.int32, bitcast=True), 2**31 - 1, 0x7F800000)
    elif x.dtype == tl.int64:
        key = x
    else:
        key = x.to(tl.int32)
    return ~key if DESCENDING else key


@triton.jit
def _float_key(bits, MAGNITUDE: tl.constexpr, INFINITY: tl.constexpr):
    magnitude = bits & MAGNITUDE
    return tl.where(magnitude > INFINITY, MAGNITUDE, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def _precedes(other, key, came_first):
    return (other < key) | ((other == key) & came_first)


@triton.jit
def store_result(x, held, labels, values, indices, row, col, rank, inside, length, keep, x_row):
    """Puts x[row, col] at `rank` of its row's results, with its column or, if there are any, its label.

    `held` is that element, if the caller has it already.
    """
    kept = inside & (rank < keep)
    places = row * keep + rank
    if values is not None:
        tl.store(values + places, tl.load(x + (row * x_row + col), kept) if held is None else held, kept)
    if labels is not None:
        col = tl.load(labels + (row * length + col), kept)
    tl.store(indices + places, col.to(indices.dtype.element_ty), kept)


@triton.jit(do_not_specialize=["runs", "keep", "first_program"])
def sort_runs(
    x, labels, values, indices, out_keys, out_cols, runs, length, keep, x_row, first_program,
    DESCENDING: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr, STEP: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Sorts runs of RUN elements, RUNS of them a program, by counting the elements that precede each.

    Stores keys and columns for `merge_runs`, or the results if a run is a whole row.
    """
    run = (first_program + tl.program_id(0)).to(INDEX) * RUNS + tl.arange(0, RUNS)[None, :, None]
    runs_in_row = (length + (RUN - 1)) // RUN
    row, start = run // runs_in_row, run % runs_in_row * RUN
    lane = tl.arange(0, RUN)[None, None, :]
    elements = x + (row * x_row + start)
    inside = (run < runs) & (start + lane < length)
    own = tl.load(elements + lane, inside)
    key = order_key(own, DESCENDING)

    rank = tl.zeros((1, RUNS, RUN), INDEX) + start
    for first in range(0, tl.minimum(length, RUN), STEP):
        rival = first + tl.arange(0, STEP)[:, None, None]
        present = (run < runs) & (start + rival < length)
        other = order_key(tl.load(elements + rival, present), DESCENDING)
        ahead = present & _precedes(other, key, rival < lane)
        rank += tl.sum(ahead.to(tl.int32), 0)[None, :, :]

    if out_keys is None:
        store_result(x, own, labels, values, indices, row, start + lane, rank, inside, length, keep, x_row)
    else:
        tl.store(out_keys + (row * length + rank), key, inside)
        tl.store(out_cols + (row * length + rank), start + lane, inside)


@triton.jit
def _refined(found, stride, row_keys, key, run, flip, shift, length):
    """One step of the search for how many keys of a neighbouring run precede `key`."""
    probe = found + stride
    col = ((run ^ flip) << shift) + probe - 1
    present = (probe <= 1 << shift) & (col < length)
    ahead = present & _precedes(tl.load(row_keys + col, present), key, (run ^ flip) < run)
    return tl.where(ahead, probe, found)


@triton.jit(do_not_specialize=["keep", "shift", "first_program"])
def merge_runs(
    x, labels, values, indices, keys, cols, out_keys, out_cols, count, length, keep, shift, x_row,
    first_program, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Merges sorted runs of 2^shift keys in fours. A program places BLOCK of the `count` keys.

    A key's rank is that in its own run plus a binary search of each of the other three.
    """
    flat = (first_program + tl.program_id(0)).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    inside = flat < count
    # Lanes past the end search the last row.
    row, place = tl.minimum(flat, count - 1) // length, flat % length
    row_keys, run, shift = keys + row * length, place >> shift, shift.to(INDEX)
    key = tl.load(keys + flat, inside)

    first, second, third = tl.zeros_like(place), tl.zeros_like(place), tl.zeros_like(place)
    stride = 1 << shift
    for _ in range(shift + 1):
        first = _refined(first, stride, row_keys, key, run, 1, shift, length)
        second = _refined(second, stride, row_keys, key, run, 2, shift, length)
        third = _refined(third, stride, row_keys, key, run, 3, shift, length)
        stride >>= 1
    rank = place - ((run & 3) << shift) + first + second + third

    col = tl.load(cols + flat, inside)
    if out_keys is None:
        store_result(x, None, labels, values, indices, row, col, rank, inside, length, keep, x_row)
    else:
        tl.store(out_keys + (row * length + rank), key, inside)
        tl.store(out_cols + (row * length + rank), col, inside)


# Finding the first few elements of a row's order without sorting it.


@triton.jit(do_not_specialize=["rows", "first_program"])
def pick(
    x, labels, values, indices, rows, length, keep, x_row, first_program,
    DESCENDING: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, KEEP: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """A program holds ROWS whole rows, and takes the first remaining element of each, `keep` times."""
    row = (first_program + tl.program_id(0)).to(INDEX) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (ROWS, BLOCK))
    inside = (row < rows) & (col < length)
    key = order_key(tl.load(x + (row * x_row + col), inside), DESCENDING)
    LAST: tl.constexpr = 2**63 - 1 if key.dtype == tl.int64 else 2**31 - 1
    # Padding may tie with a real key, but ties go to the lower column.
    key = tl.where(inside, key, LAST)

    rank = tl.arange(0, KEEP)[None, :]
    picked = tl.zeros((ROWS, KEEP), tl.int32)
    for taken in range(keep):
        first = tl.min(tl.where(key == tl.min(key, 1)[:, None], col, BLOCK), 1)[:, None]
        picked = tl.where(rank == taken, first, picked)
        key = tl.where(col == first, LAST, key)
        col = tl.where(col == first, BLOCK, col)
    store_result(x, None, labels, values, indices, row, picked, rank, row < rows, length, keep, x_row)


@triton.jit
def ascending_key(x, parameter, STATE: tl.constexpr):
    return order_key(x, False)


@triton.jit
def candidate(chunk, place, row_x, row_labels, inside, CHUNK: tl.constexpr):
    """The element at `place` in a chunk of the row, and its label."""
    col = place + tl.cast(chunk, place.dtype) * CHUNK
    label = col if row_labels is None else tl.load(row_labels + col, inside)
    return tl.load(row_x + col, inside), label


# Per-element functions that look a value up in a set, or among bins.


@triton.jit
def _comparable(x, DTYPE: tl.constexpr):
    rounded = cast(x, DTYPE)
    return rounded.to(tl.float32) if DTYPE == tl.bfloat16 else rounded


@triton.jit
def is_member(x, member, INVERT: tl.constexpr):
    x, member = _comparable(x, x.dtype), _comparable(member, x.dtype)
    return x != member if INVERT else x == member


@triton.jit
def is_among(x, members, count, INVERT: tl.constexpr):
    found = tl.zeros(x.shape, tl.int32)
    for place in range(count):
        found |= is_member(x, tl.load(members + place), False).to(tl.int32)
    return found == 0 if INVERT else found != 0


@triton.jit
def is_among_sorted(x, members, inside, count, halvings, INVERT: tl.constexpr):
    """A binary search for the first member that is not less than x. NaNs are last, and never less."""
    less = tl.zeros(x.shape, tl.int64)
    for done in range(halvings):
        probe = less + (tl.full((), 1, tl.int64) << (halvings - 1 - done))
        member = _comparable(tl.load(members + (probe - 1), inside & (probe < count)), x.dtype)
        less = tl.where((probe < count) & (member < _comparable(x, x.dtype)), probe, less)
    return is_member(x, tl.load(members + less, inside), INVERT)


@triton.jit
def _rounded(value, DTYPE: tl.constexpr):
    return cast(cast(value, DTYPE), value.dtype)


@triton.jit
def tally(x, low, high, bins, position, counts, inside, stride, copies, DTYPE: tl.constexpr):
    """Adds one to x's bin in one of the `copies` of the histogram. Like ATen, it rounds to DTYPE."""
    inside &= (x >= low) & (x <= high)
    scaled = _rounded(_rounded(tl.where(inside, x, low) - low, DTYPE) * bins, DTYPE)
    width = _rounded(high - low, DTYPE)
    if x.dtype == tl.int64:
        place = scaled // width
    elif x.dtype == tl.float64:
        place = scaled / width
    else:
        place = _rounded(tl.div_rn(scaled, width), DTYPE)
    # A range too narrow for DTYPE gives NaN, and a product may overflow. The upper edge is in the last bin.
    place = tl.minimum(tl.where(place > 0, place, 0), bins)
    place = tl.minimum(place.to(tl.int64), stride - 1)
    tl.atomic_add(counts + (position % copies * stride + place), 1, inside, sem="relaxed")
