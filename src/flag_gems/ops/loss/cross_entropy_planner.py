"""Cross-entropy fused with its softmax, and the steps that fuse it with the linear layer before it."""

from typing import Any

import torch

from flag_gems.ops.gemm.epilogue_kernels import scale_and_add
from flag_gems.ops.gemm.template import Epilogue, multiply
from flag_gems.ops.layout.planner import contiguous
from flag_gems.ops.loss import cross_entropy_cases as cases
from flag_gems.ops.loss import cross_entropy_kernels as kernels
from flag_gems.ops.loss import cross_entropy_reference as reference
from flag_gems.ops.loss.totals import NONE, SUM, add_up, flattened, require_reduction
from flag_gems.ops.mapping.operands import As
from flag_gems.ops.mapping.planner import map_elements
from flag_gems.ops.reduce.planner import sum_into
from flag_gems.ops.softmax.rows import Rows, rows_along
from flag_gems.ops.tile.dtypes import math_dtype
from flag_gems.ops.tile.sizes import ALL_FLOATS, FLOATS, INTEGERS, ceil_div
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.scalars import Scalar
from flag_gems.runtime.specs import ALIGNMENT, TensorSpec, equals

_SCALARS = ("smoothing", "softcap", "z_loss", "scale")


@declare(
    "cross_entropy", runtime_scalars=_SCALARS, reference=reference.cross_entropy, cases=cases.cross_entropy
)
def cross_entropy(
    ctx: Context,
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None,
    reduction: int,
    widen: bool,
    ignore_index: int,
    smoothing: Scalar,
    softcap: Scalar,
    z_loss: Scalar,
    scale: Scalar,
) -> tuple[TensorSpec, TensorSpec, TensorSpec | None, TensorSpec]:
    """The loss, in fp32 at least with `widen`; each row's log-sum-exp; the sum of the rows' weights; and what
    rounding took from the log-sum-exp. A `softcap` of 0 is none.
    """
    shared = _arguments(ctx, x, target, weight, ignore_index, smoothing, softcap, z_loss, scale)
    require_reduction(reduction)
    loss = ctx.empty(target.shape if reduction == NONE else (), math_dtype(x.dtype) if widen else x.dtype)
    rows = rows_along(ctx, reference.class_dim(x.ndim), held=1, x=x) if x.numel else None
    return loss, *_forward(ctx, rows, shared, loss, reduction)


@declare(
    "cross_entropy_backward",
    runtime_scalars=_SCALARS,
    reference=reference.cross_entropy_backward,
    cases=cases.cross_entropy_backward,
)
def cross_entropy_backward(
    ctx: Context,
    grad: TensorSpec,
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None,
    lse: TensorSpec,
    total_weight: TensorSpec | None,
    ignore_index: int,
    smoothing: Scalar,
    softcap: Scalar,
    z_loss: Scalar,
    scale: Scalar,
    lse_rest: TensorSpec | None = None,
) -> TensorSpec:
    """The gradient of x. Only a mean passes its `total_weight`."""
    shared = _arguments(ctx, x, target, weight, ignore_index, smoothing, softcap, z_loss, scale)
    real = math_dtype(x.dtype)
    for saved in filter(None, (lse, lse_rest)):
        fits = (saved.shape, saved.dtype, saved.contiguous) == ((target.numel,), real, True)
        require(fits, "lse is not the forward's")
    require(
        not total_weight or (total_weight.shape, total_weight.dtype) == ((), real),
        "total_weight is not the forward's",
    )
    upstream, grad_x = _per_row(ctx, grad, target), ctx.empty(x.shape, x.dtype)
    if x.numel:
        rows = rows_along(ctx, reference.class_dim(x.ndim), held=2, x=x, grad_x=grad_x)
        _backward(ctx, rows, shared, upstream, lse, lse_rest, total_weight)
    return grad_x


@declare(
    "cross_entropy_in_place",
    runtime_scalars=_SCALARS,
    writes=("x",),
    reference=reference.cross_entropy_in_place,
    cases=cases.cross_entropy_in_place,
)
def cross_entropy_in_place(
    ctx: Context,
    x: TensorSpec,
    grad: TensorSpec | None,
    target: TensorSpec,
    weight: TensorSpec | None,
    ignore_index: int,
    smoothing: Scalar,
    softcap: Scalar,
    z_loss: Scalar,
    scale: Scalar,
) -> tuple[TensorSpec, TensorSpec | None]:
    """The sums of the rows' losses and weights. Each row of x becomes its gradient, times its `grad`."""
    shared = _arguments(ctx, x, target, weight, ignore_index, smoothing, softcap, z_loss, scale)
    require(x.ndim == 2, "the logits are not a matrix")
    ctx.require_writable(x, grad, target, weight)
    loss = ctx.empty((), math_dtype(x.dtype))
    rows = rows_along(ctx, 1, held=2, x=x, grad_x=x) if x.numel else None
    lse, total_weight, lse_rest = _forward(ctx, rows, shared, loss, SUM)
    if rows:
        _backward(ctx, rows, shared, grad and _per_row(ctx, grad, target), lse, lse_rest, None)
    return loss, total_weight


@declare(
    "accumulate_product",
    writes=("total",),
    reference=reference.accumulate_product,
    cases=cases.accumulate_product,
)
def accumulate_product(ctx: Context, total: TensorSpec, a: TensorSpec, b: TensorSpec, first: bool) -> None:
    """total += a @ b, in fp32 whatever the operands' dtype. The `first` product does not read `total`."""
    ctx.require_dtypes(FLOATS, a)
    require((b.dtype, total.dtype) == (a.dtype, torch.float32), "dtypes differ")
    fits = a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0] and total.shape == (a.shape[0], b.shape[1])
    require(fits, "shapes do not multiply")
    ctx.require_writable(total, a, b)
    total = total.unsqueeze(0)
    multiply(
        ctx, a.unsqueeze(0), b.unsqueeze(0), total, Epilogue() if first else Epilogue(scale_and_add, total)
    )


@declare("scale_gradient", reference=reference.scale_gradient, cases=cases.scale_gradient)
def scale_gradient(
    ctx: Context, sums: TensorSpec, grad: TensorSpec, total_weight: TensorSpec | None, like: TensorSpec
) -> TensorSpec:
    """sums * grad / total_weight, rounded once to the dtype of `like`."""
    ctx.require_dtypes(ALL_FLOATS, sums, grad, total_weight, like)
    require(not grad.ndim and not (total_weight and total_weight.ndim), "a factor is not a scalar")
    out, real = ctx.empty(sums.shape, like.dtype), math_dtype(like.dtype)
    map_elements(ctx, kernels.scaled_sum, [out], *(x and As(x, real) for x in (sums, grad, total_weight)))
    return out


def _arguments(
    ctx: Context,
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None,
    ignore_index: int,
    *scalars: Scalar,
) -> dict[str, Any]:
    """Checks the call, and returns what both kernels take of it."""
    ctx.require_dtypes(ALL_FLOATS, x, weight)
    ctx.require_dtypes(INTEGERS, target)
    dim, real = reference.class_dim(x.ndim), math_dtype(x.dtype)
    require(
        x.ndim and target.shape == x.shape[:dim] + x.shape[dim + 1 :], "the target does not match the logits"
    )
    require(x.shape[dim], "there are no classes")
    require(not weight or weight.shape == (x.shape[dim],), "the weight does not match the classes")
    arguments: dict[str, Any] = {
        name: None if equals(value, 1 if name == "scale" else 0) else ctx.number(value, real)
        for name, value in zip(_SCALARS, scalars, strict=True)
    }
    smooths = arguments["smoothing"] is not None
    return arguments | {
        **strided("target", flattened(ctx, target), "row"),
        "weight": weight and contiguous(ctx, weight),
        "weight_sum": sum_into(ctx, weight, (0,), ctx.empty((1,), real)) if weight and smooths else None,
        "ignore_index": ignore_index,
        # Contracted, a scaled logit would round otherwise in each place that reads it.
        "contracts": arguments["scale"] is None,
    }


def _per_row(ctx: Context, grad: TensorSpec, target: TensorSpec) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, grad)
    require(grad.shape in ((), target.shape), "the gradient does not match the loss")
    return flattened(ctx, grad.expand(target.shape))


def _forward(
    ctx: Context, rows: Rows | None, shared: dict[str, Any], loss: TensorSpec, reduction: int
) -> tuple[TensorSpec, TensorSpec | None, TensorSpec]:
    real, programs = math_dtype(loss.dtype), rows.tiles if rows else 0
    lse, lse_rest = (ctx.empty(shared["target"].shape, real) for _ in range(2))
    losses, weights = (loss, None) if reduction == NONE else (ctx.empty((programs,), real) for _ in range(2))
    if rows:
        ctx.launch(
            kernels.cross_entropy,
            programs,
            warps=rows.variant.warps,
            checks_indices=True,
            **shared,
            **rows.arguments,
            losses=losses,
            weights=weights,
            lse=lse,
            lse_rest=lse_rest,
            RUNS=_runs(ctx, rows),
        )
    if reduction == NONE:
        return lse, None, lse_rest
    total_weight = ctx.empty((), real)
    add_up(ctx, reduction, losses, loss, weights=weights, total_weight=total_weight)
    return lse, total_weight, lse_rest


def _runs(ctx: Context, rows: Rows) -> int:
    block, x = rows.variant.block, rows.arguments["x"]
    has_threads = ctx.target.tiles not in ("cube", "interpreter")
    streams = has_threads and rows.width > block and rows.arguments["x_col"] == 1
    return max(block * x.dtype.itemsize // ALIGNMENT, 1) if streams else 1


def _backward(
    ctx: Context,
    rows: Rows,
    shared: dict[str, Any],
    grad: TensorSpec | None,
    lse: TensorSpec,
    lse_rest: TensorSpec | None,
    total_weight: TensorSpec | None,
) -> None:
    ctx.launch(
        kernels.cross_entropy_backward,
        rows.tiles * ceil_div(rows.width, rows.variant.block),
        warps=rows.variant.warps,
        **shared,
        **rows.arguments,
        **strided("grad", grad, "row"),
        lse=lse,
        lse_rest=lse_rest,
        total_weight=total_weight,
    )
