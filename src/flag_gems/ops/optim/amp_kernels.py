# mypy: allow-untyped-defs, allow-incomplete-defs
"""Loss scaling: unscaling gradients, and moving the scale."""

import triton
import triton.language as tl

from flag_gems.ops.optim.chunk_kernels import chunk_bounds, read, write
from flag_gems.ops.tile.kernels import cast


@triton.jit
def _unscaled(x, at, inside, factor):
    """Returns 0 for a finite element, and NaN for any other."""
    values = read(x, at, inside, factor.dtype)
    write(x, at, inside, values * factor)
    return values * 0


@triton.jit
def unscale(
    chunk, x, size, found_inf, inv_scale, blocks, MATH: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr
):
    factor = cast(tl.load(inv_scale), MATH)
    begin, whole, end = chunk_bounds(chunk, size, blocks, BLOCK)
    marks, tail_marks = tl.zeros((BLOCK,), MATH), tl.zeros((TAIL,), MATH)
    for first in range(begin, whole, BLOCK):
        marks += _unscaled(x, first + tl.arange(0, BLOCK), None, factor)
    for first in range(whole, end, TAIL):
        at = first + tl.arange(0, TAIL)
        tail_marks += _unscaled(x, at, at < end, factor)
    mark = tl.sum(marks, 0) + tl.sum(tail_marks, 0)
    if mark != mark:
        tl.store(found_inf, 1.0)  # Programs that race here all store the same value.


@triton.jit(do_not_specialize=["interval"])
def update_scale(scale, streak, found_inf, growth, backoff, interval):
    """`streak` counts the steps since the scale last changed."""
    old, steps = tl.load(scale), tl.load(streak) + 1
    overflowed, due = tl.load(found_inf) != 0, steps == interval
    grown = tl.where(due & (tl.abs(old * growth) < float("inf")), old * growth, old)
    tl.debug_barrier()  # Every thread reads these, and one writes them.
    tl.store(scale, tl.where(overflowed, old * backoff, grown))
    tl.store(streak, tl.where(overflowed | due, 0, steps))
