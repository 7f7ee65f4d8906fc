# mypy: allow-untyped-defs, allow-incomplete-defs
"""Choosing categories in proportion to their weights."""

import triton
import triton.language as tl

from flag_gems.ops.tile.kernels import cast


@triton.jit
def check_weight(weight, unused):
    tl.device_assert(
        (weight >= 0) & (weight < float("inf")),
        "probability tensor contains either `inf`, `nan` or element < 0",
    )


@triton.jit
def _check_heaviest(holds):
    tl.device_assert(holds, "invalid multinomial distribution (sum of probabilities <= 0)")


@triton.jit
def speed(wait, weight, unused, DTYPE: tl.constexpr):
    """The largest weight / wait falls on each category in proportion to its weight. Logs cannot overflow."""
    return tl.log(weight) - tl.log(wait)


@triton.jit
def winner(category, best_speed, inside):
    _check_heaviest((best_speed != float("-inf")) | ~inside)
    return category


@triton.jit
def tickets(weight, heaviest, inside):
    """Weights as integers, whose running sums are exact: a category of weight 0 gets no room between them.

    2^24 categories of 2^38 tickets fit in 62 bits.
    """
    check_weight(tl.where(inside, weight, 0), None)
    _check_heaviest((heaviest != 0) | ~inside)
    return cast(weight / heaviest * 2.0**38, tl.int64)


@triton.jit
def holder(bits, total, sums, inside, categories, halvings):
    """The first category whose running sum exceeds `bits` / 2^62 of the row's total."""
    high, low = bits >> 31, bits & 0x7FFFFFFF
    ticket = high * (total >> 31) + ((high * (total & 0x7FFFFFFF)) >> 31) + ((low * (total >> 31)) >> 31)
    first = tl.zeros(bits.shape, tl.int32)
    last = first + (categories - 1)
    for _ in range(halvings):
        middle = (first + last) >> 1
        beyond = (tl.load(sums + middle, inside, other=0) <= ticket) & (middle < last)
        first, last = tl.where(beyond, middle + 1, first), tl.where(beyond, last, middle)
    return first
