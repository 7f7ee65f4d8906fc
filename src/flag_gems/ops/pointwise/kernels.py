# mypy: allow-untyped-defs, allow-incomplete-defs
"""The scalar functions. `@elementwise` makes an op of one; ops.py plans the others."""

from dataclasses import replace

import triton
import triton.language as tl

from flag_gems.ops.pointwise.declaration import elementwise, gradient_forms, three_forms
from flag_gems.runtime.math_library import atan_in_range, libdevice, log1p_in_range, precise
from flag_gems.templates.conventions import (
    ANY,
    BITS,
    FLOAT,
    INT_TO_FLOAT,
    NUMBERS,
    SAME_FLOAT,
    SAME_NUMBER,
    TO_BOOL,
)

# Functions of one value, and atan2.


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
    if x.dtype == tl.float32:
        size = tl.abs(x)
        # Past 2^32, where the square may overflow, it is log(2 * size).
        huge, square = size > 2.0**32, size * size
        excess = tl.where(huge, size * 2.0**-8, size + square / (1 + tl.sqrt(1 + square)))
        angle = log1p_in_range(excess) + tl.where(huge, 9 * 0.6931471805599453, 0.0)
        angle = tl.where(size == float("inf"), size, angle)
        sign = x.to(tl.int32, bitcast=True) & -0x80000000
        result = (angle.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    else:
        result = libdevice.asinh(x)
    return result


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
    """The angle in the first octant, then mirrored. A NaN fails each test, and so reaches the quotient."""
    rise, run = tl.abs(y), tl.abs(x)
    steep = rise > run
    slope = tl.where(steep, run, rise) / tl.where(steep, rise, run)
    angle = atan_in_range(tl.where(rise == run, tl.where(rise == 0, rise, 1), slope))
    angle = tl.where(steep, 1.5707963267948966 - angle, angle)
    angle = tl.where(_is_negative(x), 3.141592653589793 - angle, angle)
    return tl.where(_is_negative(y), angle * -1.0, angle)


# Sums, products, quotients and powers.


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
def trunc_divide(x, y, inside, ROUNDED_TO: tl.constexpr):
    if x.dtype.is_floating():
        quotient = divide(x, y)
        if ROUNDED_TO is not None:
            quotient = quotient.to(ROUNDED_TO).to(x.dtype)
        quotient = trunc(quotient)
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


# Comparing, choosing and bit operations.


def _comparison(name: str):
    return elementwise(TO_BOOL, (*three_forms(name, "Tensor"), *three_forms(name, "Scalar")))


@_comparison("eq")
def eq(x, y):
    return x == y


@_comparison("ne")
def ne(x, y):
    return x != y


@_comparison("lt")
def lt(x, y):
    return x < y


@_comparison("le")
def le(x, y):
    return x <= y


@_comparison("gt")
def gt(x, y):
    return x > y


@_comparison("ge")
def ge(x, y):
    return x >= y


@elementwise(BITS, three_forms("bitwise_and", "Tensor"))
def bitwise_and(x, y):
    return x & y


@elementwise(BITS, three_forms("bitwise_or", "Tensor"))
def bitwise_or(x, y):
    return x | y


@elementwise(BITS, three_forms("bitwise_xor", "Tensor"))
def bitwise_xor(x, y):
    return x ^ y


@elementwise(TO_BOOL, ("logical_and", "logical_and.out"))
def logical_and(x, y):
    return (x != 0) & (y != 0)


@elementwise(TO_BOOL, ("logical_or", "logical_or.out"))
def logical_or(x, y):
    return (x != 0) | (y != 0)


@elementwise(TO_BOOL, ("logical_xor", "logical_xor.out"))
def logical_xor(x, y):
    return (x != 0) ^ (y != 0)


@elementwise(replace(BITS, casts_out=False))
def bitwise_not(x):
    return x == 0 if x.dtype == tl.int1 else -x - 1


@elementwise(TO_BOOL, ("logical_not", "logical_not.out"))
def logical_not(x):
    return x == 0


@elementwise(ANY, ("maximum", "maximum.out"))
def maximum(x, y):
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@elementwise(ANY, ("minimum", "minimum.out"))
def minimum(x, y):
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def clamp(x, low, high):
    return minimum(maximum(x, low), high)


@triton.jit
def where(condition, x, y):
    return tl.where(condition, x, y)


@triton.jit
def masked_fill(x, mask, value):
    return tl.where(mask, value, x)


# Activations and their gradients. Each `grad` is the gradient of the activation's result.


@elementwise(SAME_NUMBER, ("relu", "relu_"))
def relu(x):
    return tl.where(x < 0, tl.zeros_like(x), x)


@elementwise(replace(NUMBERS, swapped=True), gradient_forms("threshold_backward"), inputs=2, settings=(0,))
def threshold_backward(grad, x, threshold):
    return tl.where(x <= threshold, tl.zeros_like(grad), grad)


@elementwise(SAME_FLOAT)
def leaky_relu(x, negative_slope=0.01):
    return tl.where(x > 0, x, x * negative_slope)


@triton.jit
def leaky_relu_backward(grad, x, negative_slope):
    return tl.where(x > 0, grad, grad * negative_slope)


@elementwise(FLOAT, gradient_forms("hardtanh_backward"), inputs=2, settings=(-1, 1))
def hardtanh_backward(grad, x, low, high):
    return tl.where((x <= low) | (x >= high), 0, grad)


@elementwise(INT_TO_FLOAT)
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@elementwise(FLOAT, gradient_forms("sigmoid_backward"))
def sigmoid_backward(grad, y):
    return grad * (1 - y) * y


@elementwise(FLOAT, gradient_forms("tanh_backward"))
def tanh_backward(grad, y):
    return grad * (1 - y * y)


@elementwise(SAME_FLOAT)
def silu(x):
    return x / (1 + tl.exp(-x))


@elementwise(FLOAT, gradient_forms("silu_backward"))
def silu_backward(grad, x):
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@triton.jit
def _normal_cdf(x):
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def _fitted_cdf(x):
    """GELU's (1 + tanh(u)) / 2, as sigmoid(2u): one exp, and no cancelling for negative x."""
    return sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))


@triton.jit
def gelu(x):
    return x * _normal_cdf(x)


@triton.jit
def gelu_backward(grad, x):
    return grad * (_normal_cdf(x) + x * tl.exp(-0.5 * x * x) * 0.3989422804014327)


@triton.jit
def gelu_tanh(x):
    return x * _fitted_cdf(x)


@triton.jit
def gelu_tanh_backward(grad, x):
    gate = _fitted_cdf(x)
    return grad * (gate + x * gate * (1 - gate) * 1.5957691216057308 * (1 + 0.134145 * x * x))


@elementwise(SAME_FLOAT)
def elu(x, alpha=1, scale=1, input_scale=1):
    return scale * tl.where(x > 0, x, alpha * libdevice.expm1(x * input_scale))


@triton.jit
def elu_backward(grad, x, alpha, scale, input_scale, IS_RESULT: tl.constexpr):
    curve = x + alpha * scale if IS_RESULT else alpha * scale * tl.exp(x * input_scale)
    return grad * tl.where(x <= 0, input_scale * curve, scale)


@elementwise(SAME_FLOAT, ("softplus", "softplus.out"))
def softplus(x, beta=1, threshold=20):
    return tl.where(x * beta > threshold, x, libdevice.log1p(tl.exp(x * beta)) / beta)


@elementwise(FLOAT, gradient_forms("softplus_backward"), inputs=2, settings=(1, 20))
def softplus_backward(grad, x, beta, threshold):
    return tl.where(x * beta > threshold, grad, grad * sigmoid(x * beta))
