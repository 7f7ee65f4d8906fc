# mypy: allow-untyped-defs, allow-incomplete-defs
"""The losses' terms, totals and gradients."""

import triton
import triton.language as tl

from flag_gems.runtime.math_library import libdevice
from flag_gems.templates.row_kernels import absorb, columns, finite_peak, quick_exp, row_starts
from flag_gems.templates.tile_kernels import cast, number


@triton.jit
def _total(values, count, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), values.dtype.element_ty)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        sums += tl.load(values + index, index < count, other=0)
    return tl.sum(sums, 0)


@triton.jit(do_not_specialize=["divisor"])
def add_up(losses, weights, loss, total_weight, count, divisor, MEAN: tl.constexpr, BLOCK: tl.constexpr):
    """One program adds partial sums in a fixed order. A mean is over the `weights`, else over `divisor`."""
    total = _total(losses, count, BLOCK)
    if weights is None:
        over = tl.cast(divisor, total.dtype)
    else:
        over = _total(weights, count, BLOCK)
        tl.store(total_weight, over.to(total_weight.dtype.element_ty))
    if MEAN:
        total /= over
    tl.store(loss, total.to(loss.dtype.element_ty))


# Losses whose target is the index of a class.


@triton.jit
def checked_class(target, live, classes, ignore_index):
    """The class, and whether its row counts. A row with a bad class does not, so it reaches no memory."""
    label = target.to(tl.int64)
    wanted = live & (label != ignore_index)
    valid = (label >= 0) & (label < classes)
    tl.device_assert(valid | (wanted == 0), "a target is not one of the classes")
    return tl.where(wanted & valid, label, 0), wanted & valid


@triton.jit
def class_weight(weight, label, counted, REAL: tl.constexpr):
    if weight is None:
        result = tl.where(counted, 1.0, 0.0).to(REAL)
    else:
        result = tl.load(weight + label, counted, other=0).to(REAL)
    return result


@triton.jit
def store_losses(losses, weights, terms, factors, row, live, program):
    """Each row's loss; or with `weights`, this program's sums of the losses and of their classes' weights."""
    if weights is None:
        tl.store(losses + row, terms.to(losses.dtype.element_ty), live)
    else:
        tl.store(losses + program, tl.sum(terms, 0))
        tl.store(weights + program, tl.sum(factors, 0))


@triton.jit(do_not_specialize=["rows", "classes", "ignore_index", "first_program"])
def nll_loss(
    x, target, weight, losses, weights, rows, classes, ignore_index, first_program, x_row, x_col, target_row,
    ROWS: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """-weight[target] * x[target], for ROWS rows."""
    program = (first_program + tl.program_id(0)).to(INDEX)
    row = program * ROWS + tl.arange(0, ROWS)
    live = row < rows
    label, counted = checked_class(tl.load(target + row * target_row, live), live, classes, ignore_index)
    factors = class_weight(weight, label, counted, REAL)
    picked = tl.load(x + row * x_row + label * x_col, counted, other=0).to(REAL)
    store_losses(losses, weights, tl.where(counted, -factors * picked, 0.0), factors, row, live, program)


@triton.jit
def nll_gradient(grad_rows, grad, target, weight, total_weight, classes, ignore_index, live):
    """Writes the one element of a row of the gradient that is not zero."""
    label, counted = checked_class(target, live, classes, ignore_index)
    if total_weight is not None:
        grad /= total_weight
    result = -grad * class_weight(weight, label, counted, grad.dtype)
    tl.store(grad_rows + label, result.to(grad_rows.dtype.element_ty), counted)


# Losses with a term for each element. All take the same arguments, and use those that they need.


@triton.jit
def squared_error(x, target, weight, beta, live):
    return (x - target) * (x - target)


@triton.jit
def squared_error_gradient(grad, x, target, weight, beta, share):
    return 2 * share * (x - target) * grad


@triton.jit
def smooth_l1(x, target, weight, beta, live):
    distance = tl.abs(x - target)
    return tl.where(distance < beta, 0.5 * distance * distance / beta, distance - 0.5 * beta)


@triton.jit
def smooth_l1_gradient(grad, x, target, weight, beta, share):
    error = x - target
    return tl.where(error < -beta, -1.0, tl.where(error > beta, 1.0, error / beta)) * share * grad


@triton.jit
def _at_least(x, least):
    return tl.where(x < least, least, x)  # Unlike tl.maximum, it keeps NaN.


@triton.jit
def binary_cross_entropy(x, target, weight, beta, live):
    """ATen keeps the logarithms above -100, so that a certain and wrong prediction has a finite loss."""
    are_probabilities = ((x >= 0) & (x <= 1)) & ((target >= 0) & (target <= 1))
    tl.device_assert(are_probabilities | (live == 0), "inputs and targets should be between 0 and 1")
    loss = (target - 1) * _at_least(libdevice.log1p(-x), -100.0) - target * _at_least(tl.log(x), -100.0)
    if weight is not None:
        loss *= weight
    return loss


@triton.jit
def binary_cross_entropy_gradient(grad, x, target, weight, beta, share):
    result = grad * (x - target) / _at_least((1 - x) * x, 1e-12) * share
    if weight is not None:
        result *= weight
    return result


term = squared_error
"""The hook of `sum_terms`."""


@triton.jit(do_not_specialize=["beta"])
def sum_terms(
    x, target, weight, beta, losses, count, x_step, target_step, weight_step,
    BLOCK: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Programs take blocks in turn, and each leaves its sum in `losses`."""
    sums = tl.zeros((BLOCK,), REAL)
    threshold = None
    if beta is not None:
        threshold = number(beta, REAL)
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
        index = tl.cast(block, INDEX) * BLOCK + tl.arange(0, BLOCK)
        live = index < count
        inputs = cast(tl.load(x + index * x_step, live), REAL)
        targets = cast(tl.load(target + index * target_step, live), REAL)
        if weight is None:
            terms = term(inputs, targets, None, threshold, live)
        else:
            terms = term(
                inputs, targets, cast(tl.load(weight + index * weight_step, live), REAL), threshold, live
            )
        sums += tl.where(live, terms, 0.0)
    tl.store(losses + tl.program_id(0), tl.sum(sums, 0))


# Cross-entropy of z = softcap * tanh(scale * x / softcap), over rows as the softmax kernels see them.
#
# With lse = log(sum(exp(z))), class weights w and target t, a row's loss is
# (1 - smoothing) * w[t] * (lse - z[t]) + smoothing * mean(w * (lse - z)) + z_loss * w[t] * lse^2.
# An option that is None is off. Rows that do not count are never read.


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
    x, target, weight, weight_sum, log_sums, losses, weights, lse, lse_rest, ignore_index, smoothing, softcap,
    z_loss, scale, rows, width, inner, first_program, x_outer, x_col, x_inner, target_row,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, RUNS: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program reads ROWS rows once, or with their `log_sums` only their targets.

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
    if log_sums is not None:
        peak = tl.load(log_sums + row, live, other=0).to(REAL)
        total = tl.exp(tl.load(log_sums + rows + row, live, other=0).to(REAL))
    for first in range(0, width if log_sums is None else 0, BLOCK):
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


# The divergence of a student's distribution s from a teacher's t, both softmaxes of scaled logits.


@triton.jit
def _log_sums(
    starts, x_col, counted, width, scale, BLOCK: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr
):
    """Each row's largest logit, and its log-sum-exp less that."""
    peak = tl.full(counted.shape, float("-inf"), REAL)
    total = tl.zeros(counted.shape, REAL)
    for first in range(0, width, BLOCK):
        col = columns(first, BLOCK, INDEX)
        z = _logits(starts + col * x_col, counted[:, None] & (col < width), scale, None, REAL)
        peak, total = absorb(peak, total, tl.where(col < width, z, float("-inf")))
    return peak[:, None], tl.log(total)[:, None]


@triton.jit
def _excess(log_p, log_q):
    """p * log(p / q), which is 0 where p is."""
    p = tl.exp(log_p)
    return tl.where(p == 0, 0.0, p * (log_p - log_q))


@triton.jit
def _log_target(log_s, log_t, beta, KIND: tl.constexpr, REAL: tl.constexpr):
    """What the student is measured against: the teacher, or the mixture (1 - beta) * s + beta * t."""
    if KIND == "js":
        larger = finite_peak(tl.maximum(log_s, log_t))
        share = number(beta, REAL)
        log_t = larger + tl.log((1 - share) * tl.exp(log_s - larger) + share * tl.exp(log_t - larger))
    return log_t


@triton.jit(do_not_specialize=["beta", "scale", "first_program"])
def divergence(
    x, teacher, factors, losses, beta, scale, rows, width, inner, first_program,
    x_outer, x_col, x_inner, teacher_outer, teacher_col, teacher_inner,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr, OVERWRITES: tl.constexpr, REAL: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows, and reads them twice; a third time if it OVERWRITES x with its gradient.

    That is times the row's factor. A row whose factor is 0 is not read, and has no loss.
    """
    row = (first_program + tl.program_id(0)).to(INDEX) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    factor = tl.load(factors + row, live, other=0).to(REAL)
    counted = factor != 0
    own = row_starts(x, row, inner, x_outer, x_inner)
    other = row_starts(teacher, row, inner, teacher_outer, teacher_inner)
    s_peak, s_rest = _log_sums(own, x_col, counted, width, scale, BLOCK, REAL, INDEX)
    t_peak, t_rest = _log_sums(other, teacher_col, counted, width, scale, BLOCK, REAL, INDEX)
    of_student = tl.zeros((ROWS,), REAL)
    of_teacher = tl.zeros((ROWS,), REAL)
    for sweep in tl.static_range(2 if OVERWRITES else 1):
        for first in range(0, width, BLOCK):
            col = columns(first, BLOCK, INDEX)
            inside = counted[:, None] & (col < width)
            log_s = _logits(own + col * x_col, inside, scale, None, REAL) - s_peak - s_rest
            log_t = _logits(other + col * teacher_col, inside, scale, None, REAL) - t_peak - t_rest
            log_m = _log_target(log_s, log_t, beta, KIND, REAL)
            if sweep == 0:
                if KIND != "kl":
                    of_student += tl.sum(tl.where(inside, _excess(log_s, log_m), 0.0), 1)
                if KIND != "reverse_kl":
                    of_teacher += tl.sum(
                        tl.where(inside, _excess(log_t, log_s if KIND == "kl" else log_m), 0.0), 1
                    )
            else:
                if KIND == "kl":
                    result = tl.exp(log_s) - tl.exp(log_t)
                else:
                    result = _excess(log_s, log_m) - tl.exp(log_s) * of_student[:, None]
                if KIND == "js":
                    result *= 1 - number(beta, REAL)
                result = tl.where(inside, result * (factor * number(scale, REAL))[:, None], 0.0)
                tl.store(own + col * x_col, result.to(x.dtype.element_ty), live[:, None] & (col < width))
    if KIND == "js":
        of_student *= 1 - number(beta, REAL)
        of_teacher *= number(beta, REAL)
    tl.store(losses + row, of_student + of_teacher, live)
