# mypy: allow-untyped-defs, allow-incomplete-defs
"""out[row, col] = the sum of x[row, :col + 1]."""

import triton
import triton.language as tl

from flag_gems.templates.reduction_kernels import load_block, program_share, row_offsets
from flag_gems.templates.tile_kernels import cast


@triton.jit(do_not_specialize=["steps", "span", "first_program"])
def running_sum(
    x, totals, out, rows, inner, length, steps, span, first_program, x_outer, x_inner, x_col,
    out_inner, out_outer, out_col,
    STATE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, AXIS: tl.constexpr, RAGGED: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """A program scans `span` blocks of ROWS rows, going on from the running `totals` of the splits."""
    own, split = program_share(first_program, rows, ROWS, INDEX)
    row = tl.expand_dims(own, AXIS)
    lane = tl.expand_dims(tl.arange(0, BLOCK), 1 - AXIS).to(INDEX)
    x += row_offsets(row, inner, x_outer, x_inner)
    out += row_offsets(row, out_inner, out_outer, 1)

    carry = tl.zeros((ROWS,), STATE)
    if totals is not None:
        carry = tl.load(totals + ((split - 1) * rows + own), (own < rows) & (split > 0), other=0)
    for block in range(split * span, tl.minimum(split * span + span, steps)):
        col = block * BLOCK + lane
        inside = (row < rows) & (col < length)
        tile = load_block(x + col * x_col, row < rows, inside, (block + 1) * BLOCK <= length, RAGGED)
        tile = cast(cast(tile, out.dtype.element_ty), STATE)
        sums = tl.expand_dims(carry, AXIS) + tl.cumsum(tile, AXIS)
        tl.store(out + col * out_col, cast(sums, out.dtype.element_ty), inside)
        carry += tl.sum(tile, AXIS)


@triton.jit
def is_set(x):
    return x != 0


@triton.jit
def compact(flag, rank, position, found, inside, size):
    """`rank` counts the set flags up to and including this one."""
    tl.store(found + (rank - 1), position.to(tl.int64), inside & flag & (rank <= size))


@triton.jit
def coordinate(position, stride, size):
    return position // stride % size
