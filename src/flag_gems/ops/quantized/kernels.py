# mypy: allow-untyped-defs, allow-incomplete-defs
"""q = round(x / scale), where a scale takes the largest magnitude that it covers to the dtype's largest."""

import triton
import triton.language as tl

from flag_gems.runtime.math_library import libdevice
from flag_gems.templates.fp8_kernels import scale_and_inverse
from flag_gems.templates.tile_kernels import load_tile, store_tile


@triton.jit
def scaled_down(x, inverse, INTEGER: tl.constexpr):
    """FP8 is rounded by the store. An integer would be truncated."""
    x *= inverse
    if INTEGER:
        x = libdevice.nearbyint(tl.where(x == x, x, 0.0)).to(tl.int8)
    return x


@triton.jit(do_not_specialize=["first_program", "rows"])
def quantize_tiles(
    x, q, scale, first_program, rows, cols, x_row, x_col, scale_row, scale_col,
    ROWS: tl.constexpr, COLS: tl.constexpr, ONE_SCALE: tl.constexpr,
    LARGEST: tl.constexpr, INTEGER: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program reads one tile once, and gives a scale to the whole of it or to each of its rows."""
    program = first_program + tl.program_id(0)
    tiles_across = tl.cdiv(cols, COLS)
    down = program // tiles_across
    across = program - down * tiles_across
    tile = load_tile(x, down * ROWS, across * COLS, rows, cols, x_row, x_col, ROWS, COLS, INDEX).to(
        tl.float32
    )
    magnitudes = tl.max(tl.where(tile == tile, tl.abs(tile), float("inf")), 1)
    scale += across.to(INDEX) * scale_col
    if ONE_SCALE:
        found, inverse = scale_and_inverse(tl.max(magnitudes, 0), LARGEST)
        tl.store(scale + down.to(INDEX) * scale_row, found)
    else:
        found, inverses = scale_and_inverse(magnitudes, LARGEST)
        lines = down * ROWS + tl.arange(0, ROWS)
        tl.store(scale + lines.to(INDEX) * scale_row, found, lines < rows)
        inverse = inverses[:, None]
    store_tile(q, scaled_down(tile, inverse, INTEGER), down * ROWS, across * COLS, rows, cols, cols, 1, INDEX)
