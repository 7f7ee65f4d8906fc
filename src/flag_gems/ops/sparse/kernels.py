# mypy: allow-untyped-defs, allow-incomplete-defs
"""2:4 weights: each four neighbours in a row keep a pair. docs/operators/sparse.md has the layout."""

import triton
import triton.language as tl

from flag_gems.templates.gemm_kernels import add_dot
from flag_gems.templates.tile_kernels import load_tile, store_tile


@triton.jit
def _magnitude(x):
    x = x.to(tl.float32)
    return tl.where(x != x, float("inf"), tl.abs(x))


@triton.jit
def _largest_pair(x0, x1, x2, x3):
    """The two largest in magnitude, in order, and the 4 bits that place them. The earlier wins a tie."""
    a, b, c, d = _magnitude(x0), _magnitude(x1), _magnitude(x2), _magnitude(x3)
    keep0 = (b > a).to(tl.int32) + (c > a).to(tl.int32) + (d > a).to(tl.int32) < 2
    keep1 = (a >= b).to(tl.int32) + (c > b).to(tl.int32) + (d > b).to(tl.int32) < 2
    keep2 = (a >= c).to(tl.int32) + (b >= c).to(tl.int32) + (d > c).to(tl.int32) < 2
    keep3 = (a >= d).to(tl.int32) + (b >= d).to(tl.int32) + (c >= d).to(tl.int32) < 2
    first = tl.where(keep0, x0, tl.where(keep1, x1, x2))
    second = tl.where(keep3, x3, tl.where(keep2, x2, x1))
    code = tl.where(keep0, 0, tl.where(keep1, 1, 2)) + 4 * tl.where(keep3, 3, tl.where(keep2, 2, 1))
    return first, second, code


@triton.jit
def pack_eight(x0, x1, x2, x3, x4, x5, x6, x7):
    first, second, low = _largest_pair(x0, x1, x2, x3)
    third, fourth, high = _largest_pair(x4, x5, x6, x7)
    return first, second, third, fourth, low + 16 * high


@triton.jit
def _placed_by_shifts(first, second, early, late):
    """A group of 16-bit values is one 64-bit word, so two shifts do the work of six tests and selects."""
    group = first.to(tl.uint16, bitcast=True).to(tl.uint64) << (early * 16).to(tl.uint64)
    group |= second.to(tl.uint16, bitcast=True).to(tl.uint64) << (late * 16).to(tl.uint64)
    low, high = group.to(tl.uint32), (group >> 32).to(tl.uint32)
    return _half(low, first), _half(low >> 16, first), _half(high, first), _half(high >> 16, first)


@triton.jit
def _half(word, like):
    return word.to(tl.uint16).to(like.dtype, bitcast=True)


@triton.jit
def _unpacked(
    values, positions, row, block, rows, values_row, positions_row,
    ROWS: tl.constexpr, COLS: tl.constexpr, SHIFTS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The dense tile whose corner is (row, block * COLS). Splits and joins keep a group within one thread."""
    kept = load_tile(
        values, row, block * (COLS // 2), rows, values_row, values_row, 1, ROWS, COLS // 2, INDEX
    )
    codes = load_tile(
        positions, row, block * (COLS // 8), rows, positions_row, positions_row, 1, ROWS, COLS // 8, INDEX
    ).to(tl.int32)
    first, second = tl.split(kept.reshape(ROWS, COLS // 4, 2))
    codes = tl.join(codes, codes >> 4).reshape(ROWS, COLS // 4)
    early, late = codes & 3, (codes >> 2) & 3
    if SHIFTS:
        x0, x1, x2, x3 = _placed_by_shifts(first, second, early, late)
    else:
        zero = tl.zeros_like(first)
        x0 = tl.where(early == 0, first, zero)
        x1 = tl.where(early == 1, first, tl.where(late == 1, second, zero))
        x2 = tl.where(early == 2, first, tl.where(late == 2, second, zero))
        x3 = tl.where(late == 3, second, zero)
    return tl.join(tl.join(x0, x2), tl.join(x1, x3)).reshape(ROWS, COLS)


@triton.jit(do_not_specialize=["rows", "first_program"])
def unpack(
    values, positions, out, rows, cols, values_row, positions_row, first_program,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns one tile of `out`."""
    program, blocks = first_program + tl.program_id(0), tl.cdiv(cols, COLS)
    row, block = program // blocks * ROWS, program % blocks
    tile = _unpacked(values, positions, row, block, rows, values_row, positions_row, ROWS, COLS, False, INDEX)
    store_tile(out, tile, row, block * COLS, rows, cols, cols, 1, INDEX)


@triton.jit
def add_unpacked_step(
    acc, x, y, row, col, depth, m, n, values, positions, values_row, positions_row, arg4, arg5, arg6, arg7,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """A step of the GEMM. Only y's shape is used, so the compiler drops its load."""
    DEPTH: tl.constexpr = y.shape[0]
    SHIFTS: tl.constexpr = x.dtype.primitive_bitwidth == 16
    weight = _unpacked(
        values,
        positions,
        col,
        depth // DEPTH,
        n,
        values_row,
        positions_row,
        y.shape[1],
        DEPTH,
        SHIFTS,
        tl.int64,
    )
    return add_dot(acc, x, tl.trans(weight), PRECISION)
