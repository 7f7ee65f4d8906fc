# mypy: allow-untyped-defs, allow-incomplete-defs
"""Hooks that apply scales in the GEMM template: after the loop, or at each step where they vary along k."""

import triton
import triton.language as tl

from flag_gems.templates.gemm_kernels import add_dot, scale_and_add
from flag_gems.templates.tile_kernels import cast


@triton.jit
def line_scales(scale, first, length, stride, inside, COUNT: tl.constexpr):
    """One for each of a tile's rows, or columns."""
    lines = first + tl.arange(0, COUNT)
    return tl.load(scale + lines * stride, (lines < length) & inside, other=0).to(tl.float32)


@triton.jit
def scale_by_tensors(
    acc, batch, row, col, m, n, bias, bias_batch, bias_row, bias_col, scale_a, scale_b, INDEX: tl.constexpr
):  # fmt: skip
    acc = acc.to(tl.float32) * tl.load(scale_a) * tl.load(scale_b)
    return scale_and_add(acc, batch, row, col, m, n, bias, bias_batch, bias_row, bias_col, None, None, INDEX)


@triton.jit
def scale_by_lines(
    acc, batch, row, col, m, n, bias, bias_batch, bias_row, bias_col, scale_a, scale_b, INDEX: tl.constexpr
):  # fmt: skip
    """The scales are contiguous. Either may be None."""
    acc = acc.to(tl.float32)
    if scale_a is not None:
        acc *= line_scales(scale_a, row, m, 1, True, acc.shape[0])[:, None]
    if scale_b is not None:
        acc *= line_scales(scale_b, col, n, 1, True, acc.shape[1])[None, :]
    return scale_and_add(acc, batch, row, col, m, n, bias, bias_batch, bias_row, bias_col, None, None, INDEX)


@triton.jit
def row_scales(scale, row, m, stride, inside, ROWS: tl.constexpr):
    return line_scales(scale, row, m, stride, inside, ROWS)[:, None]


@triton.jit
def column_scales(scale, col, n, stride, inside, COLS: tl.constexpr):
    return line_scales(scale, col, n, stride, inside, COLS)[None, :]


@triton.jit
def block_scale(scale, first, _length, stride, inside, _COUNT: tl.constexpr):
    """Stands for either of the two above, through `bind_hooks`. A tile lies within one block."""
    return tl.load(scale + first // 128 * stride, inside, other=0)


@triton.jit
def add_scaled_step(
    acc, x, y, row, col, depth, m, n, scale_a, a_row, a_depth, scale_b, b_col, b_depth, k, _7,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """A step lies within one scale's 128 elements of k. The last part of a split k may pass the end."""
    group = depth // 128
    left = row_scales(scale_a + group * a_depth, row, m, a_row, depth < k, x.shape[0])
    right = column_scales(scale_b + group * b_depth, col, n, b_col, depth < k, y.shape[1])
    return acc + add_dot(tl.zeros_like(acc), x, y, PRECISION) * (left * right)


@triton.jit
def add_widened_step(
    acc, x, y, _row, _col, _depth, _m, _n, _0, _1, _2, _3, _4, _5, _6, _7, PRECISION: tl.constexpr
):
    """For INT8 weights, which every float dtype holds exactly."""
    return add_dot(acc, x, cast(y, x.dtype), PRECISION)
