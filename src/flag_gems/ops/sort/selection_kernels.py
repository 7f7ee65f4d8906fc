# mypy: allow-untyped-defs, allow-incomplete-defs
"""Finding the first few elements of a row's order without sorting it."""

import triton
import triton.language as tl

from flag_gems.ops.sort.kernels import order_key, store_result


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
