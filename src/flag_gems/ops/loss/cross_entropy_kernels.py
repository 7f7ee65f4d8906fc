# mypy: allow-untyped-defs, allow-incomplete-defs
"""Cross-entropy of z = softcap * tanh(scale * x / softcap), over rows as the softmax kernels see them.

With lse = log(sum(exp(z))), class weights w and target t, a row's loss is
(1 - smoothing) * w[t] * (lse - z[t]) + smoothing * mean(w * (lse - z)) + z_loss * w[t] * lse^2.
An option that is None is off. Rows that do not count are never read.
"""

import triton
import triton.language as tl

from flag_gems.ops.loss.class_kernels import checked_class, class_weight, store_losses
from flag_gems.ops.softmax.kernels import absorb, columns, finite_peak, quick_exp, row_starts
from flag_gems.ops.tile.kernels import number
from flag_gems.runtime.math_library import libdevice


@triton.jit
def _logits(pointers, inside, scale, softcap, REAL: tl.constexpr):
    z = tl.load(pointers, inside, other=0).to(REAL)
    if scale is not None:
        z *= number(scale, REAL)
    if softcap is not None:
        z = number(softcap, REAL) * libdevice.tanh(z * (1 / number(softcap, REAL)))
    return z


@triton.jit
def _mean_weight(weight_sum, width, REAL: tl.constexpr):
    return tl.cast(1, REAL) if weight_sum is None else tl.load(weight_sum) / width


@triton.jit(do_not_specialize=["ignore_index", "smoothing", "softcap", "z_loss", "scale", "first_program"])
def cross_entropy(
    x, target, weight, weight_sum, losses, weights, lse, lse_rest, ignore_index, smoothing, softcap, z_loss,
    scale, rows, width, inner, first_program, x_outer, x_col, x_inner, target_row,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, RUNS: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program reads ROWS rows once.

    Each of a block's RUNS keeps its own maximum and sum. Where a run is one thread's load, the loop then
    exchanges nothing between threads. `lse_rest` is what rounding took from `lse`.
    """
    program = (first_program + tl.program_id(0)).to(INDEX)
    row = program * ROWS + tl.arange(0, ROWS)
    live = row < rows
    label, counted = checked_class(tl.load(target + row * target_row, live), live, width, ignore_index)
    starts = row_starts(x, row, inner, x_outer, x_inner)
    peak = tl.full((ROWS * RUNS,), float("-inf"), REAL)
    total = tl.zeros((ROWS * RUNS,), REAL)
    weighted = tl.zeros((ROWS,), REAL)
    picked = _logits(starts + label.to(INDEX)[:, None] * x_col, counted[:, None], scale, softcap, REAL)
    picked = tl.sum(picked, 1)
    origin = finite_peak(picked)  # Summed from here, the logits' shared offset costs no digits.
    for first in range(0, width, BLOCK):
        col = columns(first, BLOCK, INDEX)
        inside = counted[:, None] & (col < width)
        if (scale is None and softcap is None) and smoothing is None:
            padded = tl.load(starts + col * x_col, inside, other=float("-inf")).to(REAL)
        else:
            z = _logits(starts + col * x_col, inside, scale, softcap, REAL)
            padded = tl.where(col < width, z, float("-inf"))
        peak, total = absorb(peak, total, tl.reshape(padded, (ROWS * RUNS, BLOCK // RUNS)))
        if smoothing is not None:
            z = tl.where(col < width, z - origin[:, None], 0.0)
            if weight is not None:
                z *= tl.load(weight + col, col < width, other=0).to(REAL)
            weighted += tl.sum(z, 1)
    if RUNS > 1:
        peaks = tl.reshape(peak, (ROWS, RUNS))
        peak = tl.max(peaks, 1)
        total = tl.sum(tl.reshape(total, (ROWS, RUNS)) * tl.exp(peaks - finite_peak(peak)[:, None]), 1)

    factors = class_weight(weight, label, counted, REAL)
    logarithm = peak + tl.log(total)
    # Not from the logarithm, whose rounding would swamp a small loss among large logits.
    terms = factors * (peak - picked + tl.log(total))
    if smoothing is not None:
        spread = _mean_weight(weight_sum, width, REAL) * (peak - origin + tl.log(total)) - weighted / width
        terms = (1 - number(smoothing, REAL)) * terms + number(smoothing, REAL) * spread
    if z_loss is not None:
        terms += number(z_loss, REAL) * factors * logarithm * logarithm
    tl.store(lse + row, tl.where(counted, logarithm, 0.0), live)
    tl.store(lse_rest + row, tl.where(counted, peak - logarithm + tl.log(total), 0.0), live)
    store_losses(losses, weights, tl.where(counted, terms, 0.0), factors, row, live, program)


@triton.jit(do_not_specialize=["ignore_index", "smoothing", "softcap", "z_loss", "scale", "first_program"])
def cross_entropy_backward(
    grad, x, target, weight, weight_sum, lse, lse_rest, total_weight, grad_x, ignore_index, smoothing,
    softcap, z_loss, scale, rows, width, inner, first_program, grad_row, x_outer, x_col, x_inner, target_row,
    grad_x_outer, grad_x_col, grad_x_inner,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns one tile, and reads it before it writes, so `grad_x` may be `x`. No `grad` means 1."""
    program = (first_program + tl.program_id(0)).to(INDEX)
    blocks = tl.cdiv(width, BLOCK)
    row = program // blocks * ROWS + tl.arange(0, ROWS)
    col = columns(program % blocks * BLOCK, BLOCK, INDEX)
    live = row < rows
    label, counted = checked_class(tl.load(target + row * target_row, live), live, width, ignore_index)
    source = row_starts(x, row, inner, x_outer, x_inner) + col * x_col
    z = _logits(source, counted[:, None] & (col < width), scale, softcap, REAL)

    upstream = tl.full((ROWS,), 1, REAL) if grad is None else tl.load(grad + row * grad_row, live).to(REAL)
    if total_weight is not None:
        upstream /= tl.load(total_weight)
    if scale is not None:
        upstream *= number(scale, REAL)
    upstream = tl.where(counted, upstream, 0.0)

    logarithm = tl.load(lse + row, live, other=0)
    factors = class_weight(weight, label, counted, REAL)
    of_target = factors
    of_softmax = factors
    if smoothing is not None:
        of_target = factors * (1 - number(smoothing, REAL))
        of_softmax = of_target + number(smoothing, REAL) * _mean_weight(weight_sum, width, REAL)
    if z_loss is not None:
        of_softmax += 2 * number(z_loss, REAL) * factors * logarithm
    log_p = z - logarithm[:, None]
    if lse_rest is not None:
        log_p -= tl.load(lse_rest + row, live, other=0)[:, None]
    result = (of_softmax * upstream)[:, None] * quick_exp(log_p)
    result -= tl.where(col == label.to(INDEX)[:, None], (of_target * upstream)[:, None], 0.0)
    if smoothing is not None:
        of_each = number(smoothing, REAL) / width * upstream
        result -= of_each[:, None] * class_weight(weight, col, col < width, REAL)
    if softcap is not None:
        ratio = z * (1 / number(softcap, REAL))
        result *= 1 - ratio * ratio
    sink = row_starts(grad_x, row, inner, grad_x_outer, grad_x_inner) + col * grad_x_col
    tl.store(sink, result.to(grad_x.dtype.element_ty), live[:, None] & (col < width))


@triton.jit
def scaled_sum(value, grad, total_weight):
    """What no counted row reaches stays 0, though the mean of no rows makes the factor infinite."""
    if total_weight is not None:
        grad /= total_weight
    return tl.where(value == 0, 0.0, value * grad)
