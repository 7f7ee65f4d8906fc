# mypy: allow-untyped-defs, allow-incomplete-defs
"""Comparing, choosing and bit operations."""

from dataclasses import replace

import triton
import triton.language as tl

from flag_gems.ops.pointwise.declaration import elementwise, three_forms
from flag_gems.ops.pointwise.promotion import ANY, BITS, TO_BOOL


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
