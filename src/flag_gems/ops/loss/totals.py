"""ATen's `reduction` argument, and the steps that losses share to reach a total."""

from flag_gems.ops.layout.planner import contiguous
from flag_gems.ops.loss import total_kernels
from flag_gems.ops.tile.sizes import power_of_two
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec

NONE, MEAN, SUM = range(3)
REDUCTIONS = {"none": NONE, "mean": MEAN, "sum": SUM}


def require_reduction(reduction: int) -> None:
    require(reduction in (NONE, MEAN, SUM), "the reduction is unknown")


def flattened(ctx: Context, x: TensorSpec) -> TensorSpec:
    """In one dimension, for a kernel that takes a single stride: a view if there is one, else a copy."""
    line = x.coalesced() if x.coalesced().ndim <= 1 else contiguous(ctx, x).coalesced()
    return line.view((x.numel,), line.strides[-1:] or (0,))


def add_up(
    ctx: Context,
    reduction: int,
    losses: TensorSpec,
    loss: TensorSpec,
    *,
    divisor: int = 0,
    weights: TensorSpec | None = None,
    total_weight: TensorSpec | None = None,
) -> None:
    most = ctx.target.max_block // 4
    ctx.launch(
        total_kernels.add_up,
        1,
        warps=8,
        losses=losses,
        weights=weights,
        loss=loss,
        total_weight=total_weight,
        count=losses.numel,
        divisor=divisor,
        MEAN=reduction == MEAN,
        BLOCK=power_of_two(losses.numel, most=most) if ctx.target.tiles == "interpreter" else most,
    )
