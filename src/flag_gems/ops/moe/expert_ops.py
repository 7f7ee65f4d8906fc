"""The experts' MLPs, with vLLM's arguments and layouts.

Slots are sorted by expert. The first matmul gathers its tokens and applies the gate, and the last step sums
each token's rows by their weights.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.gate.ops import ACTIVATIONS, gated_backward_reference, gated_reference
from flag_gems.ops.gemm.grouped_ops import multiply_depth_groups, multiply_row_groups, row_groups
from flag_gems.ops.moe import kernels, workloads
from flag_gems.ops.moe.ops import ID_DTYPES, check_argument, row_tile
from flag_gems.ops.moe.slots import Sorted, collect, sort_slots, tiling
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.declaration import Gradient, Named, declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tracing import needs_grad
from flag_gems.templates.mapping import contiguous, contiguous_copy, zeros
from flag_gems.templates.sizes import FLOATS, ceil_div, math_dtype


def _mapped(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    if expert_map is None:
        return ids
    known = (ids >= 0) & (ids < len(expert_map))
    return F.pad(expert_map, (0, 1), value=-1)[torch.where(known, ids, -1)]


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
    """Every expert takes every token, and what was not asked for is dropped."""
    ids = _mapped(ids, expert_map)
    total = torch.zeros_like(x, dtype=math_dtype(x.dtype))
    weights = weights.to(total.dtype).unsqueeze(2)
    rows = (x.unsqueeze(1) * weights).to(x.dtype) if weigh_input else x.unsqueeze(1)
    for expert in range(w1.shape[0]):
        gate, up = F.linear(rows, w1[expert]).tensor_split(2, dim=2)
        terms = F.linear(gated_reference(gate, up, activation), w2[expert]).to(total.dtype)
        chosen = (ids == expert).unsqueeze(2)
        total = total + torch.where(chosen, terms if weigh_input else terms * weights, 0).sum(1)
    return x.copy_(total) if inplace else total.to(x.dtype)


def _training_reference(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, expert_map: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    slots, experts = _mapped(ids, expert_map).unsqueeze(2), w1.shape[0]
    projected = x.new_zeros((*ids.shape, w1.shape[1]))
    for expert in range(experts):
        projected = torch.where(slots == expert, F.linear(x, w1[expert]).unsqueeze(1), projected)
    order = torch.where((slots >= 0) & (slots < experts), slots, experts).flatten().argsort(stable=True)
    return fused_experts_reference(x, w1, w2, weights, ids, expert_map, *options), projected.flatten(0, 1)[
        order
    ]


def _backward_reference(
    grad: Tensor,
    projected: Tensor,
    wanted: Sequence[bool],
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    activation: str,
    weigh_input: bool,
) -> tuple[Tensor | None, ...]:
    """It projects again, so that it can be differentiated."""
    ids, real = _mapped(ids, expert_map).unsqueeze(2), math_dtype(x.dtype)
    factors = weights.to(real).unsqueeze(2)
    of_x, of_weights, of_w1, of_w2 = torch.zeros_like(x, dtype=real), torch.zeros_like(factors), [], []
    for expert in range(w1.shape[0]):
        both, of_hidden = (
            F.linear(x, w1[expert]).to(real).unsqueeze(1),
            (grad @ w2[expert]).to(real).unsqueeze(1),
        )
        gate, up = (both * factors if weigh_input else both).tensor_split(2, dim=2)
        hidden = gated_reference(gate, up, activation)
        of_both = torch.cat(gated_backward_reference(of_hidden, gate, up, activation), 2)
        terms = (of_both * both if weigh_input else of_hidden * hidden).sum(2, keepdim=True)
        of_weights = torch.where(ids == expert, terms, of_weights)
        of_both, hidden = (
            torch.where(ids == expert, each, 0).sum(1).to(x.dtype)
            for each in (of_both * factors, hidden if weigh_input else hidden * factors)
        )
        of_x = of_x + of_both @ w1[expert]
        of_w1.append(of_both.T @ x)
        of_w2.append(grad.T @ hidden)
    stacked = (torch.stack(each) if each else torch.zeros_like(w) for each, w in ((of_w1, w1), (of_w2, w2)))
    grads = [x if needed else None for x, needed in zip((of_x.to(x.dtype), *stacked), wanted, strict=True)]
    return *grads, of_weights.squeeze(2).to(weights.dtype)


@dataclass(frozen=True)
class Experts:
    x: TensorSpec
    w1: TensorSpec
    w2: TensorSpec
    weights: TensorSpec
    ids: TensorSpec
    expert_map: TensorSpec | None
    activation: str
    weigh_input: bool

    @property
    def is_empty(self) -> bool:
        return not (self.ids.numel and self.w2.numel)

    def check(self, ctx: Context) -> None:
        x, w1, w2, ids = self.x, self.w1, self.w2, self.ids
        ctx.require_dtypes(FLOATS, x, w1, w2, self.weights)
        ctx.require_dtypes(ID_DTYPES, ids, self.expert_map)
        require(x.dtype == w1.dtype == w2.dtype, "dtypes differ")
        require(self.activation in ACTIVATIONS, "no such activation")
        require(w2.ndim == 3 and ids.ndim == 2, "w2 must have 3 dimensions and the ids 2")
        (experts, width, inner), slots = w2.shape, ids.numel
        shapes = (ids.shape[0], width), (experts, 2 * inner, width), ids.shape
        require((x.shape, w1.shape, self.weights.shape) == shapes, "shapes do not match")
        require(self.expert_map is None or self.expert_map.ndim == 1, "the expert map is not a vector")
        require(max(slots, slots * max(width, 2 * inner) // 256) < INT32_LIMIT, "too many tokens")

    def sort(self, ctx: Context) -> Sorted:
        return sort_slots(ctx, self.ids, self.expert_map, self.w2.shape[0])

    def forward(self, ctx: Context, out: TensorSpec, projected: TensorSpec | None) -> None:
        (_, width, inner), slots = self.w2.shape, self.ids.numel
        weights, order = contiguous(ctx, self.weights), self.sort(ctx)
        hidden, rows = (ctx.empty((slots, size), self.x.dtype) for size in (inner, width))
        tokens, picks = by_place(ctx, self.x, order)
        gate, up = (self.w1.narrow(1, start, inner).transpose(1, 2) for start in (0, inner))
        arguments = row_groups(ctx, tokens, gate, hidden, order.ends, picks, up)
        ctx.launch(
            kernels.project_tokens,
            **arguments | {"INDEX": ctx.index_type(tokens, self.w1, hidden, projected)},
            projected=projected,
            weights=weights if self.weigh_input else None,
            slot_at=order.slot_at,
            ACTIVATION=self.activation,
        )
        multiply_row_groups(ctx, hidden, self.w2.transpose(1, 2), rows, order.ends)
        collect(ctx, out, rows, order.places, None if self.weigh_input else weights)
        ctx.flops += 6 * slots * width * inner
        ctx.does_less, ctx.why_slower = True, None

    def gate_tile(self, ctx: Context) -> tuple[int, int]:
        # The largest power of two that divides a usual width leaves no lane idle.
        inner = self.w2.shape[2]
        return row_tile(self.ids.numel, inner if inner % 64 else inner & -inner, ctx.target)

    def backward(
        self,
        ctx: Context,
        grad: TensorSpec,
        projected: TensorSpec,
        wanted: Sequence[bool],
        through_gate: Callable[[Sorted, TensorSpec, TensorSpec, TensorSpec], None],
    ) -> tuple[TensorSpec | None, TensorSpec | None, TensorSpec | None, TensorSpec]:
        """The matmuls around a launch such as `gate_slots_backward`."""
        x, w1, w2 = self.x, self.w1, self.w2
        (_, width, inner), slots = w2.shape, self.ids.numel
        saved = (projected.shape, projected.dtype) == ((slots, 2 * inner), x.dtype) and projected.contiguous
        require(
            saved and (grad.shape, grad.dtype) == (x.shape, x.dtype), "the tensors are not the forward pass's"
        )
        new = functools.partial(zeros, ctx) if self.is_empty else ctx.empty
        of_x, of_w1, of_w2 = (
            new(y.shape, y.dtype) if needed else None for y, needed in zip((x, w1, w2), wanted, strict=True)
        )
        of_weights = new(self.weights.shape, self.weights.dtype)
        if self.is_empty:
            return of_x, of_w1, of_w2, of_weights

        order, hidden = self.sort(ctx), ctx.empty((slots, inner), x.dtype)
        of_projected = ctx.empty(projected.shape, x.dtype)
        upstream, picks = by_place(ctx, grad, order)
        multiply_row_groups(ctx, upstream, w2, hidden, order.ends, picks)
        through_gate(order, hidden, of_projected, of_weights)
        if of_w2:
            multiply_depth_groups(
                ctx, hidden.transpose(0, 1), upstream, of_w2.transpose(1, 2), order.ends, picks
            )
        if of_w1:
            tokens, picks = by_place(ctx, x, order)
            multiply_depth_groups(ctx, of_projected.transpose(0, 1), tokens, of_w1, order.ends, picks)
        if of_x:
            multiply_row_groups(
                ctx, of_projected, w1, of_rows := ctx.empty((slots, width), x.dtype), order.ends
            )
            collect(ctx, of_x, of_rows, order.places, None)
        ctx.flops += 2 * slots * width * inner * (1 + bool(of_w2) + 2 * bool(of_w1) + 2 * bool(of_x))
        return of_x, of_w1, of_w2, of_weights


def by_place(ctx: Context, x: TensorSpec, order: Sorted) -> tuple[TensorSpec, TensorSpec | None]:
    """A matrix, and the rows of it that a matmul must take, if not all in order."""
    if x.strides[1] != 1 or not x.aligned:  # Each token is read k times, so those reads should be wide.
        x = contiguous_copy(ctx, x)
    if ctx.target.broadcasts_addresses:
        return x, order.token_at
    rows = ctx.empty((order.places.numel, x.shape[1]), x.dtype)
    ctx.launch(
        kernels.spread_tokens,
        **tiling(ctx, *rows.shape),
        rows=rows,
        places=order.places,
        k=order.places.shape[1],
        **strided("x", x, "row"),
        slots=order.places.numel,
        INDEX=ctx.index_type(x, rows),
    )
    return rows, None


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
    call = Experts(x, w1, w2, weights, ids, expert_map, activation, weigh_input)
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
    call = Experts(x, w1, w2, weights, ids, expert_map, activation, weigh_input)
    call.check(ctx)
    shapes = x.shape, (ids.numel, w1.shape[1])
    out, projected = (
        zeros(ctx, shape, x.dtype) if call.is_empty else ctx.empty(shape, x.dtype) for shape in shapes
    )
    if not call.is_empty:
        call.forward(ctx, out, projected)
    return out, projected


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
    call = Experts(x, w1, w2, weights, ids, expert_map, activation, weigh_input)
    call.check(ctx)

    def through_gate(
        order: Sorted, hidden: TensorSpec, of_projected: TensorSpec, of_weights: TensorSpec
    ) -> None:
        rows, cols = call.gate_tile(ctx)
        ctx.launch(
            kernels.gate_slots_backward,
            ceil_div(ids.numel, rows),
            hidden=hidden,
            projected=projected,
            places=order.places,
            weights=contiguous(ctx, weights),
            grad_projected=of_projected,
            grad_weights=of_weights,
            slots=ids.numel,
            width=w2.shape[2],
            ROWS=rows,
            COLS=cols,
            ACTIVATION=activation,
            WEIGH_INPUT=weigh_input,
            INDEX=ctx.index_type(projected),
        )

    return call.backward(ctx, grad, projected, wanted, through_gate)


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
