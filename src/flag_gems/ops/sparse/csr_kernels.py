# mypy: allow-untyped-defs, allow-incomplete-defs
"""out = alpha * (CSR matrix @ dense) + beta * bias, summed in a fixed order.

The entries are cut into chunks. Each chunk that lies within one row is summed beforehand, so any row has
under two chunks of entries left to walk. A tile is (ROWS rows or chunks, LANES entries, COLS columns).
"""

import triton
import triton.language as tl

from flag_gems.templates.tile_kernels import checked_span, count_up_to, lanes, number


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


@triton.jit
def _checked_bounds(starts, row, rows, entries, INDEX: tl.constexpr):
    _, rises = checked_span(starts + row, row < rows, entries)
    tl.device_assert(rises, "crow_indices must rise from 0 to at most the number of entries")
    return _bound(starts, row, row < rows, entries, INDEX), _bound(
        starts, row + 1, row < rows, entries, INDEX
    )


@triton.jit
def _store_scaled(out, result, inside, alpha, beta, bias, row, col, bias_row, bias_col, SUM: tl.constexpr):
    if alpha is not None:
        result *= number(alpha, SUM)
    if bias is not None:
        result += number(beta, SUM) * tl.load(bias + (row * bias_row + col * bias_col), inside).to(SUM)
    tl.store(out, result.to(out.dtype.element_ty), inside)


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
    start, end = _checked_bounds(starts, row, rows, entries, INDEX)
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

    inside = (row[:, None] < rows) & (col < width)
    _store_scaled(
        out + (row[:, None] * width + col), tl.sum(total, 1), inside, alpha, beta,
        bias, row[:, None], col, bias_row, bias_col, SUM,
    )  # fmt: skip


# A matrix times a vector, with one lane for each entry whatever the rows' lengths. A segment is the part
# of a row that lies in one chunk.


@triton.jit(do_not_specialize=["rows", "chunks", "shift", "probes", "first_program"])
def find_first_rows(
    starts, first_rows, rows, chunks, shift, probes, first_program, BLOCK: tl.constexpr, INDEX: tl.constexpr
):  # fmt: skip
    """The row of each chunk's first entry, and of the entry after the last chunk."""
    chunk = (first_program + tl.program_id(0)).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    row = count_up_to(chunk << shift, starts + 1, rows - 1, probes, chunk <= chunks, chunk)
    tl.store(first_rows + chunk, row, chunk <= chunks)


@triton.jit
def _add_within_row(row, total, next_row, term):
    return next_row, tl.where(row == next_row, total + term, term)


@triton.jit
def _sum_segments(
    entry, exists, first_row, last_row, starts, columns, values, dense, partials, tails, depth, dense_row,
    SUM: tl.constexpr,
):  # fmt: skip
    terms = _products(entry, exists, columns, values, dense, 0, depth, 1, dense_row, 0, SUM)
    row = tl.zeros_like(entry) + first_row
    candidates = last_row - first_row + 1
    while candidates > 1:  # Bisects for the last row that starts at or before the entry.
        half = candidates >> 1
        row = tl.where(tl.load(starts + (row + half)) <= entry, row + half, row)
        candidates -= half
    _, sums = tl.associative_scan((row, terms), 0, _add_within_row)
    tl.store(tails + row, sums, entry + 1 == tl.load(starts + (row + 1)))
    place = tl.arange(0, entry.shape[0])
    tl.store(partials + place * 0, sums, place == entry.shape[0] - 1)


@triton.jit(do_not_specialize=["rows", "depth", "entries", "first_program"])
def sum_segments(
    starts, first_rows, columns, values, dense, partials, tails, rows, depth, entries, dense_row,
    first_program, SUM: tl.constexpr, CHUNK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns a chunk. It leaves the sum of its last segment in `partials`.

    The sum of each segment that ends a row goes to `tails`.
    """
    chunk = (first_program + tl.program_id(0)).to(INDEX)
    entry = chunk * CHUNK + tl.arange(0, CHUNK)
    first_row, last_row = tl.load(first_rows + chunk), tl.load(first_rows + chunk + 1)
    start, end = _bound(starts, 0, True, entries, INDEX), _bound(starts, rows, True, entries, INDEX)
    # Triton widens no load whose mask may change at any element.
    if (start <= chunk * CHUNK) & (chunk < end // CHUNK):
        _sum_segments(
            entry, tl.full((CHUNK,), True, tl.int1), first_row, last_row, starts, columns, values, dense,
            partials + chunk, tails, depth, dense_row, SUM,
        )  # fmt: skip
    else:
        _sum_segments(
            entry, (start <= entry) & (entry < end), first_row, last_row, starts, columns, values, dense,
            partials + chunk, tails, depth, dense_row, SUM,
        )  # fmt: skip


@triton.jit(do_not_specialize=["alpha", "beta", "rows", "entries", "shift", "first_program"])
def add_segments(
    starts, partials, tails, bias, out, alpha, beta, rows, entries, shift, bias_row, first_program,
    SUM: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A row is the last segment of each chunk that it goes on from, and its tail."""
    row = (first_program + tl.program_id(0)).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    start, end = _checked_bounds(starts, row, rows, entries, INDEX)
    total = tl.load(tails + row, start < end, other=0)
    first = start >> shift
    chunks = ((end - 1) >> shift) - first
    for done in range(0, tl.max(chunks), 8):
        for ahead in tl.static_range(8):
            total += tl.load(partials + (first + done + ahead), done + ahead < chunks, other=0)
    _store_scaled(out + row, total, row < rows, alpha, beta, bias, row, 0, bias_row, 0, SUM)
