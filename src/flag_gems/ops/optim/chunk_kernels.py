# mypy: allow-untyped-defs, allow-incomplete-defs
"""Walking one chunk of a flat array. `inside` is None in whole blocks, which keeps their accesses wide."""

import triton
import triton.language as tl

from flag_gems.ops.tile.kernels import cast


@triton.jit
def chunk_bounds(chunk, size, blocks, BLOCK: tl.constexpr):
    """Where the chunk begins, where its whole blocks end, and where it ends."""
    begin = chunk * blocks * BLOCK
    end = tl.minimum(begin + blocks * BLOCK, size)
    return begin, end // BLOCK * BLOCK, end


@triton.jit
def read(x, at, inside, DTYPE: tl.constexpr):
    if inside is None:
        values = tl.load(x + at)
    else:
        values = tl.load(x + at, inside, other=0)
    return cast(values, DTYPE)


@triton.jit
def write(x, at, inside, values):
    tl.store(x + at, cast(values, x.dtype.element_ty), inside)


@triton.jit
def square_root(x):
    """Correctly rounded; in fp32 `tl.sqrt` is an approximation."""
    if x.dtype == tl.float32:
        result = tl.sqrt_rn(x)
    else:
        result = tl.sqrt(x)
    return result


@triton.jit
def larger(x, y):
    """NaN wins."""
    return tl.where((y > x) | (y != y), y, x)
