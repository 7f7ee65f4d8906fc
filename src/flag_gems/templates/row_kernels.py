# mypy: allow-untyped-defs, allow-incomplete-defs
"""What the kernels that walk rows share: placing a tile, and a running maximum and sum."""

import triton
import triton.language as tl


@triton.jit
def row_starts(x, row, inner, x_outer, x_inner):
    return (x + (row // inner * x_outer + row % inner * x_inner))[:, None]


@triton.jit
def columns(first, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    return (first + tl.arange(0, BLOCK)).to(INDEX)[None, :]


@triton.jit
def finite_peak(peak):
    """Rows that are all -inf so far have no maximum; 0 keeps exp from making NaN."""
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit
def quick_exp(x):
    """On NVIDIA, in a launch that may flush subnormals, exp2 is one instruction. Otherwise it is four."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def absorb(peak, total, tile):
    """A running maximum and the sum of exp(x - maximum), after one more tile. NaN survives in the sum."""
    higher = tl.maximum(peak, tl.max(tile, 1))
    shift = finite_peak(higher)
    return higher, total * quick_exp(peak - shift) + tl.sum(quick_exp(tile - shift[:, None]), 1)
