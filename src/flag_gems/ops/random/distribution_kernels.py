# mypy: allow-untyped-defs, allow-incomplete-defs
"""The hooks of `kernels.sample` for each distribution."""

import triton
import triton.language as tl

from flag_gems.ops.tile.kernels import cast
from flag_gems.runtime.math_library import libdevice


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
    return -libdevice.log1p(-u), -libdevice.log1p(-v)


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
        value = tl.maximum(value, 2.0**-24 if DTYPE == tl.float16 else 2.0**-126)
    return tl.where(rate == float("inf"), 0, value)


@triton.jit
def bernoulli(u, p, unused, DTYPE: tl.constexpr):
    return u < p


@triton.jit
def check_probability(p, unused):
    tl.device_assert((p >= 0) & (p <= 1), "bernoulli expects probabilities from 0 to 1")


@triton.jit
def dropout_backward(grad, kept, scale):
    return grad * kept * scale
