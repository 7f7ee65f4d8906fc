"""The 8-bit dtypes, and the ways in which scales cover a matrix."""

import torch
from torch import Tensor

from flag_gems.templates.sizes import ceil_div

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
LARGEST = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0, torch.int8: 127.0}
BLOCK = 128
SCALINGS = ("tensor", "row", "group", "block")


def scale_shape(scaling: str, rows: int, cols: int) -> tuple[int, int]:
    """A group is 1 by 128 elements, and a block 128 by 128."""
    if scaling in ("tensor", "row"):
        return 1 if scaling == "tensor" else rows, 1
    return rows if scaling == "group" else ceil_div(rows, BLOCK), ceil_div(cols, BLOCK)


def scale_order(scaling: str) -> tuple[int, int]:
    """The scales of one step through k are adjacent, as `torch._scaled_mm` wants those of groups."""
    return (1, 0) if scaling == "group" else (0, 1)


def spread(scale: Tensor, shape: torch.Size) -> Tensor:
    """So that it broadcasts to `shape`."""
    if scale.numel() == 1:
        return scale.reshape(())
    for dim, size in enumerate(shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(BLOCK, dim).narrow(dim, 0, size)
    return scale


def dequantize(q: Tensor, scale: Tensor) -> Tensor:
    return q.float() * spread(scale, q.shape)
