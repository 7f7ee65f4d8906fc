# mypy: allow-untyped-defs, allow-incomplete-defs
"""Losses whose target is the index of a class."""

import triton
import triton.language as tl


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
