# mypy: allow-untyped-defs, allow-incomplete-defs
"""What the reductions put in the template's hooks."""

import triton
import triton.language as tl

from flag_gems.ops.tile.kernels import cast
from flag_gems.runtime.math_library import libdevice


@triton.jit
def product(a, b):
    return a * b


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def smaller(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def quotient(value, divisor):
    return value / divisor


@triton.jit
def is_nonzero(x, parameter, STATE: tl.constexpr):
    return (x != 0).to(STATE)


@triton.jit
def magnitude(x, parameter, STATE: tl.constexpr):
    return tl.abs(cast(x, STATE))


@triton.jit
def square(x, parameter, STATE: tl.constexpr):
    return cast(x, STATE) * cast(x, STATE)


@triton.jit
def square_root(value, parameter):
    return tl.sqrt(value) if value.dtype == tl.float64 else tl.sqrt_rn(value)


@triton.jit
def power(x, order, STATE: tl.constexpr):
    return libdevice.pow(tl.abs(cast(x, STATE)), tl.broadcast_to(order, x.shape))


@triton.jit
def root(value, order):
    return libdevice.pow(value, tl.broadcast_to(1 / order, value.shape))


@triton.jit
def reversed_order(value, parameter):
    """Its own inverse. Negation would overflow at the least integer."""
    return value * -1 if value.dtype.is_floating() else ~value


@triton.jit
def in_reversed_order(x, parameter, STATE: tl.constexpr):
    return reversed_order(cast(x, STATE), parameter)


@triton.jit
def keep_first_largest(value, position, count, new, new_position, new_count):
    """NaN beats every number. A row of nothing but the identity keeps its first position, 0."""
    wins = (new > value) | ((new != new) & (value == value))
    return tl.where(wins, new, value), tl.where(wins, new_position, position)


@triton.jit
def first_largest(value, position, count, AXIS: tl.constexpr):
    best = tl.reduce(value, AXIS, larger)
    ties = (value == tl.expand_dims(best, AXIS)) | (value != value)
    NOWHERE: tl.constexpr = 2**63 - 1 if position.dtype == tl.int64 else 2**31 - 1
    return best, tl.min(tl.where(ties, position, NOWHERE), AXIS)


@triton.jit
def itself(x, position):
    return x


@triton.jit
def widen_range(least, most, count, new_least, new_most, new_count):
    return smaller(least, new_least), larger(most, new_most)


@triton.jit
def whole_range(least, most, count, AXIS: tl.constexpr):
    return tl.reduce(least, AXIS, smaller), tl.reduce(most, AXIS, larger)


@triton.jit
def no_spread(x, parameter, STATE: tl.constexpr):
    """A single element's squared distance from its own mean: 0, or NaN if it is not finite."""
    return cast(x, STATE) * 0


@triton.jit
def pool_moments(spread, mean, count, new_spread, new_mean, new_count):
    """Chan's update of a mean and of the sum of squared distances from it."""
    shift = (new_mean - mean) * (new_count / tl.maximum(count + new_count, 1))
    return spread + new_spread + shift * count * (new_mean - mean), mean + shift


@triton.jit
def pooled_moments(spread, mean, count, AXIS: tl.constexpr):
    share = count / tl.expand_dims(tl.maximum(tl.sum(count, AXIS), 1), AXIS)
    centre = tl.sum(share * mean, AXIS)
    # The second sum takes out the rounding of the first, so that a constant row has no spread.
    centre += tl.sum(share * (mean - tl.expand_dims(centre, AXIS)), AXIS)
    distance = mean - tl.expand_dims(centre, AXIS)
    return tl.sum(spread + count * distance * distance, AXIS), centre
