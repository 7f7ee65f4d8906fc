# mypy: allow-untyped-defs, allow-incomplete-defs
"""out = function(variate, x, y) at each element of flat arrays.

Philox gives four words for each counter. The array is cut into groups of four RUNs, and word w of counter
`group * RUN + i` goes to element i of the group's run w. So an element's value depends only on the seed and
its position, no word is wasted, and each access is contiguous with no exchange between threads.
"""

import triton
import triton.language as tl

from flag_gems.ops.tile.complement_kernels import complement
from flag_gems.ops.tile.kernels import cast, number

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
