# mypy: allow-untyped-defs, allow-incomplete-defs
"""How a kernel that holds whole rows also writes them in E4M3, with a scale for each."""

import triton
import triton.language as tl

from flag_gems.templates.tile_kernels import store_tile


@triton.jit
def scale_and_inverse(magnitude, LARGEST: tl.constexpr):
    """NaN for an infinity or a NaN, which the conversion would otherwise clamp away. Never 0."""
    scale = tl.maximum(magnitude * (1 / LARGEST), 2.0**-126)
    scale = tl.where(magnitude < float("inf"), scale, float("nan"))
    return scale, tl.math.div_rn(tl.zeros_like(scale) + 1, scale)


@triton.jit
def magnitude_bits(x):
    """They order as the magnitudes do, with NaN last. A maximum of floats would drop it."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def store_scales(scales, largest_bits, inside):
    """Gives a column of factors that take each row to E4M3's range."""
    scale, inverse = scale_and_inverse(largest_bits.to(tl.float32, bitcast=True), 448.0)
    tl.store(scales, scale, inside)
    return inverse[:, None]


@triton.jit
def store_fp8_rows(values, scales, tile, row, rows, width, INDEX: tl.constexpr):
    """Into a contiguous matrix. The tile has zeros past `width`."""
    own = row + tl.arange(0, tile.shape[0])
    inverse = store_scales(scales + own, tl.max(magnitude_bits(tile), 1), own < rows)
    store_tile(values, tile.to(tl.float32) * inverse, row, 0, rows, width, width, 1, INDEX)
