"""Experts with a bias on their first matmul, gpt-oss's clamped gate, or interleaved gate and up rows.

The gate is a launch of its own, since no tile of the first matmul can load every other row widely.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.gate import ops as gates
from flag_gems.ops.moe import biased_kernels, reference, workloads
from flag_gems.ops.moe.expert_ops import save_for_backward
from flag_gems.ops.moe.formats import Dense
from flag_gems.ops.moe.layer import Experts
from flag_gems.ops.moe.slots import Rows, Sorted
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import Gradient, Named, declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.torch_adapter import disable_autocast
from flag_gems.templates.mapping import contiguous, contiguous_copy


def _layer(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, bias: Tensor | None, *gate: Any
) -> reference.Layer:
    return reference.Layer(x, w1, w2, weights, ids, reference.Gate(*gate), bias)


def _reference(*args: Any) -> tuple[Tensor, Tensor]:
    layer = _layer(*args)
    return layer.forward(), layer.projected()


def _backward_reference(
    grad: Tensor, projected: Tensor, wanted: Sequence[bool], *args: Any
) -> tuple[Tensor | None, ...]:
    return _layer(*args).backward(grad, wanted)


@dataclass(frozen=True)
class BiasedExperts(Experts):
    """It takes no expert map, and weighs its results."""

    bias: TensorSpec | None
    interleaved: bool
    slope: float
    limit: float | None

    def check(self, ctx: Context) -> None:
        super().check(ctx)
        bias, limit = self.bias, self.limit
        fits = bias is None or (bias.shape, bias.dtype) == (self.w1.values.shape[:2], self.x.dtype)
        require(fits, "the bias has another shape or dtype than w1's rows")
        require(self.slope != 0 and (limit is None or limit >= 0), "the slope is zero or the range is empty")

    def project(
        self, ctx: Context, x: Rows, weights: TensorSpec, hidden: TensorSpec, projected: TensorSpec | None
    ) -> None:
        projected = projected or ctx.empty((self.ids.numel, 2 * self.inner), hidden.dtype)
        self.w1.forward(ctx, x, projected)
        ctx.launch(
            biased_kernels.gate_biased_slots,
            **self.gate_arguments(ctx, x.order),
            hidden=hidden,
            projected=projected,
            INDEX=ctx.index_type(projected, self.bias),
        )

    def gate_backward(
        self,
        ctx: Context,
        hidden: TensorSpec,
        projected: TensorSpec,
        of_projected: Rows,
        of_weights: TensorSpec,
    ) -> None:
        ctx.launch(
            biased_kernels.gate_biased_slots_backward,
            **self.gate_arguments(ctx, of_projected.order),
            hidden=hidden,
            projected=projected,
            weights=contiguous(ctx, self.weights),
            grad_projected=of_projected.matrix,
            grad_weights=of_weights,
            PASSES_AT_BOUND=gates.PASSES_AT_BOUND,
            INDEX=ctx.index_type(projected, self.bias),
        )

    def gate_arguments(self, ctx: Context, order: Sorted) -> dict[str, Any]:
        # Ascend's compiler cannot split a tile that was gathered by rows.
        layout = "halves" if not self.interleaved else "pairs" if ctx.target.has_threads else "strided"
        if (bias := self.bias) and not (bias.aligned and bias.contiguous):
            bias = contiguous_copy(ctx, bias)  # Every slot reads it, so those reads should be wide.
        return super().gate_arguments(ctx, order) | {
            "bias": bias,
            "ids": contiguous(ctx, self.ids),
            "slope": float(self.slope),
            "limit": None if self.limit is None else gates.rounded_to(self.limit, self.x.dtype),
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
    gate = bias, interleaved, slope, limit
    call = BiasedExperts(x, Dense(w1), Dense(w2), weights, ids, None, activation, False, *gate)
    call.check(ctx)
    return call.forward_for_training(ctx)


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
    gate = bias, interleaved, slope, limit
    call = BiasedExperts(x, Dense(w1), Dense(w2), weights, ids, None, activation, False, *gate)
    call.check(ctx)
    return call.backward(ctx, grad, projected, wanted)


def with_output_bias(out: Tensor, bias: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """Adds each token's weighted sum of its experts' second biases, in one thin matmul."""
    is_chosen = ids.unsqueeze(2) == torch.arange(len(bias), device=ids.device)
    shares = (is_chosen * weights.unsqueeze(2)).sum(1)
    with disable_autocast():
        return torch.addmm(out, shares.to(out.dtype), bias.to(out.dtype))
