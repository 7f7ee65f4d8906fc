# mypy: allow-untyped-defs, allow-incomplete-defs
"""Losses with a term for each element. All take the same arguments, and use those that they need."""

import triton
import triton.language as tl

from flag_gems.ops.tile.kernels import cast, number
from flag_gems.runtime.math_library import libdevice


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
