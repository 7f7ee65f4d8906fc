"""ATen's losses."""

from collections.abc import Sequence
from typing import Any

import torch

from flag_gems.ops.loss import kernels, workloads
from flag_gems.ops.loss.reductions import MEAN, NONE, SUM
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import Scalar, TensorSpec, equals, within
from flag_gems.runtime.triton_adapter.source import bind_hooks
from flag_gems.templates.conventions import elementwise_strides, preserved_strides, result_type
from flag_gems.templates.elementwise import broadcast_shape, require_elementwise_writable
from flag_gems.templates.mapping import Addresses, As, Inside, contiguous, fill, map_elements, zeros
from flag_gems.templates.sizes import ALL_DTYPES, ALL_FLOATS, ceil_div, math_dtype, power_of_two, triton_dtype

# The steps that losses share to reach a total.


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
        kernels.add_up,
        1,
        warps=8,
        losses=losses,
        weights=weights,
        loss=loss,
        total_weight=total_weight,
        count=losses.numel,
        divisor=divisor,
        MEAN=reduction == MEAN,
        BLOCK=power_of_two(losses.numel, most=most) if ctx.target.sizes_tiles_per_call else most,
    )


# The negative log-likelihood of a class: the second half of ATen's cross-entropy.


@declare("nll_loss_forward", aten=("nll_loss_forward", "nll_loss_forward.output"), cases=workloads.nll_loss)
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
    tile = power_of_two(rows, most=ctx.target.max_block) if ctx.target.sizes_tiles_per_call else 128
    programs = ceil_div(rows, tile)
    losses, weights = (
        (loss, None) if per_row else (ctx.empty((programs,), real), ctx.empty((programs,), real))
    )
    ctx.launch(
        kernels.nll_loss,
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
    cases=workloads.nll_loss_backward,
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
        kernels.nll_gradient,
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


# Losses with a term for each element. A mean or a sum reads the inputs once and stores no terms.


@declare("mse_loss", aten=("mse_loss", "mse_loss.out"), cases=workloads.elementwise)
def mse_loss(ctx: Context, x: TensorSpec, target: TensorSpec, reduction: int = MEAN) -> TensorSpec:
    return _distance(ctx, kernels.squared_error, x, target, reduction)


@declare(
    "smooth_l1_loss",
    aten=("smooth_l1_loss", "smooth_l1_loss.out"),
    runtime_scalars=("beta",),
    cases=workloads.elementwise,
)
def smooth_l1_loss(
    ctx: Context, x: TensorSpec, target: TensorSpec, reduction: int = MEAN, beta: Scalar = 1.0
) -> TensorSpec:
    require(within(beta, 0), "beta is negative")
    return _distance(ctx, kernels.smooth_l1, x, target, reduction, beta)


@declare(
    "binary_cross_entropy",
    aten=("binary_cross_entropy", "binary_cross_entropy.out"),
    cases=workloads.elementwise,
)
def binary_cross_entropy(
    ctx: Context,
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None = None,
    reduction: int = MEAN,
    *,
    out: TensorSpec | None = None,
) -> TensorSpec:
    target = _like_probabilities(ctx, x, target, weight)
    if out is None:
        out = _result(ctx, x.shape, preserved_strides(x), x.dtype, reduction)
    else:
        require(reduction == NONE, "PyTorch keeps the terms in out= before it reduces them")
        _require_out(ctx, out, x, target, weight)
    return _loss(ctx, kernels.binary_cross_entropy, out, x, target, weight, None, reduction)


@declare(
    "mse_loss_backward",
    aten=("mse_loss_backward", "mse_loss_backward.grad_input"),
    cases=workloads.mse_loss_backward,
)
def mse_loss_backward(
    ctx: Context, grad: TensorSpec, x: TensorSpec, target: TensorSpec, reduction: int
) -> TensorSpec:
    require(grad.dtype == x.dtype == target.dtype, "dtypes differ")
    return _distance_gradient(ctx, kernels.squared_error_gradient, grad, x, target, reduction)


@declare(
    "smooth_l1_loss_backward",
    aten=("smooth_l1_loss_backward", "smooth_l1_loss_backward.grad_input"),
    runtime_scalars=("beta",),
    cases=workloads.smooth_l1_loss_backward,
)
def smooth_l1_loss_backward(
    ctx: Context, grad: TensorSpec, x: TensorSpec, target: TensorSpec, reduction: int, beta: Scalar
) -> TensorSpec:
    require(within(beta, 0) and not equals(beta, 0), "beta is not positive, where PyTorch's kernels differ")
    return _distance_gradient(ctx, kernels.smooth_l1_gradient, grad, x, target, reduction, beta)


@declare(
    "binary_cross_entropy_backward",
    aten=("binary_cross_entropy_backward", "binary_cross_entropy_backward.grad_input"),
    cases=workloads.binary_cross_entropy_backward,
)
def binary_cross_entropy_backward(
    ctx: Context,
    grad: TensorSpec,
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None = None,
    reduction: int = MEAN,
    *,
    out: TensorSpec | None = None,
) -> TensorSpec:
    target = _like_probabilities(ctx, x, target, weight)
    grad = _like_probabilities(ctx, x, grad.expand(x.shape) if not grad.ndim else grad, None)
    if out is None:
        out = ctx.empty_strided(x.shape, preserved_strides(x), x.dtype)
    else:
        _require_out(ctx, out, x, target, weight, grad)
    return _gradient(
        ctx, kernels.binary_cross_entropy_gradient, out, grad, x, target, weight, None, reduction
    )


def _promoted(ctx: Context, x: TensorSpec, target: TensorSpec) -> torch.dtype:
    ctx.require_dtypes(ALL_DTYPES, x, target)
    dtype = result_type([x, target], ctx.conditions.default_dtype)
    ctx.require_dtypes(ALL_FLOATS, dtype)
    return dtype


def _like_probabilities(
    ctx: Context, x: TensorSpec, other: TensorSpec, weight: TensorSpec | None
) -> TensorSpec:
    """`other` in x's shape. ATen pairs them up after dropping the dimensions of one element."""
    ctx.require_dtypes(ALL_FLOATS, x)
    ctx.require_dtypes(ALL_DTYPES, weight)
    require(other.dtype == x.dtype, "dtypes differ")
    require(not weight or weight.broadcasts_to(x.shape), "the weight does not broadcast")
    require([n for n in x.shape if n != 1] == [n for n in other.shape if n != 1], "shapes differ")
    steps = (step for size, step in zip(other.shape, other.strides, strict=True) if size != 1)
    return other.view(x.shape, [0 if size == 1 else next(steps) for size in x.shape])


def _require_out(ctx: Context, out: TensorSpec, x: TensorSpec, *others: TensorSpec | None) -> None:
    """ATen's binary cross-entropy never resizes it, not even an empty one."""
    require((out.shape, out.dtype) == (x.shape, x.dtype), "out= is not like the input")
    require_elementwise_writable(ctx, out, x, *filter(None, others))


def _result(
    ctx: Context, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, reduction: int
) -> TensorSpec:
    require_reduction(reduction)
    return ctx.empty_strided(shape, strides, dtype) if reduction == NONE else ctx.empty((), dtype)


def _distance(
    ctx: Context, term: Any, x: TensorSpec, target: TensorSpec, reduction: int, beta: Scalar | None = None
) -> TensorSpec:
    shape = broadcast_shape([x, target])
    out = _result(ctx, shape, elementwise_strides(shape, [x, target]), _promoted(ctx, x, target), reduction)
    return _loss(ctx, term, out, x.expand(shape), target, None, beta, reduction)


def _loss(
    ctx: Context,
    term: Any,
    out: TensorSpec,
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None,
    beta: Scalar | None,
    reduction: int,
) -> TensorSpec:
    """`x` has the shape that the others broadcast to."""
    real, checks = math_dtype(out.dtype), term is kernels.binary_cross_entropy
    if reduction == NONE:
        operands = (None if value is None else As(value, real) for value in (x, target, weight, beta))
        map_elements(ctx, term, [out], *operands, Inside(), checks_indices=checks)
        return out
    flat: dict[str, Any] = {}
    for name, tensor in {"x": x, "target": target, "weight": weight}.items():
        flat |= strided(name, tensor and flattened(ctx, tensor.expand(x.shape).permute(*x.order)), "step")
    block = ctx.target.max_block // 16
    block = power_of_two(x.numel, most=block * 16) if ctx.target.sizes_tiles_per_call else block
    losses = ctx.empty((min(ceil_div(x.numel, block), ctx.target.processors * 16),), real)
    ctx.launch(
        bind_hooks(kernels.sum_terms, term=term),
        losses.numel,
        checks_indices=checks,
        **flat,
        beta=None if beta is None else ctx.number(beta, real),
        losses=losses,
        count=x.numel,
        BLOCK=block,
        REAL=triton_dtype(real),
        INDEX=ctx.index_type(x, target, weight, TensorSpec.dense(x.shape, real)),
    )
    add_up(ctx, reduction, losses, out, divisor=x.numel)
    return out


def _distance_gradient(
    ctx: Context,
    function: Any,
    grad: TensorSpec,
    x: TensorSpec,
    target: TensorSpec,
    reduction: int,
    beta: Scalar | None = None,
) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, x, grad)
    ctx.require_dtypes(ALL_DTYPES, target)
    require(broadcast_shape([grad, x, target]) == x.shape, "the input is broadcast")
    out = ctx.empty(x.shape, x.dtype)
    return _gradient(ctx, function, out, grad, x, target, None, beta, reduction)


def _gradient(
    ctx: Context,
    function: Any,
    out: TensorSpec,
    grad: TensorSpec,
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None,
    beta: Scalar | None,
    reduction: int,
) -> TensorSpec:
    require_reduction(reduction)
    real = math_dtype(_promoted(ctx, x, target))
    share = 1 / max(x.numel, 1) if reduction == MEAN else 1.0
    values = (grad, x, target, weight, beta, share)
    map_elements(ctx, function, [out], *(None if value is None else As(value, real) for value in values))
    return out
