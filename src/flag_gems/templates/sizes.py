"""Tile sizes, and the dtypes that kernels take and compute in."""

import torch
import triton.language as tl

from flag_gems.backends import Target

# Arithmetic on tile sizes.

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
    return 4 if target.has_vector_buffer else 1


def warps_for(elements: int, per_thread: int, warp_size: int, most_threads: int = 512) -> int:
    return power_of_two(ceil_div(elements, per_thread * warp_size), most=most_threads // warp_size)


# The dtypes that kernels compute in.

_TRITON_NAMES = {"bool": "int1", "float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    name = str(dtype).removeprefix("torch.")
    return getattr(tl, _TRITON_NAMES.get(name, name))


def math_dtype(dtype: torch.dtype) -> torch.dtype:
    """ATen's "opmath": half types are computed in fp32, and the others in themselves."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def search_block(count: int, target: Target) -> int:
    """Searches wait on memory at every step, so a GPU wants many programs and few of them a thread."""
    if target.sizes_tiles_per_call:
        return power_of_two(count, most=target.max_block)
    return target.max_block // 16 if target.has_vector_buffer else 4 * target.warp_size * 2
