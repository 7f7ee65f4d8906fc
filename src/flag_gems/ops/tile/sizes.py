"""Arithmetic on tile sizes."""

import torch

from flag_gems.backends import Target

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
ALL_FLOATS = (*FLOATS, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
NUMERIC = (*ALL_FLOATS, *INTEGERS)
ALL_DTYPES = (*NUMERIC, torch.bool)
SMALLEST_DOT = 16
"""The shortest side that `tl.dot` takes on every chip."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int, least: int = 1, most: int = 2**62) -> int:
    """The smallest power of two that holds `size`, kept within `least` and `most`."""
    return max(least, min(most, 1 << max(size - 1, 0).bit_length()))


def gather_cost(target: Target) -> int:
    """How many times smaller a tile must be when the elements of its rows are not adjacent.

    A chip that stages tiles in a vector buffer gives each such element 32 bytes of it.
    """
    return 4 if target.tiles == "cube" else 1


def warps_for(elements: int, per_thread: int, warp_size: int, most_threads: int = 512) -> int:
    return power_of_two(ceil_div(elements, per_thread * warp_size), most=most_threads // warp_size)
