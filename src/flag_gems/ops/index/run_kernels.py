# mypy: allow-untyped-defs, allow-incomplete-defs
"""Scatters rows in a fixed order. Sorted by destination, the rows bound for one place are a run of entries.

Entry e is row `order[e]` of the values. The entries are cut into chunks, and what a run has in each chunk
after its first is folded beforehand, so that no lane's loop is much longer than the root of their number.
"""

import triton
import triton.language as tl

from flag_gems.ops.tile.kernels import cast, number


@triton.jit
def count_up_to(value, ascending, count, probes, inside, like):
    """By bisection, how many of `count` elements are at most `value`; `probes` is the bit length of count."""
    found = tl.zeros_like(like)
    for probe in range(probes):
        trial = found + (tl.full((), 1, like.dtype) << (probes - 1 - probe))
        exists = inside & (trial <= count)
        found = tl.where(exists & (tl.load(ascending + (trial - 1), exists) <= value), trial, found)
    return found


@triton.jit
def run_lengths(key, entry, keys, entries, probes, nowhere, inside):
    """The entries from this one to the end of its run: negated unless it is the first, 0 if it is dropped."""
    length = count_up_to(key, keys, entries, probes, inside, entry) - entry
    is_first = tl.load(keys + (entry - 1), inside & (entry > 0), other=-1) != key
    return tl.where(key == nowhere, 0, tl.where(is_first, length, -length))


@triton.jit
def lanes(first_program, width, ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr):
    """This program's runs, as a vector, and its columns, as a row."""
    program = (first_program + tl.program_id(0)).to(INDEX)
    blocks = (width + (COLS - 1)) // COLS
    run = program // blocks * ROWS + tl.arange(0, ROWS)
    return run, program % blocks * COLS + tl.arange(0, COLS)[None, :]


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
