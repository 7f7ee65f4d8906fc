"""The negative log-likelihood of a class: the second half of ATen's cross-entropy."""

import torch

from flag_gems.ops.layout.planner import contiguous
from flag_gems.ops.loss import cases, class_kernels
from flag_gems.ops.loss.totals import MEAN, NONE, add_up, require_reduction
from flag_gems.ops.mapping.operands import Addresses, As, Inside
from flag_gems.ops.mapping.planner import fill, map_elements, zeros
from flag_gems.ops.tile.dtypes import math_dtype, triton_dtype
from flag_gems.ops.tile.sizes import ALL_FLOATS, ceil_div, power_of_two
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec


@declare("nll_loss_forward", aten=("nll_loss_forward", "nll_loss_forward.output"), cases=cases.nll_loss)
def nll_loss_forward(
    ctx: Context,
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None,
    reduction: int,
    ignore_index: int,
) -> tuple[TensorSpec, TensorSpec]:
    matrix, labels = _checked(ctx, x, target, weight, reduction)
    (rows, classes), real = matrix.shape, math_dtype(x.dtype)
    per_row = reduction == NONE and x.ndim == 2
    loss, total_weight = ctx.empty((rows,) if per_row else (), x.dtype), ctx.empty((), x.dtype)
    # Each row costs a trip to memory of its own, so small tiles spread those over the chip.
    tile = power_of_two(rows, most=ctx.target.max_block) if ctx.target.tiles == "interpreter" else 128
    programs = ceil_div(rows, tile)
    losses, weights = (
        (loss, None) if per_row else (ctx.empty((programs,), real), ctx.empty((programs,), real))
    )
    ctx.launch(
        class_kernels.nll_loss,
        programs,
        checks_indices=True,
        **strided("x", matrix, "row", "col"),
        **strided("target", labels, "row"),
        weight=weight and contiguous(ctx, weight),
        losses=losses,
        weights=weights,
        rows=rows,
        classes=classes,
        ignore_index=ignore_index,
        ROWS=tile,
        REAL=triton_dtype(real),
        INDEX=ctx.index_type(x, target),
    )
    if per_row:
        return loss, fill(ctx, total_weight, 0)
    add_up(ctx, reduction, losses, loss, weights=weights, total_weight=total_weight)
    return loss, total_weight


@declare(
    "nll_loss_backward",
    aten=("nll_loss_backward", "nll_loss_backward.grad_input"),
    cases=cases.nll_loss_backward,
)
def nll_loss_backward(
    ctx: Context,
    grad: TensorSpec,
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None,
    reduction: int,
    ignore_index: int,
    total_weight: TensorSpec,
) -> TensorSpec:
    matrix, labels = _checked(ctx, x, target, weight, reduction)
    (rows, classes), real = matrix.shape, math_dtype(x.dtype)
    shapes = [(rows,)] if reduction == NONE and x.ndim == 2 else [(), (1,)]
    require(grad.shape in shapes and total_weight.numel == 1, "the gradient does not match the loss")
    require(grad.dtype == total_weight.dtype == x.dtype, "dtypes differ")
    grad_x = zeros(ctx, x.shape, x.dtype)
    map_elements(
        ctx,
        class_kernels.nll_gradient,
        [],
        Addresses(grad_x, (classes,)),
        As(grad, real),
        labels,
        weight and Addresses(contiguous(ctx, weight), (0,)),
        As(total_weight.view((), ()), real) if reduction == MEAN else None,
        As(classes, torch.int64),
        As(ignore_index, torch.int64),
        Inside(),
        shape=(rows,),
        cost=4,
        checks_indices=True,
    )
    return grad_x


def _checked(
    ctx: Context, x: TensorSpec, target: TensorSpec, weight: TensorSpec | None, reduction: int
) -> tuple[TensorSpec, TensorSpec]:
    """x as (rows, classes), and the target as (rows,)."""
    ctx.require_dtypes(ALL_FLOATS, x)
    ctx.require_dtypes((torch.int64, torch.uint8), target)
    require_reduction(reduction)
    require(x.ndim in (1, 2), "the input must have 1 or 2 dimensions")
    matrix = x if x.ndim == 2 else x.unsqueeze(0)
    labels = target.unsqueeze(0) if x.ndim == 1 and not target.ndim else target
    require(labels.shape == matrix.shape[:1] and not target.on_host, "the target does not match the input")
    require(not weight or (weight.shape, weight.dtype) == (x.shape[-1:], x.dtype), "the weight does not fit")
    return matrix, labels
