"""LayerNorm after a residual add, in PyTorch: the fallback, and the source of higher derivatives."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flag_gems.ops.tile.dtypes import math_dtype


def statistics(x: Tensor, dims: int, eps: float) -> tuple[Tensor, Tensor]:
    wide, last = x.to(math_dtype(x.dtype)), list(range(-dims, 0))
    mean = wide.mean(last, keepdim=True) if x.numel() else wide.sum(last, keepdim=True)  # 0, as in ATen.
    return mean, torch.rsqrt((wide - mean).square().mean(last, keepdim=True) + eps)


def skip_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: int,
    eps: float,
    widen: bool,
    keep_total: bool,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    total = x + residual
    mean, rstd = statistics(total, dims, eps)
    y = (total - mean) * rstd
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    return y.to(mean.dtype if widen else total.dtype), total if keep_total else None, mean, rstd


def skip_layer_norm_backward(
    grad: Tensor,
    grad_total: Tensor | None,
    total: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    dims: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    grad, unit, last = grad.to(rstd.dtype), (total - mean) * rstd, list(range(-dims, 0))
    grad_x = grad_weight = grad_bias = None
    if output_mask[0]:
        g = grad if weight is None else grad * weight
        grad_x = (g - g.mean(last, keepdim=True) - unit * (g * unit).mean(last, keepdim=True)) * rstd
        grad_x = (grad_x if grad_total is None else grad_x + grad_total).to(total.dtype)
    if output_mask[1] and weight is not None:
        grad_weight = (grad * unit).sum_to_size(weight.shape).to(weight.dtype)
    if output_mask[2] and bias is not None:
        grad_bias = grad.sum_to_size(bias.shape).to(bias.dtype)
    return grad_x, grad_weight, grad_bias
