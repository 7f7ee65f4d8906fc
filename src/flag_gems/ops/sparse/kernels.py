# mypy: allow-untyped-defs, allow-incomplete-defs
"""out = alpha * (CSR matrix @ dense) + beta * bias, summed in a fixed order.

The entries are cut into chunks. Each chunk that lies within one row is summed beforehand, so any row has
under two chunks of entries left to walk. A tile is (ROWS rows or chunks, LANES entries, COLS columns).
"""

import triton
import triton.language as tl

from flag_gems.templates.gemm_kernels import add_product
from flag_gems.templates.tile_kernels import checked_span, count_up_to, lanes, load_tile, number, store_tile


@triton.jit
def _products(
    entry, exists, columns, values, dense, col, depth, width, dense_row, dense_col, SUM: tl.constexpr
):
    column = tl.load(columns + entry, exists, other=-1)
    inside = (column >= 0) & (column < depth)
    tl.device_assert(inside | (exists == 0), "a column index is outside the matrix")
    value = tl.load(values + entry, exists, other=0).to(SUM)
    # Not in the mask, for which the compiler would load the columns again.
    source = dense + (tl.where(inside, column, 0).to(entry.dtype) * dense_row + col * dense_col)
    return value * tl.load(source, exists & (depth > 0) & (col < width), other=0).to(SUM)


@triton.jit
def _bound(starts, row, exists, entries, INDEX: tl.constexpr):
    return tl.minimum(tl.maximum(tl.load(starts + row, exists, other=0), 0), entries).to(INDEX)


@triton.jit(do_not_specialize=["rows", "entries", "shift", "probes", "first_program"])
def mark_chunks(
    starts, marks, rows, entries, shift, probes, first_program, BLOCK: tl.constexpr, INDEX: tl.constexpr
):  # fmt: skip
    """Whether each chunk, of `1 << shift` entries, lies within one row."""
    chunk = (first_program + tl.program_id(0)).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    exists = chunk < (entries >> shift)
    next_row = count_up_to(chunk << shift, starts, rows, probes, exists, chunk)
    whole = (_bound(starts, next_row, exists, entries, INDEX) >> shift) > chunk
    tl.store(marks + chunk, whole.to(tl.int8), exists)


@triton.jit(do_not_specialize=["depth", "entries", "shift", "first_program"])
def sum_chunks(
    marks, columns, values, dense, partials, depth, width, entries, shift,
    dense_row, dense_col, first_program,
    SUM: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A chunk that is not marked is skipped."""
    chunk, col = lanes(first_program, width, ROWS, COLS, INDEX)
    first = chunk << shift
    whole = tl.load(marks + chunk, chunk < (entries >> shift), other=0) != 0
    lane = tl.arange(0, LANES)[None, :, None]
    total = tl.zeros((ROWS, LANES, COLS), SUM)
    for done in range(0, tl.max(whole.to(tl.int32)) << shift, LANES):
        total += _products(
            first[:, None, None] + (done + lane), whole[:, None, None], columns, values,
            dense, col[:, None, :], depth, width, dense_row, dense_col, SUM,
        )  # fmt: skip
    tl.store(partials + (chunk[:, None] * width + col), tl.sum(total, 1), whole[:, None] & (col < width))


@triton.jit(do_not_specialize=["alpha", "beta", "rows", "depth", "entries", "shift", "first_program"])
def sum_rows(
    starts, columns, values, dense, partials, bias, out, alpha, beta, rows, depth, width, entries, shift,
    dense_row, dense_col, bias_row, bias_col, first_program,
    SUM: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A row is its head, the sums of its whole chunks, and its tail. With no `partials` it is all head."""
    row, col = lanes(first_program, width, ROWS, COLS, INDEX)
    _, rises = checked_span(starts + row, row < rows, entries)
    tl.device_assert(rises, "crow_indices must rise from 0 to at most the number of entries")
    start = _bound(starts, row, row < rows, entries, INDEX)
    end = _bound(starts, row + 1, row < rows, entries, INDEX)
    lane = tl.arange(0, LANES)[None, :, None]
    total = tl.zeros((ROWS, LANES, COLS), SUM)

    loose = end - start
    if partials is not None:
        first_chunk = ((start - 1) >> shift) + 1
        chunks = tl.maximum((end >> shift) - first_chunk, 0)
        loose -= chunks << shift
        for done in range(0, tl.max(chunks), LANES):
            chunk = first_chunk[:, None, None] + (done + lane)
            summed = (done + lane < chunks[:, None, None]) & (col[:, None, :] < width)
            total += tl.load(partials + (chunk * width + col[:, None, :]), summed, other=0)
    for done in range(0, tl.max(loose), LANES):
        entry = start[:, None, None] + (done + lane)
        if partials is not None:
            entry += tl.where(
                entry >= (first_chunk << shift)[:, None, None], (chunks << shift)[:, None, None], 0
            )
        total += _products(
            entry, done + lane < loose[:, None, None], columns, values,
            dense, col[:, None, :], depth, width, dense_row, dense_col, SUM,
        )  # fmt: skip

    result = tl.sum(total, 1)
    inside = (row[:, None] < rows) & (col < width)
    if alpha is not None:
        result *= number(alpha, SUM)
    if bias is not None:
        result += number(beta, SUM) * tl.load(bias + (row[:, None] * bias_row + col * bias_col), inside).to(
            SUM
        )
    tl.store(out + (row[:, None] * width + col), result.to(out.dtype.element_ty), inside)


# 2:4 weights: each four neighbours in a row keep a pair. docs/operators/sparse.md has the layout.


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
def _unpacked(
    values, positions, row, block, rows, values_row, positions_row,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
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
    early, late, zero = codes & 3, (codes >> 2) & 3, tl.zeros_like(first)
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
    tile = _unpacked(values, positions, row, block, rows, values_row, positions_row, ROWS, COLS, INDEX)
    store_tile(out, tile, row, block * COLS, rows, cols, cols, 1, INDEX)


@triton.jit
def add_unpacked_step(
    acc, x, y, row, col, depth, m, n, values, positions, values_row, positions_row, arg4, arg5, arg6, arg7,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """A step of the GEMM. Only y's shape is used, so the compiler drops its load."""
    DEPTH: tl.constexpr = y.shape[0]
    weight = _unpacked(
        values, positions, col, depth // DEPTH, n, values_row, positions_row, y.shape[1], DEPTH, tl.int64
    )
    return add_product(acc, x, tl.trans(weight), PRECISION)
