# mypy: allow-untyped-defs, allow-incomplete-defs
"""Functions of one value, and atan2."""

from dataclasses import replace

import triton
import triton.language as tl

from flag_gems.ops.pointwise.declaration import elementwise
from flag_gems.ops.pointwise.promotion import ANY, INT_TO_FLOAT, SAME_NUMBER, TO_BOOL
from flag_gems.runtime.math_library import libdevice, precise


@triton.jit
def divide(x, y):
    """Correctly rounded. In fp32 Triton's `/` can be two steps off, which makes 6 / 3 less than 2."""
    return tl.div_rn(x, y) if x.dtype == tl.float32 else x / y


@elementwise(SAME_NUMBER, ("abs", "abs.out", "abs_"))
def abs_(x):
    return tl.abs(x)


@elementwise(SAME_NUMBER)
def neg(x):
    return x * -1.0 if x.dtype.is_floating() else -x  # Triton's minus is 0 - x, which has no -0.0.


@elementwise(replace(ANY, casts_out=False))
def sign(x):
    return (x > 0).to(tl.int32) - (x < 0).to(tl.int32)


@elementwise(TO_BOOL, ("isnan",))
def isnan(x):
    return x != x


@elementwise(SAME_NUMBER)
def ceil(x):
    return tl.ceil(x) if x.dtype.is_floating() else x


@elementwise(SAME_NUMBER)
def floor(x):
    return tl.floor(x) if x.dtype.is_floating() else x


@elementwise(SAME_NUMBER)
def trunc(x):
    return tl.where(x < 0, tl.ceil(x), tl.floor(x)) if x.dtype.is_floating() else x


@elementwise(SAME_NUMBER)
def round_(x):
    return libdevice.nearbyint(x) if x.dtype.is_floating() else x


@triton.jit
def round_decimals(x, unit, TO_TENS: tl.constexpr):
    return round_(divide(x, unit)) * unit if TO_TENS else divide(round_(x * unit), unit)


@elementwise(INT_TO_FLOAT)
def reciprocal(x):
    return divide(tl.full(x.shape, 1, x.dtype), x)


@elementwise(INT_TO_FLOAT)
def sqrt(x):
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@elementwise(INT_TO_FLOAT)
def rsqrt(x):
    return tl.rsqrt(x)


@elementwise(INT_TO_FLOAT)
def exp(x):
    return precise.exp(x)


@elementwise(INT_TO_FLOAT)
def log(x):
    return tl.log(x)


@elementwise(INT_TO_FLOAT)
def log2(x):
    return tl.log2(x)


@elementwise(INT_TO_FLOAT)
def erf(x):
    return tl.erf(x)


@elementwise(INT_TO_FLOAT)
def expm1(x):
    return libdevice.expm1(x)


@elementwise(INT_TO_FLOAT)
def log10(x):
    return libdevice.log10(x)


@elementwise(INT_TO_FLOAT)
def log1p(x):
    return libdevice.log1p(x)


@elementwise(INT_TO_FLOAT)
def asin(x):
    return libdevice.asin(x)


@elementwise(INT_TO_FLOAT)
def acos(x):
    return libdevice.acos(x)


@elementwise(INT_TO_FLOAT)
def atan(x):
    return libdevice.atan(x)


@elementwise(INT_TO_FLOAT)
def sinh(x):
    return libdevice.sinh(x)


@elementwise(INT_TO_FLOAT)
def cosh(x):
    return libdevice.cosh(x)


@elementwise(INT_TO_FLOAT)
def tanh(x):
    return libdevice.tanh(x)


@elementwise(INT_TO_FLOAT)
def asinh(x):
    return libdevice.asinh(x)


@elementwise(INT_TO_FLOAT)
def acosh(x):
    return libdevice.acosh(x)


@elementwise(INT_TO_FLOAT)
def atanh(x):
    return libdevice.atanh(x)


@elementwise(INT_TO_FLOAT, cost=2)
def sin(x):
    return tl.sin(x)


@elementwise(INT_TO_FLOAT, cost=2)
def cos(x):
    return tl.cos(x)


@elementwise(INT_TO_FLOAT, cost=2)
def tan(x):
    return libdevice.tan(x)


@triton.jit
def _is_negative(x):
    """True of -0.0 too."""
    return x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True) < 0


@elementwise(INT_TO_FLOAT, cost=2)
def atan2(y, x):
    """From `atan`, which every chip's library has."""
    rise, run = tl.abs(y), tl.abs(x)
    slope = tl.where(rise == 0, rise, tl.where(rise == run, 1, divide(rise, run)))
    angle = libdevice.atan(tl.where(x != x, x, slope))
    angle = tl.where(_is_negative(x), 3.141592653589793 - angle, angle)
    return tl.where(_is_negative(y), angle * -1.0, angle)
