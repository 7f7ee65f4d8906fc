"""How the experts' weights are stored and multiplied, and the gradients that follow from that."""

from dataclasses import dataclass
from typing import Any

import torch

from flag_gems.ops.gemm import grouped_ops
from flag_gems.ops.moe import kernels
from flag_gems.ops.moe.slots import Rows
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec, describable
from flag_gems.templates.gemm import has_whole_lines
from flag_gems.templates.gemm_tiles import GemmVariant

_SIDE_THAT_REPAYS_A_COPY = 512
"""Of a weight's gradient. An H100 computed one at 299 TFLOP/s from gathered rows, and 620 through TMA."""


@dataclass(frozen=True)
class Format:
    """The three grouped matmuls of x @ values[expert]^T. Each writes `out`."""

    values: TensorSpec
    """(experts, outputs, inputs)."""

    def check(self, ctx: Context, dtype: torch.dtype) -> None:
        """Declines unless it can multiply rows of this dtype."""
        raise NotImplementedError

    def forward(self, ctx: Context, x: Rows, out: TensorSpec) -> None:
        raise NotImplementedError

    def forward_gated(
        self,
        ctx: Context,
        x: Rows,
        out: TensorSpec,
        activation: str,
        projected: TensorSpec | None,
        weights: TensorSpec | None,
    ) -> None:
        """activation(gate) * up, of the two halves of `forward`, which `projected` receives if given.

        Each slot's weight, if given, scales both halves first.
        """
        raise NotImplementedError

    def grad_input(self, ctx: Context, grad: Rows, out: TensorSpec) -> None:
        raise NotImplementedError

    def grad_weight(self, ctx: Context, grad: Rows, x: Rows, out: TensorSpec) -> None:
        """At most one of `grad` and `x` has picks."""
        raise NotImplementedError


class Dense(Format):
    """Floats."""

    def check(self, ctx: Context, dtype: torch.dtype) -> None:
        require(self.values.dtype == dtype, "dtypes differ")

    def forward(self, ctx: Context, x: Rows, out: TensorSpec) -> None:
        _multiply(ctx, x, self.values.transpose(1, 2), out)

    def forward_gated(
        self,
        ctx: Context,
        x: Rows,
        out: TensorSpec,
        activation: str,
        projected: TensorSpec | None,
        weights: TensorSpec | None,
    ) -> None:
        w, inner = self.values, out.shape[1]
        gate, up = (w.narrow(1, start, inner).transpose(1, 2) for start in (0, inner))
        may_copy = bool(x.copy) and not weights and describable(w)
        variant = grouped_ops.row_variant(ctx, x.matrix, gate, out, x.picks, up, may_copy)
        if x.copy and variant.persistent:
            kernel, x = kernels.project_listed_tiles, x.copy()
            arguments = grouped_ops.listed_arguments(ctx, variant, x.matrix, gate, out, x.order.ends)
            arguments |= _paired(ctx, variant, w, projected)
        else:
            kernel, ends = kernels.project_tokens, x.order.ends
            arguments = grouped_ops.row_arguments(ctx, variant, x.matrix, gate, out, ends, x.picks, up)
            arguments |= {"weights": weights, "slot_at": x.order.slot_at}
        arguments["INDEX"] = ctx.index_type(x.matrix, w, out, projected)
        ctx.launch(kernel, **arguments, projected=projected, ACTIVATION=activation)

    def grad_input(self, ctx: Context, grad: Rows, out: TensorSpec) -> None:
        _multiply(ctx, grad, self.values, out)

    def grad_weight(self, ctx: Context, grad: Rows, x: Rows, out: TensorSpec) -> None:
        is_described = ctx.target.descriptors and all(map(has_whole_lines, (grad.matrix, x.matrix, out)))
        if is_described and out.dtype.itemsize == 2 and min(out.shape[1:]) >= _SIDE_THAT_REPAYS_A_COPY:
            grad, x = (rows.copy() if rows.copy else rows for rows in (grad, x))
        if grad.picks:  # Only the second operand can be gathered.
            grad, x, out = x, grad, out.transpose(1, 2)
        grouped_ops.multiply_depth_groups(
            ctx, grad.matrix.transpose(0, 1), x.matrix, out, x.order.ends, x.picks
        )


def _multiply(ctx: Context, x: Rows, matrices: TensorSpec, out: TensorSpec) -> None:
    variant = grouped_ops.row_variant(ctx, x.matrix, matrices, out, x.picks, may_copy=bool(x.copy))
    x = x.copy() if x.copy and variant.persistent else x
    grouped_ops.multiply_row_groups(ctx, x.matrix, matrices, out, x.order.ends, x.picks, variant)


def _paired(
    ctx: Context, variant: GemmVariant, w: TensorSpec, projected: TensorSpec | None
) -> dict[str, Any]:
    """Descriptors of the gate's and the up projection's weights together, and of each one's results."""
    (experts, outputs, width), (of_expert, of_row, _) = w.shape, w.strides
    inner, tile = outputs // 2, (variant.block_m, variant.block_n)
    pairs = w.view((experts, 2, inner, width), (of_expert, inner * of_row, of_row, 1))
    return {"pairs": ctx.descriptor(pairs, (1, 2, variant.block_n, variant.block_k))} | {
        name: projected and ctx.descriptor(projected.narrow(1, start, inner), tile, ragged=True)
        for name, start in (("gate_rows", 0), ("up_rows", inner))
    }
