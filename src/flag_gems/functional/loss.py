"""Cross-entropy fused with its softmax, and with the linear layer before that."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.functional.chunked_loss import chunked_loss, whole_loss
from flag_gems.functional.cross_entropy import cross_entropy_op
from flag_gems.functional.library import leave_to_pytorch
from flag_gems.functional.tracing import autocast, is_autocasting, obstacle
from flag_gems.ops.loss import cross_entropy_reference as reference
from flag_gems.ops.loss.totals import REDUCTIONS


def cross_entropy_loss(
    inp: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`F.cross_entropy` of softcap * tanh(inp / softcap), plus z_loss * logsumexp^2 for each row."""
    how, options = _reduction(reduction), _options(ignore_index, label_smoothing, softcap, z_loss, 1.0)
    if not inp.ndim or not inp.is_floating_point():
        raise RuntimeError(
            f"inp is {inp.dtype} of shape {tuple(inp.shape)}; it must be floats with a dimension of classes"
        )
    dim, widen = reference.class_dim(inp.ndim), is_autocasting(inp)
    if target.is_floating_point():
        leave_to_pytorch(cross_entropy_op.op, "the targets are probabilities")
        z = reference.logits(inp, softcap or 0.0, 1.0)
        loss = _against_probabilities(z, target, weight, reduction, ignore_index, label_smoothing, z_loss)
        return loss if widen else loss.to(inp.dtype)
    _check_classes(target, weight, inp.shape[:dim] + inp.shape[dim + 1 :], inp.shape[dim])
    return cross_entropy_op(inp, target, weight, how, widen, *options)[0]


def linear_cross_entropy(
    x: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
) -> Tensor:
    """`cross_entropy_loss` of logit_scale * F.linear(x, linear_weight, bias), in fp32, chunk by chunk.

    x is (..., hidden), `linear_weight` is (classes, hidden) and `target` is (...).
    """
    how, options = (
        _reduction(reduction),
        _options(ignore_index, label_smoothing, softcap, z_loss, logit_scale),
    )
    x, linear_weight, bias = autocast(x, linear_weight, bias)
    _check_linear(x, linear_weight, bias)
    _check_classes(target, weight, x.shape[:-1], linear_weight.shape[0])
    tensors = (x.reshape(target.numel(), x.shape[-1]), linear_weight, bias, target.flatten(), weight)
    if reason := obstacle(tensors):
        leave_to_pytorch(cross_entropy_op.op, reason)
    loss = (whole_loss if reason else chunked_loss)(*tensors, how, *options)
    return loss.view(target.shape) if reduction == "none" else loss


def _reduction(name: str) -> int:
    if name not in REDUCTIONS:
        raise ValueError(f"reduction is {name!r}; it must be 'none', 'mean' or 'sum'")
    return REDUCTIONS[name]


def _options(
    ignore_index: int, smoothing: float, softcap: float | None, z_loss: float, scale: float
) -> tuple[Any, ...]:
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing is {smoothing}; it must be from 0 to 1")
    if softcap is not None and not 0 < softcap < float("inf"):
        raise ValueError(f"softcap is {softcap}; it must be positive and finite, or None")
    return ignore_index, float(smoothing), float(softcap or 0), float(z_loss), float(scale)


def _check_classes(target: Tensor, weight: Tensor | None, shape: Sequence[int], classes: int) -> None:
    if target.shape != shape or target.is_floating_point() or target.dtype == torch.bool:
        raise RuntimeError(
            f"target is {target.dtype} of shape {tuple(target.shape)}; "
            f"it must be integers of shape {tuple(shape)}"
        )
    if weight is not None and weight.shape != (classes,):
        raise RuntimeError(
            f"weight has shape {tuple(weight.shape)}; it must be ({classes},), one for each class"
        )
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("weight requires a gradient; class weights have none, so detach it")


def _check_linear(x: Tensor, linear_weight: Tensor, bias: Tensor | None) -> None:
    fits = linear_weight.ndim == 2 and x.shape[-1:] == linear_weight.shape[1:]
    if not fits or (bias is not None and bias.shape != linear_weight.shape[:1]):
        raise RuntimeError(
            f"x has shape {tuple(x.shape)}, linear_weight {tuple(linear_weight.shape)} and bias "
            f"{None if bias is None else tuple(bias.shape)}; "
            "they must be (..., hidden), (classes, hidden) and (classes,)"
        )
    dtypes = [tensor.dtype for tensor in (x, linear_weight, bias) if tensor is not None]
    if not x.is_floating_point() or any(dtype != x.dtype for dtype in dtypes):
        raise RuntimeError(f"x, linear_weight and bias are {dtypes}; they must share a floating-point dtype")


def _against_probabilities(
    z: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    z_loss: float,
) -> Tensor:
    weight = None if weight is None else weight.to(z.dtype)
    terms = F.cross_entropy(
        z, target, weight, ignore_index=ignore_index, reduction="none", label_smoothing=smoothing
    )
    if z_loss:
        terms = terms + z_loss * z.logsumexp(reference.class_dim(z.ndim)).square()
    return terms if reduction == "none" else terms.mean() if reduction == "mean" else terms.sum()
