"""Chooses the tile of a convolution's matrix product. The sizes are cautious guesses, not measurements."""

from dataclasses import dataclass

import torch

from flag_gems.backends import Target
from flag_gems.ops.gemm.tiles import plain_tile
from flag_gems.ops.tile.sizes import FLOATS, SMALLEST_DOT, ceil_div, gather_cost, power_of_two

VECTOR = 16
"""Triton widens an access only when it knows that sizes and strides are multiples of this."""

_LEAST_STEPS = 8


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 1


def product_tile(m: int, n: int, k: int, dtype: torch.dtype, vectorised: bool, target: Target) -> Tile:
    if dtype not in FLOATS:
        return Tile(*plain_tile(m, n, k, target))
    if target.tiles == "interpreter":
        most = (512, 256, 512)
    elif target.tiles == "cube":
        most = (32, 32, 32)
    elif vectorised and dtype.itemsize == 2:
        most = (128, 128, 32 if target.tiles == "compact" else 64)
    else:
        # Loads of single elements need an address each, and fp32 operands pass through registers.
        most = (64, 64, 32 if vectorised else 16)
    m, n, k = (power_of_two(size, SMALLEST_DOT, limit) for size, limit in zip((m, n, k), most, strict=True))
    stages = max(1, min(3, target.shared_memory // ((m + n) * k * dtype.itemsize)))
    return Tile(m, n, k, 8 if m * n >= 128 * 128 else 4, stages)


def depthwise_tile(groups: int, positions: int, target: Target) -> Tile:
    """`k` positions of `n` groups."""
    elements = target.max_block if target.tiles == "interpreter" else 1024 // gather_cost(target)
    n = power_of_two(groups, 2, 64)
    return Tile(1, n, power_of_two(positions, 2, elements // n))


def channels_per_block(inputs: int, block: int) -> int:
    """A divisor of `inputs` if one is wide enough for vectors, since then no column is wasted."""
    return min(block, inputs & -inputs if inputs % VECTOR == 0 else power_of_two(inputs))


def column_blocks(inputs: int, taps: int, block: int) -> int:
    channels = channels_per_block(inputs, block)
    return ceil_div(inputs, channels) * ceil_div(taps, block // channels)


def split_steps(steps: int, tiles: int, programs: int) -> tuple[int, int]:
    """How many parts to sum the positions in, so as to have about `programs`, and the steps of each."""
    each = max(ceil_div(steps, max(programs // tiles, 1)), min(steps, _LEAST_STEPS))
    return ceil_div(steps, each), each
