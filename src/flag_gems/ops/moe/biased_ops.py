"""Experts with a bias on their first matmul, gpt-oss's clamped gate, or interleaved gate and up rows.

The gate is a launch of its own, since no tile of the first matmul can load every other row widely.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.gate import ops as gates
from flag_gems.ops.gemm.grouped_ops import multiply_row_groups
from flag_gems.ops.moe import biased_kernels, workloads
from flag_gems.ops.moe.expert_ops import Experts, by_place, save_for_backward
from flag_gems.ops.moe.slots import Sorted, collect
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import Gradient, Named, declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.torch_adapter import disable_autocast
from flag_gems.templates.mapping import contiguous, contiguous_copy, zeros
from flag_gems.templates.sizes import ceil_div, math_dtype

_SUMMED_ROWS, _SUMMED_COLS = 32, 128


def _halves(both: Tensor, interleaved: bool) -> Sequence[Tensor]:
    return (both[:, ::2], both[:, 1::2]) if interleaved else both.tensor_split(2, dim=1)


def gate_reference(
    both: Tensor, activation: str, interleaved: bool, slope: float, limit: float | None
) -> Tensor:
    gate, up = _halves(both, interleaved)
    if limit is None:
        return gates.gated_reference(gate, up, activation)
    return gates.clamped_gated_reference(gate, up, activation, slope, limit, -limit, limit, 1.0)


def _gate_backward_reference(
    grad: Tensor, both: Tensor, activation: str, interleaved: bool, slope: float, limit: float | None
) -> Tensor:
    gate, up = _halves(both, interleaved)
    if limit is None:
        grads = gates.gated_backward_reference(grad, gate, up, activation)
    else:
        grads = gates.clamped_gated_backward_reference(
            grad, gate, up, activation, slope, limit, -limit, limit, 1.0
        )
    return torch.stack(grads, 2 if interleaved else 1).flatten(1)


def _reference(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, bias: Tensor | None, *gate: Any
) -> tuple[Tensor, Tensor]:
    """Every expert takes every token, and what was not asked for is dropped."""
    total, projected = torch.zeros_like(x, dtype=math_dtype(x.dtype)), x.new_zeros((*ids.shape, w1.shape[1]))
    for expert in range(w1.shape[0]):
        both, chosen = F.linear(x, w1[expert]), (ids == expert).unsqueeze(2)
        projected = torch.where(chosen, both.unsqueeze(1), projected)
        rows = F.linear(gate_reference(both if bias is None else both + bias[expert], *gate), w2[expert])
        total = total + torch.where(chosen, rows.unsqueeze(1) * weights.to(total.dtype).unsqueeze(2), 0).sum(
            1
        )
    order = torch.where((ids >= 0) & (ids < len(w1)), ids, len(w1)).flatten().argsort(stable=True)
    return total.to(x.dtype), projected.flatten(0, 1)[order]


def _backward_reference(
    grad: Tensor,
    projected: Tensor,
    wanted: Sequence[bool],
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    bias: Tensor | None,
    *gate: Any,
) -> tuple[Tensor | None, ...]:
    """It projects again, so that it can be differentiated."""
    real = math_dtype(x.dtype)
    of_x, of_weights, of_experts = torch.zeros_like(x, dtype=real), torch.zeros_like(weights), []
    for expert in range(w1.shape[0]):
        both = F.linear(x, w1[expert])
        both, of_hidden = (
            (both if bias is None else both + bias[expert]).to(real),
            (grad @ w2[expert]).to(real),
        )
        hidden, share = (
            gate_reference(both, *gate),
            torch.where(ids == expert, weights, 0).sum(1, keepdim=True),
        )
        terms = (of_hidden * hidden).sum(1, keepdim=True).to(weights.dtype)
        of_weights = torch.where(ids == expert, terms, of_weights)
        of_both = _gate_backward_reference(of_hidden * share, both, *gate).to(x.dtype)
        of_x = of_x + of_both @ w1[expert]
        of_experts.append((of_both.T @ x, grad.T @ (hidden * share).to(x.dtype), of_both.sum(0)))
    empty = torch.zeros_like(w1), torch.zeros_like(w2), w1.new_zeros(w1.shape[:2])
    grads = of_x.to(x.dtype), *(map(torch.stack, zip(*of_experts, strict=True)) if of_experts else empty)
    return *(each if needed else None for each, needed in zip(grads, wanted, strict=True)), of_weights


def _check(ctx: Context, call: Experts, bias: TensorSpec | None, slope: float, limit: float | None) -> None:
    call.check(ctx)
    fits = bias is None or (bias.shape, bias.dtype) == (call.w1.shape[:2], call.w1.dtype)
    require(fits, "the bias has another shape or dtype than w1's rows")
    require(slope != 0 and (limit is None or limit >= 0), "the slope is zero or the range is empty")


def _gate_arguments(
    ctx: Context,
    call: Experts,
    order: Sorted,
    bias: TensorSpec | None,
    interleaved: bool,
    slope: float,
    limit: float | None,
) -> dict[str, Any]:
    slots, inner = call.ids.numel, call.w2.shape[2]
    rows, cols = call.gate_tile(ctx)
    # Ascend's compiler cannot split a tile that was gathered by rows.
    layout = "halves" if not interleaved else "pairs" if ctx.target.has_threads else "strided"
    if bias and not (bias.aligned and bias.contiguous):  # Every slot reads it, so those reads should be wide.
        bias = contiguous_copy(ctx, bias)
    return {
        "programs": ceil_div(slots, rows),
        "bias": bias,
        "places": order.places,
        "ids": contiguous(ctx, call.ids),
        "slots": slots,
        "width": inner,
        "slope": float(slope),
        "limit": None if limit is None else gates.rounded_to(limit, call.x.dtype),
        "ROWS": rows,
        "COLS": cols,
        "ACTIVATION": call.activation,
        "LAYOUT": layout,
    }


def _gradients(saved: Any, needs: Any, grad: Tensor) -> Named:
    tensors = saved.x, saved.w1, saved.w2, saved.weights, saved.ids, saved.bias
    gate = saved.activation, saved.interleaved, saved.slope, saved.limit
    wanted = [needs.x, needs.w1, needs.w2, needs.bias]
    x, w1, w2, bias, weights = biased_experts_backward_op(grad, saved.projected, wanted, *tensors, *gate)
    return {"x": x, "w1": w1, "w2": w2, "bias": bias, "weights": weights if needs.weights else None}


@declare(
    "biased_experts",
    reference=_reference,
    cases=workloads.biased_experts,
    gradient=Gradient(save_for_backward, _gradients),
    backward_arguments=lambda call, out, projected: (out, projected, [True] * 4, *call),
    may_do_less=True,
)
def biased_experts_op(
    ctx: Context,
    x: TensorSpec,
    w1: TensorSpec,
    w2: TensorSpec,
    weights: TensorSpec,
    ids: TensorSpec,
    bias: TensorSpec | None,
    activation: str,
    interleaved: bool,
    slope: float,
    limit: float | None,
) -> tuple[TensorSpec, TensorSpec]:
    """As `trained_experts`. A `limit` clamps, and then gives activation(slope * gate) / slope * (up + 1)."""
    call = Experts(x, w1, w2, weights, ids, None, activation, False)
    _check(ctx, call, bias, slope, limit)
    (_, width, inner), slots = w2.shape, ids.numel
    new = functools.partial(zeros, ctx) if call.is_empty else ctx.empty
    out, projected = new(x.shape, x.dtype), new((slots, 2 * inner), x.dtype)
    if call.is_empty:
        return out, projected
    order, (hidden, rows) = call.sort(ctx), (ctx.empty((slots, size), x.dtype) for size in (inner, width))
    tokens, picks = by_place(ctx, x, order)
    multiply_row_groups(ctx, tokens, w1.transpose(1, 2), projected, order.ends, picks)
    ctx.launch(
        biased_kernels.gate_biased_slots,
        **_gate_arguments(ctx, call, order, bias, interleaved, slope, limit),
        hidden=hidden,
        projected=projected,
        INDEX=ctx.index_type(projected, bias),
    )
    multiply_row_groups(ctx, hidden, w2.transpose(1, 2), rows, order.ends)
    collect(ctx, out, rows, order.places, contiguous(ctx, weights))
    ctx.flops += 6 * slots * width * inner
    ctx.does_less, ctx.why_slower = True, None
    return out, projected


@declare(
    "biased_experts_backward",
    reference=_backward_reference,
    cases=workloads.biased_experts_backward,
    custom_op=True,
)
def biased_experts_backward_op(
    ctx: Context,
    grad: TensorSpec,
    projected: TensorSpec,
    wanted: Sequence[bool],
    x: TensorSpec,
    w1: TensorSpec,
    w2: TensorSpec,
    weights: TensorSpec,
    ids: TensorSpec,
    bias: TensorSpec | None,
    activation: str,
    interleaved: bool,
    slope: float,
    limit: float | None,
) -> tuple[TensorSpec | None, TensorSpec | None, TensorSpec | None, TensorSpec | None, TensorSpec]:
    """The gradients of x, w1, w2 and the bias that are `wanted`, and of the weights."""
    call = Experts(x, w1, w2, weights, ids, None, activation, False)
    _check(ctx, call, bias, slope, limit)
    new = functools.partial(zeros, ctx) if call.is_empty else ctx.empty
    of_bias = new(w1.shape[:2], w1.dtype) if wanted[3] else None

    def through_gate(
        order: Sorted, hidden: TensorSpec, of_projected: TensorSpec, of_weights: TensorSpec
    ) -> None:
        index = ctx.index_type(projected, bias, of_bias)
        ctx.launch(
            biased_kernels.gate_biased_slots_backward,
            **_gate_arguments(ctx, call, order, bias, interleaved, slope, limit),
            hidden=hidden,
            projected=projected,
            weights=contiguous(ctx, weights),
            grad_projected=of_projected,
            grad_weights=of_weights,
            PASSES_AT_BOUND=gates.PASSES_AT_BOUND,
            INDEX=index,
        )
        if of_bias:
            experts, width = of_bias.shape
            ctx.launch(
                biased_kernels.sum_places,
                experts * ceil_div(width, _SUMMED_COLS),
                sums=of_bias,
                rows=of_projected,
                ends=order.ends,
                width=width,
                ROWS=_SUMMED_ROWS,
                COLS=_SUMMED_COLS,
                INDEX=index,
            )

    of_x, of_w1, of_w2, of_weights = call.backward(ctx, grad, projected, wanted[:3], through_gate)
    return of_x, of_w1, of_w2, of_bias, of_weights


def with_output_bias(out: Tensor, bias: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """Adds each token's weighted sum of its experts' second biases, in one thin matmul."""
    is_chosen = ids.unsqueeze(2) == torch.arange(len(bias), device=ids.device)
    shares = (is_chosen * weights.unsqueeze(2)).sum(1)
    with disable_autocast():
        return torch.addmm(out, shares.to(out.dtype), bias.to(out.dtype))
