# mypy: allow-untyped-defs, allow-incomplete-defs
"""out = function(variate, x, y) at each element of flat arrays.

Philox gives four words for each counter. The array is cut into groups of four RUNs, and word w of counter
`group * RUN + i` goes to element i of the group's run w. So an element's value depends only on the seed and
its position, no word is wasted, and each access is contiguous with no exchange between threads.
"""

import triton
import triton.language as tl

from flag_gems.runtime.math_library import log1p_in_range
from flag_gems.templates.tile_kernels import cast, complement, number

RUN = tl.constexpr(1024)


@triton.jit
def variates(u, v):
    """A hook: two variates from two uniform ones."""
    return u, v


@triton.jit
def function(variate, x, y, DTYPE: tl.constexpr):
    """A hook: what is stored, in a tensor of DTYPE."""
    return variate


@triton.jit
def check(x, y):
    """A hook: asserts on the operands, which are 0 past the end."""


@triton.jit
def _top_bits(word):
    return (word >> 1).to(tl.int32)  # Ascend cannot make a float of an unsigned integer.


@triton.jit
def _uniform(word, extra, MATH: tl.constexpr):
    """A float strictly between 0 and 1, or as an integer 62 random bits."""
    if MATH == tl.float32:
        result = tl.minimum(_top_bits(word).to(MATH) * 2.0**-31 + 2.0**-32, 1 - 2.0**-24)
    else:
        result = (_top_bits(word).to(tl.int64) << 31) | _top_bits(extra).to(tl.int64)
        if MATH == tl.float64:
            result = tl.maximum((result >> 9).to(MATH), 0.5) * 2.0**-53
    return result


@triton.jit
def _operand(array, value, at, inside, MATH: tl.constexpr):
    if array is None:
        result = tl.broadcast_to(number(value, MATH), at.shape)
    elif inside is None:
        result = cast(tl.load(array + at), MATH)
    else:
        result = cast(tl.load(array + at, inside, other=0), MATH)
    return result


@triton.jit
def _emit(variate, at, count, out, kept, x, y, x_value, y_value, y_bits):
    if count is None:
        _store(variate, at, None, out, kept, x, y, x_value, y_value, y_bits)
    else:
        _store(variate, at, at < count, out, kept, x, y, x_value, y_value, y_bits)


@triton.jit
def _store(variate, at, inside, out, kept, x, y, x_value, y_value, y_bits):
    first = _operand(x, x_value, at, inside, variate.dtype)
    if kept is None:
        second = _operand(y, y_value, at, inside, variate.dtype)
        check(first, second)
        result = function(variate, first, second, out.dtype.element_ty)
    else:
        p = number(y_value, variate.dtype)
        share = complement(p, y_bits)
        # A product and not a choice, so that a dropped NaN stays NaN as in PyTorch.
        result = first * tl.where(variate >= p, tl.where(share > 0, 1 / share, 0), 0)
        tl.store(kept + at, variate >= p, inside)
    tl.store(out + at, cast(result, out.dtype.element_ty), inside)


@triton.jit
def _emit_group(r0, r1, r2, r3, at, count, out, kept, x, y, x_value, y_value, y_bits):
    _emit(r0, at, count, out, kept, x, y, x_value, y_value, y_bits)
    _emit(r1, at + RUN, count, out, kept, x, y, x_value, y_value, y_bits)
    _emit(r2, at + 2 * RUN, count, out, kept, x, y, x_value, y_value, y_bits)
    _emit(r3, at + 3 * RUN, count, out, kept, x, y, x_value, y_value, y_bits)


@triton.jit(do_not_specialize=["x_value", "y_value", "y_bits", "first_program"])
def sample(
    seed, out, kept, x, y, x_value, y_value, y_bits, count, first_program,
    BLOCK: tl.constexpr, PEELED: tl.constexpr, MATH: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK counters. A value stands for an absent array.

    With `kept` it is dropout of x with probability y. PEELED leaves whole blocks unmasked.
    """
    first = (first_program + tl.program_id(0)).to(INDEX) * BLOCK
    if BLOCK <= RUN:
        at = first + first // RUN * (3 * RUN) + tl.arange(0, BLOCK)
    else:
        at = first * 4 + tl.arange(0, BLOCK) // RUN * (3 * RUN) + tl.arange(0, BLOCK)
    low = first.to(tl.int32) + tl.arange(0, BLOCK)
    zero = tl.zeros((BLOCK,), tl.int32)
    high = zero + (first.to(tl.int64) >> 32).to(tl.int32)
    key = tl.load(seed)
    w0, w1, w2, w3 = tl.philox(key, low, high, zero, zero)
    if MATH == tl.float32:
        e0, e1, e2, e3 = w0, w1, w2, w3
    else:
        e0, e1, e2, e3 = tl.philox(key, low, high, zero + 1, zero)
    r0, r1 = variates(_uniform(w0, e0, MATH), _uniform(w1, e1, MATH))
    r2, r3 = variates(_uniform(w2, e2, MATH), _uniform(w3, e3, MATH))
    if PEELED:
        if ((first + BLOCK - 1) // RUN + 1) * (4 * RUN) <= count:
            _emit_group(r0, r1, r2, r3, at, None, out, kept, x, y, x_value, y_value, y_bits)
        else:
            _emit_group(r0, r1, r2, r3, at, count, out, kept, x, y, x_value, y_value, y_bits)
    else:
        _emit_group(r0, r1, r2, r3, at, count, out, kept, x, y, x_value, y_value, y_bits)


# The hooks of `kernels.sample` for each distribution.


@triton.jit
def _on_circle(turns):
    """The cosine and sine of an angle of -1/2 to 1/2 turns."""
    half = turns * tl.full((), 3.141592653589793, turns.dtype)
    if turns.dtype == tl.float64:
        sine, cosine = tl.sin(half), tl.cos(half)
    else:
        # Within a quarter turn Taylor's series reach fp32's precision, without libdevice's range reduction.
        s = half * half
        sine = half * (
            1 + s * (-1 / 6 + s * (1 / 120 + s * (-1 / 5040 + s * (1 / 362880 - s * (1 / 39916800)))))
        )
        cosine = 1 / 40320 + s * (-1 / 3628800 + s * (1 / 479001600))
        cosine = 1 + s * (-1 / 2 + s * (1 / 24 + s * (-1 / 720 + s * cosine)))
    return (cosine - sine) * (cosine + sine), 2 * sine * cosine


@triton.jit
def gaussians(u, v):
    """The Box-Muller transform."""
    radius = tl.sqrt(-2 * tl.log(u))
    cosine, sine = _on_circle(v - 0.5)
    return radius * cosine, radius * sine


@triton.jit
def exponentials(u, v):
    """Floats are dense near 0, so this resolves the short waits that decide a race."""
    return -log1p_in_range(-u), -log1p_in_range(-v)


@triton.jit
def uniform(u, low, high, DTYPE: tl.constexpr):
    """A value that rounds to the upper bound becomes the lower one, as in PyTorch."""
    low, high = cast(cast(low, DTYPE), u.dtype), cast(cast(high, DTYPE), u.dtype)
    value = cast(cast(low + u * (high - low), DTYPE), u.dtype)
    return tl.where(value < high, value, low)


@triton.jit
def normal(z, mean, std, DTYPE: tl.constexpr):
    return mean + std * z


@triton.jit
def check_std(mean, std):
    tl.device_assert(std >= 0, "normal expects all elements of std >= 0.0")


@triton.jit
def exponential(wait, rate, unused, DTYPE: tl.constexpr):
    """Never 0, unless the rate is infinite."""
    value = wait / rate
    if DTYPE != tl.float64:
        least = tl.where(rate == float("inf"), 0.0, 2.0**-24 if DTYPE == tl.float16 else 2.0**-126)
        value = tl.maximum(value, least)
    return value


@triton.jit
def bernoulli(u, p, unused, DTYPE: tl.constexpr):
    return u < p


@triton.jit
def check_probability(p, unused):
    tl.device_assert((p >= 0) & (p <= 1), "bernoulli expects probabilities from 0 to 1")


@triton.jit
def dropout_backward(grad, kept, scale):
    return grad * kept * scale


# Choosing categories in proportion to their weights.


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
