"""The experts' MLPs, with vLLM's arguments and layouts."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.gate.ops import ACTIVATIONS
from flag_gems.ops.moe import reference, workloads
from flag_gems.ops.moe.formats import Dense
from flag_gems.ops.moe.layer import Experts
from flag_gems.ops.moe.ops import check_argument
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import Gradient, Named, declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tracing import needs_grad
from flag_gems.templates.mapping import zeros


def _layer(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    activation: str,
    weigh_input: bool,
) -> reference.Layer:
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = F.pad(expert_map, (0, 1), value=-1)[torch.where(known, ids, -1)]
    return reference.Layer(x, w1, w2, weights, ids, reference.Gate(activation), weigh_input=weigh_input)


def fused_experts_reference(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    activation: str,
    weigh_input: bool,
    inplace: bool = False,
) -> Tensor:
    out = _layer(x, w1, w2, weights, ids, expert_map, activation, weigh_input).forward()
    return x.copy_(out) if inplace else out


def _training_reference(*args: Any) -> tuple[Tensor, Tensor]:
    layer = _layer(*args)
    return layer.forward(), layer.projected()


def _backward_reference(
    grad: Tensor, projected: Tensor, wanted: Sequence[bool], *args: Any
) -> tuple[Tensor | None, ...]:
    return _layer(*args).backward(grad, wanted)


@declare(
    "fused_experts",
    aliases=("fused_experts_impl",),
    writes=("x",),
    reference=fused_experts_reference,
    cases=workloads.fused_experts,
    custom_op=True,
    may_do_less=True,
)
def fused_experts_op(
    ctx: Context,
    x: TensorSpec,
    w1: TensorSpec,
    w2: TensorSpec,
    weights: TensorSpec,
    ids: TensorSpec,
    expert_map: TensorSpec | None,
    activation: str,
    weigh_input: bool,
    inplace: bool = False,
) -> TensorSpec:
    call = Experts(x, Dense(w1), Dense(w2), weights, ids, expert_map, activation, weigh_input)
    call.check(ctx)
    if inplace:
        ctx.require_writable(x, weights)
    if call.is_empty:
        require(not inplace, "there is nothing to multiply")
        return zeros(ctx, x.shape, x.dtype)
    call.forward(ctx, out := x if inplace else ctx.empty(x.shape, x.dtype), None)
    return out


def save_for_backward(call: Any, out: Tensor, projected: Tensor) -> Named:
    return dict(zip(call._fields, call, strict=False), projected=projected)


def _gradients(saved: Any, needs: Any, grad: Tensor) -> Named:
    tensors = saved.x, saved.w1, saved.w2, saved.weights, saved.ids, saved.expert_map
    wanted = [needs.x, needs.w1, needs.w2]
    x, w1, w2, weights = trained_experts_backward_op(
        grad, saved.projected, wanted, *tensors, saved.activation, saved.weigh_input
    )
    return {"x": x, "w1": w1, "w2": w2, "weights": weights if needs.weights else None}


@declare(
    "trained_experts",
    reference=_training_reference,
    cases=workloads.trained_experts,
    gradient=Gradient(save_for_backward, _gradients),
    backward_arguments=lambda call, out, projected: (out, projected, [True] * 3, *call),
    may_do_less=True,
)
def trained_experts_op(
    ctx: Context,
    x: TensorSpec,
    w1: TensorSpec,
    w2: TensorSpec,
    weights: TensorSpec,
    ids: TensorSpec,
    expert_map: TensorSpec | None,
    activation: str,
    weigh_input: bool,
) -> tuple[TensorSpec, TensorSpec]:
    """As `fused_experts`. For backward, it also returns the first matmul's row for each place."""
    call = Experts(x, Dense(w1), Dense(w2), weights, ids, expert_map, activation, weigh_input)
    call.check(ctx)
    return call.forward_for_training(ctx)


@declare(
    "trained_experts_backward",
    reference=_backward_reference,
    cases=workloads.trained_experts_backward,
    custom_op=True,
)
def trained_experts_backward_op(
    ctx: Context,
    grad: TensorSpec,
    projected: TensorSpec,
    wanted: Sequence[bool],
    x: TensorSpec,
    w1: TensorSpec,
    w2: TensorSpec,
    weights: TensorSpec,
    ids: TensorSpec,
    expert_map: TensorSpec | None,
    activation: str,
    weigh_input: bool,
) -> tuple[TensorSpec | None, TensorSpec | None, TensorSpec | None, TensorSpec]:
    """The gradients of x, w1 and w2 that are `wanted`, and of the weights."""
    call = Experts(x, Dense(w1), Dense(w2), weights, ids, expert_map, activation, weigh_input)
    call.check(ctx)
    of_x, of_w1, of_w2, _, of_weights = call.backward(ctx, grad, projected, (*wanted, False))
    return of_x, of_w1, of_w2, of_weights


@fused_experts_op.public
def fused_experts_impl(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool = False,
    activation: str = "silu",
    apply_router_weight_on_input: bool = False,
    *,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    **options: object,
) -> Tensor:
    """Each token's weighted sum of `w2[e] @ (activation(gate) * up)`, where `gate, up = w1[e] @ token`.

    An id that names no expert adds nothing. vLLM's other options may be passed as None or False.
    """
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"fused_experts_impl does not support {name}")
    if activation not in ACTIVATIONS:
        raise NotImplementedError(f"activation is {activation!r}; it must be one of {', '.join(ACTIVATIONS)}")
    check_argument("hidden_states", hidden_states, ("tokens", "hidden"))
    tokens, width = hidden_states.shape
    check_argument("w2", w2, ("experts", width, "intermediate"))
    check_argument("w1", w1, (w2.shape[0], 2 * w2.shape[2], width))
    check_argument("topk_ids", topk_ids, (tokens, "k"), integer=True)
    check_argument("topk_weights", topk_weights, topk_ids.shape)
    if not hidden_states.dtype == w1.dtype == w2.dtype:
        raise TypeError(
            f"hidden_states, w1 and w2 must share a dtype: {hidden_states.dtype}, {w1.dtype}, {w2.dtype}"
        )
    if expert_map is not None:
        length = "global experts" if global_num_experts == -1 else global_num_experts
        check_argument("expert_map", expert_map, (length,), integer=True)
    elif global_num_experts not in (-1, w1.shape[0]):
        raise ValueError(f"global_num_experts is {global_num_experts} and w1 has {len(w1)}; pass expert_map")

    weigh_input = bool(apply_router_weight_on_input)
    args = hidden_states, w1, w2, topk_weights, topk_ids, expert_map, activation, weigh_input
    if needs_grad(args):
        # Backward needs the tokens as they were.
        out, _ = trained_experts_op(hidden_states.clone() if inplace else hidden_states, *args[1:])
        return hidden_states.copy_(out) if inplace else out
    if not inplace:
        return fused_experts_op(*args)
    if not fused_experts_op.attempt_in_place([hidden_states], *args, True):
        hidden_states.copy_(fused_experts_op(*args))
    return hidden_states
