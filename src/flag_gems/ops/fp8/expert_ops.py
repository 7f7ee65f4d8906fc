"""Both passes of a layer of experts in FP8. Each weight is (experts, outputs, inputs) of its own matmul."""

from collections.abc import Sequence

import torch

from flag_gems.ops.fp8 import expert_reference, gate_kernels, workloads
from flag_gems.ops.fp8.gate_ops import backward_arguments, fp8_gated_op
from flag_gems.ops.fp8.grouped import Operand, multiply_places, sum_over_places
from flag_gems.ops.fp8.rows import empty_rows, require_rows
from flag_gems.ops.moe.ops import ID_DTYPES
from flag_gems.ops.moe.slots import Rows, collect, sort_slots, sum_by_expert
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.mapping import contiguous
from flag_gems.templates.sizes import FLOATS

Maybe = TensorSpec | None


@declare("fp8_experts", reference=expert_reference.forward, cases=workloads.fp8_experts, custom_op=True)
def fp8_experts_op(
    ctx: Context,
    x: TensorSpec,
    x_scales: TensorSpec,
    w1: TensorSpec,
    w1_scales: TensorSpec,
    w2: TensorSpec,
    w2_scales: TensorSpec,
    weights: TensorSpec,
    ids: TensorSpec,
    bias: TensorSpec | None,
    activation: str,
    clamp: Sequence[float],
    interleaved: bool,
    dtype: torch.dtype,
    saves: bool,
) -> tuple[TensorSpec, Maybe, Maybe]:
    """The result, and for backward the gate's inputs at each place, in FP8."""
    require(w2.ndim == 3, "w2 must have 3 dimensions")
    experts, width, inner = w2.shape
    _check(ctx, weights, ids, dtype, max(width, 2 * inner))
    _require_shape(ctx, (ids.shape[0], width), x, x_scales)
    _require_shape(ctx, (experts, 2 * inner, width), w1, w1_scales)
    require_rows(ctx, w2, w2_scales)
    ctx.require_dtypes(FLOATS, bias)
    require(bias is None or bias.shape == w1.shape[:2], "the bias has another shape than w1's rows")

    order, both = sort_slots(ctx, ids, None, experts), ctx.empty((ids.numel, 2 * inner), dtype)
    tokens = Operand(x, x_scales, order.token_at)
    multiply_places(ctx, tokens, Operand(w1, w1_scales), order.ends, both, bias and contiguous(ctx, bias))
    step, apart = (2, 1) if interleaved else (1, inner)
    halves = (both.view((ids.numel, inner), (2 * inner, step), offset) for offset in (0, apart))
    _, hidden, scales, saved, saved_scales = fp8_gated_op.planner(
        ctx, *halves, activation, clamp, False, saves
    )
    rows = ctx.empty((ids.numel, width), dtype)
    multiply_places(ctx, Operand(hidden, scales), Operand(w2, w2_scales), order.ends, rows)
    collect(ctx, out := ctx.empty(x.shape, dtype), rows, order.places, contiguous(ctx, weights))
    return out, saved, saved_scales


@declare(
    "fp8_experts_backward",
    reference=expert_reference.backward,
    cases=workloads.fp8_experts_backward,
    custom_op=True,
)
def fp8_experts_backward_op(
    ctx: Context,
    grad: TensorSpec,
    grad_scales: TensorSpec,
    x: TensorSpec | None,
    x_scales: TensorSpec | None,
    w1: TensorSpec | None,
    w1_scales: TensorSpec | None,
    w2: TensorSpec,
    w2_scales: TensorSpec,
    saved: TensorSpec,
    saved_scales: TensorSpec,
    weights: TensorSpec,
    ids: TensorSpec,
    activation: str,
    clamp: Sequence[float],
    interleaved: bool,
    transposed: bool,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    wanted: Sequence[bool],
) -> tuple[Maybe, Maybe, Maybe, Maybe, TensorSpec]:
    """The gradients of x if w1 is given, of w1 if x is, of w2 and the bias if `wanted`, and of the weights.

    Those of w1 and w2 may be `transposed`. The bias's has the gate's half first, also if it is `interleaved`.
    """
    require(w2.ndim == 3, "w2 must have 3 dimensions")
    (experts, inner, width), slots = w2.shape, ids.numel
    _check(ctx, weights, ids, dtype, max(width, 2 * inner))
    ctx.require_dtypes(FLOATS, weight_dtype)
    _require_shape(ctx, (ids.shape[0], width), grad, grad_scales)
    _require_shape(ctx, grad.shape, x, x_scales)
    _require_shape(ctx, (experts, width, 2 * inner), w1, w1_scales)
    require_rows(ctx, w2, w2_scales)

    order, of_weights = sort_slots(ctx, ids, None, experts), ctx.empty(weights.shape, weights.dtype)
    upstream = Operand(grad, grad_scales, order.token_at)
    of_hidden = multiply_places(
        ctx, upstream, Operand(w2, w2_scales), order.ends, ctx.empty((slots, inner), dtype)
    )
    grads, hidden = empty_rows(ctx, slots, 2 * inner), empty_rows(ctx, slots, inner, wanted[0])
    halves = ctx.empty((slots, 2 * inner), dtype) if wanted[1] else None
    ctx.launch(
        gate_kernels.fp8_gated_backward,
        **backward_arguments(ctx, of_hidden, (saved, saved_scales), grads, hidden, activation, clamp),
        grad_gate=halves,
        grad_up=halves and halves.narrow(1, inner, inner),
        halves_row=2 * inner,
        product=None,
        places=order.places,
        weights=contiguous(ctx, weights),
        grad_weights=of_weights,
        INTERLEAVED=interleaved,
    )

    def of_weight(of_outputs: Operand, inputs: Operand) -> TensorSpec:
        left, right = (inputs, of_outputs) if transposed else (of_outputs, inputs)
        out = ctx.empty((experts, left.values.shape[1], right.values.shape[1]), weight_dtype)
        sum_over_places(ctx, left, right, order.ends, slots, out)
        return out

    of_w1 = x and x_scales and of_weight(Operand(*grads), Operand(x, x_scales, order.token_at))
    of_w2, of_bias, of_x = of_weight(upstream, Operand(*hidden)) if wanted[0] else None, None, None
    if halves:
        sum_by_expert(ctx, of_bias := ctx.empty((experts, 2 * inner), weight_dtype), Rows(halves, order))
    if w1 and w1_scales:
        rows = multiply_places(
            ctx, Operand(*grads), Operand(w1, w1_scales), order.ends, ctx.empty((slots, width), dtype)
        )
        collect(ctx, of_x := ctx.empty(grad.shape, dtype), rows, order.places, None)
    return of_x, of_w1, of_w2, of_bias, of_weights


def _check(ctx: Context, weights: TensorSpec, ids: TensorSpec, dtype: torch.dtype, widest: int) -> None:
    ctx.require_dtypes(FLOATS, weights, dtype)
    ctx.require_dtypes(ID_DTYPES, ids)
    require(ids.ndim == 2 and ids.numel and weights.shape == ids.shape, "the ids and weights do not match")
    require(max(2 * ids.numel, ids.numel * widest // 256) < INT32_LIMIT, "too many tokens")


def _require_shape(ctx: Context, shape: Sequence[int], values: Maybe, scales: Maybe) -> None:
    require((values is None) == (scales is None), "values and their scales go together")
    if values and scales:
        require(values.shape == shape, "shapes do not match")
        require_rows(ctx, values, scales)
