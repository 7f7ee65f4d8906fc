"""Plans both passes of a layer of experts, whatever its gate and the format of its weights.

Slots are sorted by expert. Two grouped matmuls have the gate between them, and the last step sums each
token's rows by their weights.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flag_gems.ops.gate.ops import ACTIVATIONS
from flag_gems.ops.moe import kernels
from flag_gems.ops.moe.formats import Format
from flag_gems.ops.moe.ops import ID_DTYPES, row_tile
from flag_gems.ops.moe.slots import Rows, Sorted, by_place, collect, sort_slots, sum_by_expert
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.gemm_tiles import FEW_ROWS
from flag_gems.templates.mapping import contiguous, zeros
from flag_gems.templates.sizes import FLOATS, ceil_div


@dataclass(frozen=True)
class Experts:
    """Another gate overrides `project` and `gate_backward`."""

    x: TensorSpec
    w1: Format
    w2: Format
    weights: TensorSpec
    ids: TensorSpec
    expert_map: TensorSpec | None
    activation: str
    weigh_input: bool

    @property
    def inner(self) -> int:
        return self.w2.values.shape[2]

    @property
    def is_empty(self) -> bool:
        return not (self.ids.numel and self.w2.values.numel)

    def check(self, ctx: Context) -> None:
        x, w1, w2, ids = self.x, self.w1.values, self.w2.values, self.ids
        ctx.require_dtypes(FLOATS, x, self.weights)
        ctx.require_dtypes(ID_DTYPES, ids, self.expert_map)
        self.w1.check(ctx, x.dtype)
        self.w2.check(ctx, x.dtype)
        require(self.activation in ACTIVATIONS, "no such activation")
        require(w2.ndim == 3 and ids.ndim == 2, "w2 must have 3 dimensions and the ids 2")
        (experts, width, inner), slots = w2.shape, ids.numel
        shapes = (ids.shape[0], width), (experts, 2 * inner, width), ids.shape
        require((x.shape, w1.shape, self.weights.shape) == shapes, "shapes do not match")
        require(self.expert_map is None or self.expert_map.ndim == 1, "the expert map is not a vector")
        require(max(slots, slots * max(width, 2 * inner) // 256) < INT32_LIMIT, "too many tokens")

    def result(self, ctx: Context, shape: Sequence[int], like: TensorSpec | None = None) -> TensorSpec:
        """A buffer of x's dtype or `like`'s. An empty call launches nothing that would write it."""
        dtype = (like or self.x).dtype
        return zeros(ctx, shape, dtype) if self.is_empty else ctx.empty(shape, dtype)

    def forward(self, ctx: Context, out: TensorSpec, projected: TensorSpec | None) -> None:
        width, slots = self.x.shape[1], self.ids.numel
        weights, order = contiguous(ctx, self.weights), self._sort(ctx)
        hidden, rows = (ctx.empty((slots, size), self.x.dtype) for size in (self.inner, width))
        self.project(ctx, by_place(ctx, self.x, order, lambda: rows), weights, hidden, projected)
        first = ctx.choice
        self.w2.forward(ctx, Rows(hidden, order), rows)
        if slots > FEW_ROWS * order.ends.numel:
            ctx.choice = first  # The tuner varies one matmul. On a prompt this one has more work and forms.
        collect(ctx, out, rows, order.places, None if self.weigh_input else weights)
        ctx.flops += 6 * slots * width * self.inner
        ctx.does_less, ctx.why_slower = True, None

    def forward_for_training(self, ctx: Context) -> tuple[TensorSpec, TensorSpec]:
        """The result, and for backward the first matmul's row at each place."""
        out, projected = self.result(ctx, self.x.shape), self.result(ctx, (self.ids.numel, 2 * self.inner))
        if not self.is_empty:
            self.forward(ctx, out, projected)
        return out, projected

    def backward(
        self, ctx: Context, grad: TensorSpec, projected: TensorSpec, wanted: Sequence[bool]
    ) -> tuple[TensorSpec | None, TensorSpec | None, TensorSpec | None, TensorSpec | None, TensorSpec]:
        """The gradients of x, w1, w2 and the first matmul's bias that are `wanted`, then the weights'."""
        x, slots = self.x, self.ids.numel
        saved = (projected.shape, projected.dtype) == ((slots, 2 * self.inner), x.dtype)
        fits = saved and projected.contiguous and (grad.shape, grad.dtype) == (x.shape, x.dtype)
        require(fits, "the tensors are not the forward pass's")
        shapes = x.shape, self.w1.values.shape, self.w2.values.shape, self.w1.values.shape[:2]
        of_x, of_w1, of_w2, of_bias = (
            self.result(ctx, shape) if needed else None for shape, needed in zip(shapes, wanted, strict=True)
        )
        of_weights = self.result(ctx, self.weights.shape, self.weights)
        if self.is_empty:
            return of_x, of_w1, of_w2, of_bias, of_weights

        order, hidden = self._sort(ctx), ctx.empty((slots, self.inner), x.dtype)
        of_projected = Rows(ctx.empty(projected.shape, x.dtype), order)
        # One buffer serves in turn for the copies of grad and x, and for each slot's term of x's gradient.
        spare = functools.cache(lambda: ctx.empty((slots, x.shape[1]), x.dtype))
        upstream = by_place(ctx, grad, order, spare)
        self.w2.grad_input(ctx, upstream, hidden)
        self.gate_backward(ctx, hidden, projected, of_projected, of_weights)
        if of_bias:
            sum_by_expert(ctx, of_bias, of_projected)
        if of_w2:
            self.w2.grad_weight(ctx, upstream, Rows(hidden, order), of_w2)
        if of_w1:
            self.w1.grad_weight(ctx, of_projected, by_place(ctx, x, order, spare), of_w1)
        if of_x:
            self.w1.grad_input(ctx, of_projected, spare())
            collect(ctx, of_x, spare(), order.places, None)
        matmuls = 1 + bool(of_w2) + 2 * bool(of_w1) + 2 * bool(of_x)
        ctx.flops += 2 * slots * x.shape[1] * self.inner * matmuls
        return of_x, of_w1, of_w2, of_bias, of_weights

    def project(
        self, ctx: Context, x: Rows, weights: TensorSpec, hidden: TensorSpec, projected: TensorSpec | None
    ) -> None:
        """The first matmul and the gate."""
        factors = weights if self.weigh_input else None
        self.w1.forward_gated(ctx, x, hidden, self.activation, projected, factors)

    def gate_backward(
        self,
        ctx: Context,
        hidden: TensorSpec,
        projected: TensorSpec,
        of_projected: Rows,
        of_weights: TensorSpec,
    ) -> None:
        """`hidden` holds the gradient of the gate's result, and is left with the second matmul's input."""
        ctx.launch(
            kernels.gate_slots_backward,
            **self.gate_arguments(ctx, of_projected.order),
            hidden=hidden,
            projected=projected,
            weights=contiguous(ctx, self.weights),
            grad_projected=of_projected.matrix,
            grad_weights=of_weights,
            WEIGH_INPUT=self.weigh_input,
            INDEX=ctx.index_type(projected),
        )

    def gate_arguments(self, ctx: Context, order: Sorted) -> dict[str, Any]:
        # The largest power of two that divides a usual width leaves no lane idle.
        inner, slots = self.inner, self.ids.numel
        rows, cols = row_tile(slots, inner if inner % 64 else inner & -inner, ctx.target)
        return {
            "programs": ceil_div(slots, rows),
            "places": order.places,
            "slots": slots,
            "width": inner,
            "ROWS": rows,
            "COLS": cols,
            "ACTIVATION": self.activation,
        }

    def _sort(self, ctx: Context) -> Sorted:
        return sort_slots(ctx, self.ids, self.expert_map, self.w2.values.shape[0])
