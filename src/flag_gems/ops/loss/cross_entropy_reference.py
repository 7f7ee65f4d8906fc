"""The fused losses in PyTorch: the fallback, and the source of higher derivatives."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.loss.totals import MEAN, NONE, SUM
from flag_gems.ops.tile.dtypes import math_dtype

# Before 2.10, `addmm` could not add a half-precision product to fp32.
_CUBLAS_ADDS_TO_FP32 = torch.version.cuda is not None and torch.__version__ >= "2.10"


def class_dim(rank: int) -> int:
    return min(rank - 1, 1)


def logits(x: Tensor, softcap: float, scale: float) -> Tensor:
    z = x.to(math_dtype(x.dtype)) * scale
    return softcap * torch.tanh(z / softcap) if softcap else z


def _rows(x: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """x as (rows, classes) with zeros in the rows that do not count, the targets, and which rows count."""
    labels = target.flatten().long()
    matrix = x.movedim(class_dim(x.ndim), -1).reshape(labels.shape[0], x.shape[class_dim(x.ndim)])
    counted = labels != ignore_index
    return torch.where(counted[:, None], matrix, 0), labels, counted


def _weights(z: Tensor, weight: Tensor | None) -> Tensor:
    return z.new_ones(z.shape[1]) if weight is None else weight.to(z.dtype)


def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    widen: bool,
    ignore_index: int,
    smoothing: float,
    softcap: float,
    z_loss: float,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    matrix, labels, counted = _rows(x, target, ignore_index)
    z = logits(matrix, softcap, scale)
    weights, log_p, lse = _weights(z, weight), z.log_softmax(1), z.logsumexp(1)
    terms = F.nll_loss(log_p, labels, ignore_index=ignore_index, reduction="none")
    factors = weights[labels * counted] * counted
    terms = terms * factors
    if smoothing:
        terms = (1 - smoothing) * terms - smoothing * (log_p * weights).mean(1) * counted
    if z_loss:
        terms = terms + z_loss * factors * lse.square()
    total_weight = None if reduction == NONE else factors.sum()
    if total_weight is None:
        loss = terms.view(target.shape)
    elif reduction == MEAN:
        # Masked again, so that the gradient of 0 / 0 reaches no row.
        loss = torch.where(counted, terms, 0).sum() / total_weight
    else:
        loss = terms.sum()
    lse_rest = (z - lse[:, None]).logsumexp(1).detach()
    return loss if widen else loss.to(x.dtype), lse * counted, total_weight, lse_rest * counted


def cross_entropy_backward(
    grad: Tensor | None,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    lse: Tensor,
    total_weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    softcap: float,
    z_loss: float,
    scale: float,
    lse_rest: Tensor | None = None,
) -> Tensor:
    """It takes the softmax afresh, so it has no use for `lse_rest`."""
    matrix, labels, counted = _rows(x, target, ignore_index)
    z = logits(matrix, softcap, scale)
    weights, classes = _weights(z, weight), z.shape[1]
    factors = weights[labels * counted][:, None]
    of_softmax = factors * (1 - smoothing + 2 * z_loss * lse[:, None]) + smoothing * weights.mean()
    is_target = torch.arange(classes, device=x.device) == labels[:, None]
    result = of_softmax * z.softmax(1) - (1 - smoothing) * factors * is_target
    result = result - smoothing * weights / classes
    if softcap:
        result = result * (1 - (z / softcap).square())
    upstream = z.new_ones(()) if grad is None else grad.flatten().to(z.dtype)
    upstream = upstream if total_weight is None else upstream / total_weight
    result = result * scale * torch.where(counted, upstream, 0)[:, None]
    return result.view(*target.shape, classes).movedim(-1, class_dim(x.ndim)).to(x.dtype)


def cross_entropy_in_place(
    x: Tensor, grad: Tensor | None, target: Tensor, weight: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor | None]:
    loss, lse, total_weight, _ = cross_entropy(x, target, weight, SUM, True, *options)
    x.copy_(cross_entropy_backward(grad, x, target, weight, lse, None, *options))
    return loss, total_weight


def accumulate_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    if a.dtype != total.dtype and a.is_cuda and _CUBLAS_ADDS_TO_FP32:
        torch.addmm(total, a, b, beta=int(not first), out_dtype=total.dtype, out=total)
    elif a.dtype != total.dtype and a.is_cuda:  # Widened operands would leave the matrix units idle.
        (total.copy_ if first else total.add_)(a @ b)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=int(not first))


def scale_gradient(sums: Tensor, grad: Tensor, total_weight: Tensor | None, like: Tensor) -> Tensor:
    factor = grad if total_weight is None else grad / total_weight
    return torch.where(sums == 0, 0, sums.to(factor.dtype) * factor).to(like.dtype)
