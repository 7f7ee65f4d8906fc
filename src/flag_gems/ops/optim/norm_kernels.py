# mypy: allow-untyped-defs, allow-incomplete-defs
"""Each tensor's p-norm: a partial result for each chunk, then one program for each tensor.

ORDER is "0", "1", "2", "inf", "-inf", or "p" for any other. The infinite ones take a maximum, the rest a sum.
"""

import triton
import triton.language as tl

from flag_gems.ops.optim.chunk_kernels import chunk_bounds, larger, read, square_root
from flag_gems.ops.tile.kernels import cast, number
from flag_gems.runtime.math_library import libdevice


@triton.jit
def _term(x, p, ORDER: tl.constexpr):
    if ORDER == "2":
        term = x * x
    elif ORDER == "0":
        term = tl.where(x != 0, 1, 0).to(x.dtype)
    elif ORDER == "p":
        term = libdevice.pow(tl.abs(x), tl.broadcast_to(p, x.shape))
    elif ORDER == "-inf":
        term = -tl.abs(x)
    else:
        term = tl.abs(x)
    return term


@triton.jit
def _nothing(SIZE: tl.constexpr, MATH: tl.constexpr, EXTREME: tl.constexpr):
    return tl.full((SIZE,), float("-inf") if EXTREME else 0, MATH)


@triton.jit
def _combined(a, b, EXTREME: tl.constexpr):
    return larger(a, b) if EXTREME else a + b


@triton.jit
def _total(terms, EXTREME: tl.constexpr):
    if EXTREME:
        total = tl.max(terms, 0) + tl.sum(tl.where(terms != terms, terms, 0), 0)  # tl.max drops NaN.
    else:
        total = tl.sum(terms, 0)
    return total


@triton.jit
def partial_norms(
    chunk, x, size, place, partials, p, blocks,
    ORDER: tl.constexpr, EXTREME: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr,
):  # fmt: skip
    """The tensor's partial results start at `place`."""
    MATH: tl.constexpr = partials.dtype.element_ty
    power = number(p, MATH)
    begin, whole, end = chunk_bounds(chunk, size, blocks, BLOCK)
    terms, tail = _nothing(BLOCK, MATH, EXTREME), _nothing(TAIL, MATH, EXTREME)
    for first in range(begin, whole, BLOCK):
        values = read(x, first + tl.arange(0, BLOCK), None, MATH)
        terms = _combined(terms, _term(values, power, ORDER), EXTREME)
    for first in range(whole, end, TAIL):
        at = first + tl.arange(0, TAIL)
        last = _term(read(x, at, at < end, MATH), power, ORDER)
        tail = tl.where(at < end, _combined(tail, last, EXTREME), tail)
    tl.store(partials + place + chunk, _combined(_total(terms, EXTREME), _total(tail, EXTREME), EXTREME))


@triton.jit
def norms(
    chunk, out, place, count, partials, root, ORDER: tl.constexpr, EXTREME: tl.constexpr, BLOCK: tl.constexpr
):
    MATH: tl.constexpr = partials.dtype.element_ty
    terms = _nothing(BLOCK, MATH, EXTREME)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        terms = tl.where(
            at < count, _combined(terms, read(partials + place, at, at < count, MATH), EXTREME), terms
        )
    total = tl.abs(_total(terms, EXTREME))
    if ORDER == "2":
        total = square_root(total)
    if ORDER == "p":
        total = libdevice.pow(total, number(root, MATH))
    tl.store(out, cast(total, out.dtype.element_ty))
