# mypy: allow-untyped-defs, allow-incomplete-defs
"""Finding, loading and storing a tile."""

import triton
import triton.language as tl

from flag_gems.runtime.specs import RAGGED_ROWS

RAGGED = tl.constexpr(RAGGED_ROWS)


@triton.jit
def grouped_tile(index, rows, cols, group):
    """The (row, col) of the `index`th tile, when each `group` rows of tiles are walked column by column.

    Programs that run together then share both their rows and their columns in the L2 cache.
    """
    group_id = index // (group * cols)
    within = index - group_id * group * cols
    height = tl.minimum(rows - group_id * group, group)
    col = within // height
    return group_id * group + within - col * height, col


@triton.jit
def tile_pointers(
    x, row, col, row_stride, col_stride, ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr
):
    # The corner is one scalar; the offsets from it are the same for every tile and leave the loop.
    corner = x + tl.cast(row, INDEX) * row_stride + tl.cast(col, INDEX) * col_stride
    down = tl.arange(0, ROWS).to(INDEX)[:, None] * row_stride
    across = tl.arange(0, COLS).to(INDEX)[None, :] * col_stride
    return corner + (down + across)


@triton.jit
def tile_mask(row, col, rows, cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Which elements lie inside a `rows` by `cols` matrix. A bound of None is known to hold."""
    if rows is None:
        inside = tl.arange(0, COLS)[None, :] < cols - col
    elif cols is None:
        inside = tl.arange(0, ROWS)[:, None] < rows - row
    else:
        inside = (tl.arange(0, ROWS)[:, None] < rows - row) & (tl.arange(0, COLS)[None, :] < cols - col)
    return inside


@triton.jit
def load_tile(
    x, row, col, rows, cols, row_stride, col_stride,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The tile whose corner is (row, col), with zeros outside the matrix."""
    pointers = tile_pointers(x, row, col, row_stride, col_stride, ROWS, COLS, INDEX)
    FP8: tl.constexpr = x.dtype.element_ty.is_fp8()
    if (rows is None) and (cols is None):
        tile = tl.load(pointers)
    elif FP8:  # No integer converts to it.
        tile = tl.load(pointers, tile_mask(row, col, rows, cols, ROWS, COLS), other=0.0)
    else:
        tile = tl.load(pointers, tile_mask(row, col, rows, cols, ROWS, COLS), other=0)
    return tile


@triton.jit
def store_tile(x, tile, row, col, rows, cols, row_stride, col_stride, INDEX: tl.constexpr):
    pointers = tile_pointers(x, row, col, row_stride, col_stride, tile.shape[0], tile.shape[1], INDEX)
    inside = tile_mask(row, col, rows, cols, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile.to(x.dtype.element_ty), inside)


@triton.jit
def checked_span(starts, live, total):
    """The length from each start to the next, and whether both lie in order from 0 to `total`."""
    first = tl.load(starts, live, other=0)
    end = tl.load(starts + 1, live, other=0)
    return end - first, (first >= 0) & (first <= end) & (end <= total)


@triton.jit
def number(value, DTYPE: tl.constexpr):
    """What `Context.number` passed for this dtype."""
    if DTYPE == tl.float64:
        result = tl.cast(value, tl.int64).to(tl.float64, bitcast=True)
    else:
        FLOATING: tl.constexpr = tl.constexpr(DTYPE).value.is_floating()
        result = cast(tl.cast(value, tl.float32 if FLOATING else tl.int64), DTYPE)
    return result


@triton.jit
def cast(x, DTYPE: tl.constexpr):
    """As ATen converts: to a half type through fp32, and from a float to a narrow integer through int64."""
    # Triton 3.2 reads no attribute through a constexpr, and combines only constexprs.
    TO_FLOAT: tl.constexpr = tl.constexpr(DTYPE).value.is_floating()
    TO_BITS: tl.constexpr = tl.constexpr(DTYPE).value.primitive_bitwidth
    FROM_FLOAT: tl.constexpr = x.dtype.is_floating()
    FROM_BITS: tl.constexpr = x.dtype.primitive_bitwidth
    if x.dtype == DTYPE:
        result = x
    elif DTYPE == tl.int1:
        result = x != 0
    elif TO_FLOAT:
        if x.dtype.is_int_unsigned():
            wide = x.to(tl.int32)  # Ascend cannot make a float of an unsigned integer.
        elif FROM_FLOAT and FROM_BITS < 32:
            wide = x.to(tl.float32)
        else:
            wide = x
        result = wide.to(tl.float64 if DTYPE == tl.float64 else tl.float32).to(DTYPE)
    elif FROM_FLOAT and TO_BITS < 32:
        result = x.to(tl.int64).to(DTYPE)
    else:
        result = x.to(DTYPE)
    return result


# 1 - p for a scalar near 1, on chips with no fp64.


@triton.jit
def complement(p, bits):
    """`bits` are p's as a double. Rounding 0.999 to fp32 would cost 1 - p two of its seven digits."""
    if p.dtype == tl.float64:
        result = 1 - p
    else:
        # From 0.5 to 1 doubles are 2^-53 apart, so the difference of their bits is the difference.
        steps = 0x3FF0000000000000 - tl.cast(bits, tl.int64)
        result = tl.where(p > 0.5, steps.to(tl.float32) * 2.0**-53, 1 - p)
    return result


@triton.jit
def same(x):
    return x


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
def lanes(first_program, width, ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr):
    """This program's runs, as a vector, and its columns, as a row."""
    program = (first_program + tl.program_id(0)).to(INDEX)
    blocks = (width + (COLS - 1)) // COLS
    run = program // blocks * ROWS + tl.arange(0, ROWS)
    return run, program % blocks * COLS + tl.arange(0, COLS)[None, :]
