# mypy: allow-untyped-defs, allow-incomplete-defs
"""Transposes FP8 rows, so that a matmul can sum over them. See `transpose_ops` for what becomes of scales."""

import triton
import triton.language as tl

from flag_gems.templates.fp8_kernels import magnitude_bits
from flag_gems.templates.gemm_kernels import locate_tile
from flag_gems.templates.tile_kernels import store_tile

TILE = tl.constexpr(128)
"""Both the loads and the stores of a square of this side are whole lines of memory."""


@triton.jit
def picked(picks, row, inside):
    return row if picks is None else tl.load(picks + row, inside, other=0)


@triton.jit
def _share(scales, picks, others, other_picks, row, inside):
    """A row's scale, or the geometric mean of two. Their product could leave float32's range."""
    share = tl.load(scales + picked(picks, row, inside), inside, other=0)
    if others is not None:
        other = tl.load(others + picked(other_picks, row, inside), inside, other=0)
        share = tl.sqrt_rn(share) * tl.sqrt_rn(other)
    return share


@triton.jit
def first_tile(start, group):
    """Each group's rows start a new tile. As in `locate_group_tile`, that wastes at most one a group."""
    return start // TILE + group


@triton.jit(do_not_specialize=["rows", "first_program"])
def common_scales(
    scales, picks, others, other_picks, ends, factors, common, rows, first_program, BLOCK: tl.constexpr
):
    """The largest share among a group's rows is its `common` scale, and `factors` are each share over that.

    A program owns a group: `rows` rows, or those up to its entry in `ends`. Its factors fill whole tiles.
    """
    group = first_program + tl.program_id(0)
    if ends is None:
        start, end = group * rows, group * rows + rows
    else:
        start, end = tl.load(ends + (group - 1), group > 0, other=0), tl.load(ends + group)
    bits = tl.full((BLOCK,), 0x00800000, tl.int32)  # The least normal number, so that 0 is no divisor.
    for first in range(start, end, BLOCK):
        row = first + tl.arange(0, BLOCK)
        bits = tl.maximum(bits, magnitude_bits(_share(scales, picks, others, other_picks, row, row < end)))
    largest = tl.max(bits, 0).to(tl.float32, bitcast=True)
    tl.store(common + group, largest)
    factors += first_tile(start, group) * TILE
    for first in range(0, end - start, BLOCK):
        place = first + tl.arange(0, BLOCK)
        share = _share(scales, picks, others, other_picks, start + place, start + place < end)
        factor = tl.math.div_rn(share, tl.zeros_like(share) + largest)
        tl.store(factors + place, factor, place < tl.cdiv(end - start, TILE) * TILE)


@triton.jit
def rescaled_transpose(x, picks, factors, tile, first, end, col, cols, x_row, INDEX: tl.constexpr):
    """Of the square at (first, col), each row times its factor in that `tile`, with zeros from `end` on."""
    row, across = first + tl.arange(0, TILE), (col + tl.arange(0, TILE))[None, :]
    starts = x + picked(picks, row, row < end).to(INDEX)[:, None] * x_row
    values = tl.load(starts + across, (row < end)[:, None] & (across < cols), other=0.0).to(tl.float32)
    values *= tl.load(factors + tile * TILE + tl.arange(0, TILE))[:, None]
    return tl.trans(values.to(x.dtype.element_ty))


@triton.jit(do_not_specialize=["rows", "first_program"])
def transpose_rows(
    x, factors, common, out, out_scales, rows, cols, padded_rows, x_row, first_program, INDEX: tl.constexpr
):  # fmt: skip
    """A program owns one tile of one matrix. Each row of `out` gets that matrix's common scale."""
    matrix, row, col = locate_tile(first_program + tl.program_id(0), rows, cols, 8, TILE, TILE)
    start = matrix * rows
    tile = first_tile(start, matrix) + row // TILE
    values = rescaled_transpose(x, None, factors, tile, start + row, start + rows, col, cols, x_row, INDEX)
    out += matrix.to(INDEX) * cols * padded_rows
    store_tile(out, values, col, row, cols, padded_rows, padded_rows, 1, INDEX)
    lines = col + tl.arange(0, TILE)
    scale = tl.load(common + matrix) + tl.zeros((TILE,), tl.float32)
    tl.store(out_scales + (matrix * cols + lines), scale, (lines < cols) & (row == 0))
