from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from flag_gems.functional.library import Gradient, LibraryOp, attempt_in_place, leave_to_pytorch
from flag_gems.ops.norm import planner, reference

_DEFAULT_EPS = torch.finfo(torch.float32).eps


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    x, _, weight, ctx.dims, ctx.eps, _ = inputs
    _, total, rstd = output
    ctx.save_for_backward(x if total is None else total, weight, rstd)
    ctx.fused = total is not None
    ctx.mark_non_differentiable(rstd)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, grad_total: Tensor | None, _: None) -> tuple[Any, ...]:
    x, weight, rstd = ctx.saved_tensors
    grad_x, grad_weight = grad_total, None
    if grad is not None:
        if torch.is_grad_enabled():  # A second derivative needs rstd as a function of x.
            rstd = reference.rms_norm(x, None, None, ctx.dims, ctx.eps, False)[2]
        needs_weight = ctx.needs_input_grad[2]
        grad_x, grad_weight = rms_norm_backward_op(grad, grad_total, x, weight, rstd, ctx.dims, needs_weight)
    return grad_x, grad_x if ctx.fused else None, grad_weight, None, None, None


rms_norm_op = LibraryOp(
    planner.rms_norm,
    "(Tensor x, Tensor? residual, Tensor? weight, int dims, float eps, bool round_first)"
    " -> (Tensor, Tensor?, Tensor)",
    Gradient(_save, _backward),
)
rms_norm_backward_op = LibraryOp(
    planner.rms_norm_backward,
    "(Tensor grad, Tensor? grad_total, Tensor x, Tensor? weight, Tensor rstd, int dims, bool needs_weight)"
    " -> (Tensor, Tensor?)",
)


def _normalised_dims(x: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None) -> int:
    """How many dimensions are normalised, or 0 if the shapes disagree."""
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    agree = tuple(x.shape)[-len(shape) :] == shape and (weight is None or weight.shape == shape)
    return len(shape) if agree else 0


def default_eps(eps: float | None, x: Tensor) -> float:
    if eps is not None:
        return float(eps)
    return torch.finfo(x.dtype).eps if x.dtype in (torch.float64, torch.complex128) else _DEFAULT_EPS


def attempt_rms_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    routed: bool = False,
) -> Tensor | None:
    """ATen's `rms_norm`, or None when PyTorch must compute it."""
    dims = 0 if x.is_nested else _normalised_dims(x, normalized_shape, weight)
    if not dims:
        leave_to_pytorch(planner.rms_norm, "normalized_shape does not match the input and the weight")
        return None
    results = rms_norm_op.attempt(x, None, weight, dims, default_eps(eps, x), False, routed=routed)
    if results is None:
        return None
    if x.ndim >= 4 and x.stride(-1) != 1:  # PyTorch keeps a channels-last layout.
        return results[0].contiguous(memory_format=suggest_memory_format(x))
    return results[0]


def _require_dims(x: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None) -> int:
    if dims := _normalised_dims(x, normalized_shape, weight):
        return dims
    raise RuntimeError(
        f"normalized_shape is {normalized_shape}, but x has shape {tuple(x.shape)} and the weight "
        f"{None if weight is None else tuple(weight.shape)}; it must end x's shape and equal the weight's"
    )


def rms_norm(
    x: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None, eps: float | None = 1e-5
) -> Tensor:
    """x / sqrt(mean(x * x) + eps) * weight, over the last dimensions."""
    return rms_norm_op(
        x, None, weight, _require_dims(x, normalized_shape, weight), default_eps(eps, x), False
    )[0]


def fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None,
    eps: float | None = 1e-5,
) -> tuple[Tensor, Tensor]:
    """In place: `residual` becomes x + residual, and `x` the RMSNorm of that. Returns (x, residual)."""
    args = (x, residual, weight, _require_dims(x, normalized_shape, weight), default_eps(eps, x))
    if attempt_in_place(planner.fused_add_rms_norm, (x, residual), *args):
        return x, residual
    y, total, _ = rms_norm_op(*args, False)
    residual.copy_(total)
    return x.copy_(y), residual
