# mypy: allow-untyped-defs, allow-incomplete-defs
"""Sums, products, quotients and powers."""

import triton
import triton.language as tl

from flag_gems.ops.pointwise.math_kernels import divide, reciprocal, trunc
from flag_gems.runtime.math_library import libdevice


@triton.jit
def add(x, y, alpha):
    return x + y if alpha is None else x + alpha * y


@triton.jit
def sub(x, y, alpha):
    return x - y if alpha is None else x - alpha * y


@triton.jit
def mul(x, y):
    return x * y


@triton.jit
def addcmul(x, a, b, value):
    return x + value * a * b


@triton.jit
def addcdiv(x, a, b, value):
    return x + value * divide(a, b)


@triton.jit
def lerp(start, end, weight):
    """From the nearer end, so that weights of 0 and 1 give the ends exactly."""
    gap = end - start
    return tl.where(tl.abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


@triton.jit
def fmod(x, y, inside):
    if x.dtype.is_floating():
        rest = libdevice.fmod(x, y)
    else:
        tl.device_assert((y != 0) | (inside == 0), "ZeroDivisionError")
        rest = x % y
    return rest


@triton.jit
def _overshoots(rest, y):
    return (rest != 0) & ((rest < 0) != (y < 0))


@triton.jit
def remainder(x, y, inside):
    rest = fmod(x, y, inside)
    return tl.where(_overshoots(rest, y), rest + y, rest)


@triton.jit
def trunc_divide(x, y, inside):
    if x.dtype.is_floating():
        quotient = trunc(divide(x, y))
    else:
        tl.device_assert((y != 0) | (inside == 0), "ZeroDivisionError")
        quotient = x // y
    return quotient


@triton.jit
def floor_divide(x, y, inside):
    """Agrees with `remainder`, as in Python: 1.0 // 0.1 is 9."""
    rest = fmod(x, y, inside)
    if x.dtype.is_floating():
        plain = divide(x, y)
        whole = divide(x - rest, y) - _overshoots(rest, y).to(x.dtype)
        below = tl.floor(whole)
        quotient = tl.where(whole - below > 0.5, below + 1, below)
        quotient = tl.where(y == 0, plain, tl.where(whole == 0, plain * 0, quotient))
    else:
        quotient = x // y - _overshoots(rest, y).to(x.dtype)
    return quotient


@triton.jit
def pow(base, exponent):
    if base.dtype.is_floating():
        power = libdevice.pow(base, exponent)
    else:
        power = tl.full(base.shape, 1, base.dtype)
        square, bits = base, exponent
        for _ in range(base.dtype.primitive_bitwidth):
            power = tl.where((bits & 1) != 0, power * square, power)
            square *= square
            bits >>= 1
        # With a negative exponent only 1 and -1 leave a whole number.
        power = tl.where((exponent < 0) & (tl.abs(base) != 1), tl.zeros_like(power), power)
    return power


@triton.jit
def small_power(x, EXPONENT: tl.constexpr):
    power = tl.full(x.shape, 1, x.dtype)
    for _ in tl.static_range(EXPONENT if EXPONENT > 0 else -EXPONENT):
        power *= x
    return reciprocal(power) if EXPONENT < 0 else power
