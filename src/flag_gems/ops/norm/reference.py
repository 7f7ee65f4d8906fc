"""RMSNorm in PyTorch: the fallback, the source of higher derivatives, and what tests compare with."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flag_gems.templates.sizes import math_dtype


def _working(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def output_dtype(x: torch.dtype, weight: torch.dtype | None, round_first: bool) -> torch.dtype:
    return torch.promote_types(x, weight) if round_first and weight is not None else x


def rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    dims: int,
    eps: float,
    round_first: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    total = x if residual is None else x + residual
    wide = _working(total)
    rstd = torch.rsqrt((wide * wide.conj()).mean(list(range(-dims, 0)), keepdim=True) + eps)
    y = (wide * rstd).to(total.dtype) if round_first else wide * rstd
    if weight is not None:
        y = y * weight
    y = y.to(output_dtype(total.dtype, None if weight is None else weight.dtype, round_first))
    return y, None if residual is None else total, rstd.flatten()


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, dims: int, eps: float
) -> tuple[Tensor, Tensor]:
    residual.add_(x)
    return x.copy_(rms_norm(residual, None, weight, dims, eps, round_first=False)[0]), residual


def rms_norm_backward(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    dims: int,
    needs_weight: bool,
) -> tuple[Tensor, Tensor | None]:
    scale = rstd.reshape(x.shape[:-dims] + (1,) * dims)
    unit = _working(x) * scale
    g = _working(grad) if weight is None else _working(grad) * weight
    grad_x = (g - unit * (g * unit).mean(list(range(-dims, 0)), keepdim=True)) * scale
    grad_x = (grad_x if grad_total is None else grad_x + grad_total).to(x.dtype)
    if weight is None or not needs_weight:
        return grad_x, None
    return grad_x, (_working(grad) * unit).sum_to_size(weight.shape).to(weight.dtype)


# LayerNorm after a residual add, in PyTorch: the fallback, and the source of higher derivatives.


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
