# mypy: allow-untyped-defs, allow-incomplete-defs
"""Softmax along the middle of (outer, width, inner). A row is the `width` elements at one (outer, inner).

Results are contiguous. A row is held whole, or LOOPED over in spans, each of which has its own program.
"""

import triton
import triton.language as tl

from flag_gems.templates.row_kernels import absorb, columns, finite_peak, row_starts


@triton.jit
def _share(program, width, span, splits, ROWS: tl.constexpr):
    """This program's rows, and the first and the end of its columns."""
    first = program % splits * span
    return program // splits * ROWS + tl.arange(0, ROWS), first, first + tl.minimum(span, width - first)


@triton.jit
def _load(starts, live, col, end, step, OTHER: tl.constexpr, REAL: tl.constexpr):
    return tl.load(starts + col * step, live[:, None] & (col < end), other=OTHER).to(REAL)


@triton.jit
def _store(starts, tile, live, col, end, step):
    tl.store(starts + col * step, tile.to(starts.dtype.element_ty), live[:, None] & (col < end))


@triton.jit
def _peak_and_total(x, live, first, end, x_col, BLOCK: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr):
    peak = tl.full(live.shape, float("-inf"), REAL)
    total = tl.zeros(live.shape, REAL)
    for at in range(first, end, BLOCK):
        tile = _load(x, live, columns(at, BLOCK, INDEX), end, x_col, float("-inf"), REAL)
        peak, total = absorb(peak, total, tile)
    return peak, total


@triton.jit
def _result(shifted, powers, total, KIND: tl.constexpr):
    if KIND == "log":
        result = shifted - tl.log(total)[:, None]
    elif KIND == "safe":
        result = powers * tl.where(total == 0, 0.0, 1 / total)[:, None]
    else:
        result = powers * (1 / total)[:, None]
    return result


@triton.jit(do_not_specialize=["first_program"])
def softmax_spans(
    x, peaks, totals, rows, width, inner, span, splits, first_program, x_outer, x_col, x_inner,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Each span's maximum and sum of exponentials, into (rows, splits)."""
    program = (first_program + tl.program_id(0)).to(INDEX)
    row, first, end = _share(program, width, span, splits, ROWS)
    starts = row_starts(x, row, inner, x_outer, x_inner)
    peak, total = _peak_and_total(starts, row < rows, first, end, x_col, BLOCK, REAL, INDEX)
    tl.store(peaks + row * splits + program % splits, peak, row < rows)
    tl.store(totals + row * splits + program % splits, total, row < rows)


@triton.jit(do_not_specialize=["first_program"])
def softmax(
    x, y, peaks, totals, rows, width, inner, span, splits, first_program, x_outer, x_col, x_inner,
    KIND: tl.constexpr, LOOPED: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """y = exp(x) / sum(exp(x)), or its logarithm. The "safe" KIND gives 0 for a row that is all -inf."""
    row, first, end = _share((first_program + tl.program_id(0)).to(INDEX), width, span, splits, ROWS)
    live = row < rows
    source = row_starts(x, row, inner, x_outer, x_inner)
    sink = row_starts(y, row, inner, tl.cast(width, INDEX) * inner, 1)
    col = columns(0, BLOCK, INDEX)
    if LOOPED:
        if peaks is None:
            peak, total = _peak_and_total(source, live, first, end, x_col, BLOCK, REAL, INDEX)
            peak = finite_peak(peak)
        else:
            own, split = (row * splits)[:, None], columns(0, SPLITS, INDEX)
            each = _load(peaks + own, live, split, splits, 1, float("-inf"), REAL)
            peak = finite_peak(tl.max(each, 1))
            total = tl.sum(
                _load(totals + own, live, split, splits, 1, 0, REAL) * tl.exp(each - peak[:, None]), 1
            )
        # Backwards, so that the blocks read last, which the L2 cache still holds, are read again first.
        blocks = tl.cdiv(end - first, BLOCK)
        for done in range(blocks):
            at = col + (first + (blocks - 1 - done) * BLOCK)
            part = _load(source, live, at, end, x_col, 0, REAL) - peak[:, None]
            _store(sink, _result(part, tl.exp(part), total, KIND), live, at, end, inner)
    else:
        tile = _load(source, live, col, width, x_col, float("-inf"), REAL)
        tile -= finite_peak(tl.max(tile, 1))[:, None]
        powers = tl.exp(tile)
        _store(sink, _result(tile, powers, tl.sum(powers, 1), KIND), live, col, width, inner)


@triton.jit
def _projection(
    grad, y, live, first, end, grad_col, y_col,
    KIND: tl.constexpr, BLOCK: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    sums = tl.zeros((live.shape[0], BLOCK), REAL)
    for at in range(first, end, BLOCK):
        col = columns(at, BLOCK, INDEX)
        terms = _load(grad, live, col, end, grad_col, 0, REAL)
        if KIND != "log":
            terms *= _load(y, live, col, end, y_col, 0, REAL)
        sums += terms
    return tl.sum(sums, 1)


@triton.jit
def _gradient(g, out, projection, KIND: tl.constexpr):
    if KIND == "log":
        result = g - tl.exp(out) * projection[:, None]
    else:
        result = out * (g - projection[:, None])
    return result


@triton.jit(do_not_specialize=["first_program"])
def softmax_backward_spans(
    grad, y, totals, rows, width, inner, span, splits, first_program,
    grad_outer, grad_col, grad_inner, y_outer, y_col, y_inner,
    KIND: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Each span's share of the sum that `softmax_backward` needs, into (rows, splits)."""
    program = (first_program + tl.program_id(0)).to(INDEX)
    row, first, end = _share(program, width, span, splits, ROWS)
    grads = row_starts(grad, row, inner, grad_outer, grad_inner)
    outs = row_starts(y, row, inner, y_outer, y_inner)
    total = _projection(grads, outs, row < rows, first, end, grad_col, y_col, KIND, BLOCK, REAL, INDEX)
    tl.store(totals + row * splits + program % splits, total, row < rows)


@triton.jit(do_not_specialize=["first_program"])
def softmax_backward(
    grad, y, grad_x, totals, rows, width, inner, span, splits, first_program,
    grad_outer, grad_col, grad_inner, y_outer, y_col, y_inner,
    KIND: tl.constexpr, LOOPED: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """grad_x = y * (grad - sum(grad * y)), or for the logarithm grad - exp(y) * sum(grad)."""
    row, first, end = _share((first_program + tl.program_id(0)).to(INDEX), width, span, splits, ROWS)
    live = row < rows
    grads = row_starts(grad, row, inner, grad_outer, grad_inner)
    outs = row_starts(y, row, inner, y_outer, y_inner)
    sink = row_starts(grad_x, row, inner, tl.cast(width, INDEX) * inner, 1)
    col = columns(0, BLOCK, INDEX)
    if LOOPED:
        if totals is None:
            total = _projection(grads, outs, live, first, end, grad_col, y_col, KIND, BLOCK, REAL, INDEX)
        else:
            own, split = (row * splits)[:, None], columns(0, SPLITS, INDEX)
            total = tl.sum(_load(totals + own, live, split, splits, 1, 0, REAL), 1)
        blocks = tl.cdiv(end - first, BLOCK)
        for done in range(blocks):
            at = col + (first + (blocks - 1 - done) * BLOCK)
            g = _load(grads, live, at, end, grad_col, 0, REAL)
            out = _load(outs, live, at, end, y_col, 0, REAL)
            _store(sink, _gradient(g, out, total, KIND), live, at, end, inner)
    else:
        g = _load(grads, live, col, width, grad_col, 0, REAL)
        out = _load(outs, live, col, width, y_col, 0, REAL)
        total = tl.sum(g if KIND == "log" else g * out, 1)
        _store(sink, _gradient(g, out, total, KIND), live, col, width, inner)
