"""LayerNorm fused with the residual add before it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.functional.library import Gradient, LibraryOp, needs_grad
from flag_gems.functional.tracing import is_autocasting
from flag_gems.ops.norm import layer_planner as planner
from flag_gems.ops.norm import layer_reference as reference


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    x, residual, weight, bias, ctx.dims, ctx.eps, _, _ = inputs
    _, total, mean, rstd = output
    ctx.save_for_backward(x + residual if total is None else total, weight, bias, mean, rstd)
    ctx.mark_non_differentiable(mean, rstd)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, grad_total: Tensor | None, *_: None) -> tuple[Any, ...]:
    total, weight, bias, mean, rstd = ctx.saved_tensors
    grad_x, grad_weight, grad_bias = grad_total, None, None
    if grad is not None:
        if torch.is_grad_enabled():  # A second derivative needs the statistics as functions of the sum.
            mean, rstd = reference.statistics(total, ctx.dims, ctx.eps)
        wanted = [any(ctx.needs_input_grad[:2]), *ctx.needs_input_grad[2:4]]
        grad_x, grad_weight, grad_bias = _skip_layer_norm_backward(
            grad, grad_total, total, weight, bias, mean, rstd, ctx.dims, wanted
        )
    return grad_x, grad_x, grad_weight, grad_bias, None, None, None, None


skip_layer_norm_op = LibraryOp(
    planner.skip_layer_norm,
    "(Tensor x, Tensor residual, Tensor? weight, Tensor? bias, int dims, float eps, bool widen,"
    " bool keep_total) -> (Tensor, Tensor?, Tensor, Tensor)",
    Gradient(_save, _backward),
)
_skip_layer_norm_backward = LibraryOp(
    planner.skip_layer_norm_backward,
    "(Tensor grad, Tensor? grad_total, Tensor total, Tensor? weight, Tensor? bias, Tensor mean, Tensor rstd,"
    " int dims, bool[] output_mask) -> (Tensor?, Tensor?, Tensor?)",
)


def skip_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
) -> Tensor:
    """`F.layer_norm(x + residual, ...)`. Neither input is changed."""
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if residual.shape != x.shape:
        x, residual = torch.broadcast_tensors(x, residual)
    shapes = [tuple(parameter.shape) for parameter in (weight, bias) if parameter is not None]
    if not shape or any(found != shape for found in (tuple(x.shape)[-len(shape) :], *shapes)):
        raise RuntimeError(
            f"normalized_shape is {normalized_shape}, but x has shape {tuple(x.shape)} and the parameters "
            f"{shapes}; it must end x's shape and equal theirs"
        )
    # Autocast runs layer_norm in fp32 on accelerators, and leaves it alone on the CPU.
    widen = is_autocasting(x) and not x.is_cpu
    tensors = (x, residual, weight, bias)
    return skip_layer_norm_op(*tensors, len(shape), float(eps), widen, needs_grad(tensors))[0]
