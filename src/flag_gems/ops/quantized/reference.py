"""Quantising and the scaled products in PyTorch, by way of float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.quantized.formats import BLOCK, LARGEST, scale_shape


def _spread(scale: Tensor, shape: torch.Size) -> Tensor:
    """So that it broadcasts to `shape`."""
    if scale.numel() == 1:
        return scale.reshape(())
    for dim, size in enumerate(shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(BLOCK, dim).narrow(dim, 0, size)
    return scale


def dequantize(q: Tensor, scale: Tensor) -> Tensor:
    return q.float() * _spread(scale, q.shape)


def quantize(x: Tensor, dtype: torch.dtype, scaling: str) -> tuple[Tensor, Tensor]:
    x, (rows, cols) = x.detach().float(), x.shape
    down, across = scale_shape(scaling, rows, cols)
    if not x.numel():
        return x.to(dtype), x.new_ones(down, across)
    height, width = {"tensor": (rows, cols), "row": (1, cols), "group": (1, BLOCK), "block": (BLOCK, BLOCK)}[
        scaling
    ]
    padded = F.pad(x.abs(), (0, across * width - cols, 0, down * height - rows))
    magnitude = padded.reshape(down, height, across, width).amax((1, 3))
    scale = (magnitude * (1 / LARGEST[dtype])).clamp(min=2.0**-126).where(magnitude.isfinite(), torch.nan)
    x = x * _spread(scale.reciprocal(), x.shape)
    return (x.nan_to_num(0).round() if dtype == torch.int8 else x).to(dtype).contiguous(), scale


def quantized_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    use_fast_accum: bool = False,
) -> Tensor:
    out = dequantize(a, scale_a) @ dequantize(b, scale_b)
    return (out if bias is None else out + bias).to(out_dtype)


def int8_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    out = (x @ weight.to(x.dtype).T) * scale.reshape(-1)
    return (out if bias is None else out + bias).to(x.dtype)
