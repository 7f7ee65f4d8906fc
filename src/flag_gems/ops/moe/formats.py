"""How the experts' weights are stored and multiplied, and the gradients that follow from that."""

from dataclasses import dataclass

import torch

from flag_gems.ops.gemm.grouped_ops import multiply_depth_groups, multiply_row_groups, row_groups
from flag_gems.ops.moe import kernels
from flag_gems.ops.moe.slots import Rows
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec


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
        multiply_row_groups(ctx, x.matrix, self.values.transpose(1, 2), out, x.order.ends, x.picks)

    def forward_gated(
        self,
        ctx: Context,
        x: Rows,
        out: TensorSpec,
        activation: str,
        projected: TensorSpec | None,
        weights: TensorSpec | None,
    ) -> None:
        inner = out.shape[1]
        gate, up = (self.values.narrow(1, start, inner).transpose(1, 2) for start in (0, inner))
        arguments = row_groups(ctx, x.matrix, gate, out, x.order.ends, x.picks, up)
        ctx.launch(
            kernels.project_tokens,
            **arguments | {"INDEX": ctx.index_type(x.matrix, self.values, out, projected)},
            projected=projected,
            weights=weights,
            slot_at=x.order.slot_at,
            ACTIVATION=activation,
        )

    def grad_input(self, ctx: Context, grad: Rows, out: TensorSpec) -> None:
        multiply_row_groups(ctx, grad.matrix, self.values, out, grad.order.ends, grad.picks)

    def grad_weight(self, ctx: Context, grad: Rows, x: Rows, out: TensorSpec) -> None:
        if grad.picks:  # Only the second operand can be gathered.
            grad, x, out = x, grad, out.transpose(1, 2)
        multiply_depth_groups(ctx, grad.matrix.transpose(0, 1), x.matrix, out, x.order.ends, x.picks)
