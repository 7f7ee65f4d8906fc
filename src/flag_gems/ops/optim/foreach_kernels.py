# mypy: allow-untyped-defs, allow-incomplete-defs
"""out = function(x, y, z, factor) at each element, and the functions. Each ignores what its op lacks."""

import triton
import triton.language as tl

from flag_gems.ops.optim.chunk_kernels import chunk_bounds, larger, read, square_root, write
from flag_gems.ops.pointwise.arithmetic_kernels import pow as power
from flag_gems.ops.tile.kernels import cast, number


@triton.jit
def function(x, y, z, factor):
    """The hook. Unbound, it fills with the scalar."""
    return y


@triton.jit
def _operand(array, at, inside, otherwise, COMMON: tl.constexpr):
    if array is None:
        values = tl.broadcast_to(otherwise, at.shape)
    else:
        values = cast(read(array, at, inside, COMMON), otherwise.dtype)
    return values


@triton.jit
def _apply(out, x, y, z, scalar, factor, at, inside, COMMON: tl.constexpr):
    result = function(
        _operand(x, at, inside, scalar, COMMON),
        _operand(y, at, inside, scalar, COMMON),
        _operand(z, at, inside, scalar, COMMON),
        factor,
    )
    if out is None:
        write(x, at, inside, cast(result, COMMON))
    else:
        write(out, at, inside, cast(result, COMMON))


@triton.jit
def elementwise(
    chunk, out, x, y, z, size, value, value_tensor, factor, blocks,
    COMMON: tl.constexpr, MATH: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr,
):  # fmt: skip
    """With no `out`, x is updated. `value`, or the element of `value_tensor`, stands for an absent array."""
    if value_tensor is None:
        scalar = number(value, MATH)
    else:
        scalar = cast(tl.load(value_tensor), MATH)
    weight = number(factor, MATH)
    begin, whole, end = chunk_bounds(chunk, size, blocks, BLOCK)
    for first in range(begin, whole, BLOCK):
        _apply(out, x, y, z, scalar, weight, first + tl.arange(0, BLOCK), None, COMMON)
    for first in range(whole, end, TAIL):
        at = first + tl.arange(0, TAIL)
        _apply(out, x, y, z, scalar, weight, at, at < end, COMMON)


@triton.jit
def _quotient(x, y):
    """Correctly rounded; in fp32 `/` is an approximation."""
    if x.dtype == tl.float32:
        result = tl.div_rn(x, y)
    else:
        result = x / y
    return result


@triton.jit
def add(x, y, z, factor):
    return x + factor * y


@triton.jit
def sub(x, y, z, factor):
    return x - factor * y


@triton.jit
def mul(x, y, z, factor):
    return x * y


@triton.jit
def div(x, y, z, factor):
    return _quotient(x, y)


@triton.jit
def addcmul(x, y, z, factor):
    return x + factor * (y * z)


@triton.jit
def addcdiv(x, y, z, factor):
    return x + factor * _quotient(y, z)


@triton.jit
def lerp(x, y, z, factor):
    # Measured from the nearer end, so that weights of 0 and 1 give the ends exactly.
    return tl.where(tl.abs(z) < 0.5, x + z * (y - x), y - (y - x) * (1 - z))


@triton.jit
def maximum(x, y, z, factor):
    return larger(x, y)


@triton.jit
def minimum(x, y, z, factor):
    return tl.where((y < x) | (y != y), y, x)


@triton.jit
def neg(x, y, z, factor):
    return x * cast(tl.full((), -1, tl.int32), x.dtype)  # Triton's -x is 0 - x, which never gives -0.


@triton.jit
def reciprocal(x, y, z, factor):
    return _quotient(tl.full(x.shape, 1, x.dtype), x)


@triton.jit
def sqrt(x, y, z, factor):
    return square_root(x)


@triton.jit
def power_of_scalar(x, y, z, factor):
    return power(y, x)
