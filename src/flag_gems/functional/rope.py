from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.functional.library import Gradient, LibraryOp, attempt_in_place, leave_to_pytorch, needs_grad
from flag_gems.functional.norm import rms_norm_backward_op
from flag_gems.ops.rope import planner, reference
from flag_gems.runtime.specs import TensorSpec

_SCHEMA = (
    "(Tensor q, Tensor k, Tensor cos, Tensor sin, Tensor? positions, bool interleaved, bool heads_first,"
    " ScalarType dtype) -> (Tensor, Tensor)"
)


def _orders(q: TensorSpec, k: TensorSpec, *_: Any) -> tuple[Sequence[int], ...]:
    return q.order, k.order


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    q, k, cos, sin, positions, *ctx.style, _ = inputs
    # q and k are needed only for the gradients of the angles, which few models learn.
    learned = cos.requires_grad or sin.requires_grad
    ctx.save_for_backward(cos, sin, positions, *((q, k) if learned else ()))
    ctx.dtype = torch.promote_types(q.dtype, k.dtype)


def _backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Any, ...]:
    cos, sin, positions, *rotated = ctx.saved_tensors
    grads = _rope_backward(grad_q, grad_k, cos, sin, positions, *ctx.style, ctx.dtype)
    angles: tuple[Tensor | None, ...] = (None, None)
    if rotated:
        leave_to_pytorch(planner.rope_backward, "gradients of cos and sin")
        q, k = rotated
        angles = reference.table_gradients(grad_q, grad_k, q, k, cos, sin, positions, *ctx.style)
    return *grads, *angles, None, None, None, None


rope_op = LibraryOp(planner.rope, _SCHEMA, Gradient(_save, _backward), _orders)
_rope_backward = LibraryOp(planner.rope_backward, _SCHEMA, orders=_orders)


def _save_with_norm(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    *tensors, ctx.eps, _, ctx.interleaved, _ = inputs
    ctx.save_for_backward(*tensors, *output[2:])
    ctx.mark_non_differentiable(*output[2:])


def _backward_with_norm(ctx: Any, grad_q: Tensor, grad_k: Tensor, *_: Any) -> tuple[Any, ...]:
    """The angles get no gradient."""
    q, k, q_weight, k_weight, cos, sin, *rstds = ctx.saved_tensors
    if torch.is_grad_enabled():  # A second derivative needs rstd as a function of q and k.
        rstds = reference.norm_rope(q, k, None, None, cos, sin, ctx.eps, False, ctx.interleaved, q.dtype)[2:]
    turned = _rope_backward(grad_q, grad_k, cos, sin, None, ctx.interleaved, False, grad_q.dtype)
    sides = zip(turned, (q, k), (q_weight, k_weight), rstds, ctx.needs_input_grad[2:4], strict=True)
    of_inputs, of_weights = zip(
        *(rms_norm_backward_op(grad, None, x, w, rstd, 1, needed) for grad, x, w, rstd, needed in sides),
        strict=True,
    )
    return *of_inputs, *of_weights, *[None] * 6


norm_rope_op = LibraryOp(
    planner.norm_rope,
    "(Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin, float eps,"
    " bool round_first, bool interleaved, ScalarType dtype) -> (Tensor, Tensor, Tensor, Tensor)",
    Gradient(_save_with_norm, _backward_with_norm),
    _orders,
)


def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    rotary_interleaved: bool = False,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rotates q and k, each (..., length, heads, dim), by tables of (max_length, dim / 2).

    Without `position_ids`, a token's position is its index. Narrower tables rotate the first features only.
    """
    _validate(q, k, cos, sin, position_ids)
    tokens = q.shape[:-2]
    if q.ndim == 4:
        q4, k4 = q, k
    elif q.ndim == 3:
        q4, k4 = q[None], k[None]
    else:
        q4, k4 = q.flatten(0, -4), k.flatten(0, -4)
        position_ids = None if position_ids is None else position_ids.expand(tokens).flatten(0, -2)
    if position_ids is not None and position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, -1)
    args = (q4, k4, cos, sin, position_ids, bool(rotary_interleaved))
    if inplace and q.ndim <= 4 and attempt_in_place(planner.rope_, (q, k), *args):
        return q, k
    if inplace and needs_grad((cos, sin)):
        args = (q4.clone(), k4.clone(), *args[2:])  # Their gradients need q and k as they were.
    new_q, new_k = rope_op(*args, False, q.dtype)
    if q.ndim != 4:
        new_q, new_k = new_q.reshape(q.shape), new_k.reshape(k.shape)
    return (q.copy_(new_q), k.copy_(new_k)) if inplace else (new_q, new_k)


def _validate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None) -> None:
    if q.ndim < 3 or (q.shape[:-2], q.shape[-1], q.dtype) != (k.shape[:-2], k.shape[-1], k.dtype):
        raise ValueError(
            "q and k must be (..., length, heads, dim) and differ only in heads; found "
            f"{tuple(q.shape)} of {q.dtype} and {tuple(k.shape)} of {k.dtype}"
        )
    if cos.ndim != 2 or cos.shape != sin.shape or not 0 < 2 * cos.shape[1] <= q.shape[-1]:
        raise ValueError(
            f"cos and sin must be (max_length, {q.shape[-1] // 2}) or narrower; found "
            f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    if position_ids is None and q.shape[-3] > cos.shape[0]:
        raise ValueError(f"q has {q.shape[-3]} tokens, but cos and sin have only {cos.shape[0]} positions")
    if position_ids is not None and position_ids.ndim > q.ndim - 2:
        raise ValueError(f"position_ids must be {tuple(q.shape[:-2])}; found {tuple(position_ids.shape)}")
