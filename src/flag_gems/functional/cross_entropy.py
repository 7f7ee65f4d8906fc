"""`torch.ops.flag_gems.cross_entropy` and its gradient. The public functions are in `loss`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.functional.library import Gradient, LibraryOp
from flag_gems.ops.loss import cross_entropy_planner as planner
from flag_gems.ops.loss import cross_entropy_reference as reference
from flag_gems.ops.loss.totals import MEAN, NONE

OPTIONS = "int ignore_index, float smoothing, float softcap, float z_loss, float scale"
"""How every schema of the fused losses ends."""


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    x, target, weight, reduction, _, *ctx.options = inputs
    _, lse, total_weight, lse_rest = output
    ctx.save_for_backward(x, target, weight, lse, total_weight if reduction == MEAN else None, lse_rest)
    ctx.mark_non_differentiable(*(saved for saved in output[1:] if saved is not None))
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Any, ...]:
    if grad is None:
        return (None,) * 10
    x, target, weight, lse, total_weight, lse_rest = ctx.saved_tensors
    if torch.is_grad_enabled():  # A second derivative needs lse as a function of x.
        lse = reference.cross_entropy(x, target, weight, NONE, True, *ctx.options)[1]
    grad_x = _cross_entropy_backward(grad, x, target, weight, lse, total_weight, *ctx.options, lse_rest)
    return grad_x, *(None,) * 9


cross_entropy_op = LibraryOp(
    planner.cross_entropy,
    f"(Tensor x, Tensor target, Tensor? weight, int reduction, bool widen, {OPTIONS})"
    " -> (Tensor, Tensor, Tensor?, Tensor)",
    Gradient(_save, _backward),
)
_cross_entropy_backward = LibraryOp(
    planner.cross_entropy_backward,
    f"(Tensor grad, Tensor x, Tensor target, Tensor? weight, Tensor lse, Tensor? total_weight, {OPTIONS},"
    " Tensor? lse_rest) -> Tensor",
)
