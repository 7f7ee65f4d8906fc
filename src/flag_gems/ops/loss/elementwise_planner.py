"""Losses with a term for each element. A mean or a sum reads the inputs once and stores no terms."""

from collections.abc import Sequence
from typing import Any

import torch

from flag_gems.ops.layout.formats import elementwise_strides, preserved_strides
from flag_gems.ops.loss import cases
from flag_gems.ops.loss import elementwise_kernels as kernels
from flag_gems.ops.loss.totals import MEAN, NONE, add_up, flattened, require_reduction
from flag_gems.ops.mapping.operands import As, Inside
from flag_gems.ops.mapping.planner import map_elements
from flag_gems.ops.pointwise.promotion import result_type
from flag_gems.ops.pointwise.template import broadcast_shape, require_elementwise_writable
from flag_gems.ops.tile.dtypes import math_dtype, triton_dtype
from flag_gems.ops.tile.sizes import ALL_DTYPES, ALL_FLOATS, ceil_div, power_of_two
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.scalars import Scalar, within
from flag_gems.runtime.specs import TensorSpec, equals
from flag_gems.runtime.triton_adapter.hooks import bind_hooks


@declare("mse_loss", aten=("mse_loss", "mse_loss.out"), cases=cases.elementwise)
def mse_loss(ctx: Context, x: TensorSpec, target: TensorSpec, reduction: int = MEAN) -> TensorSpec:
    return _distance(ctx, kernels.squared_error, x, target, reduction)


@declare(
    "smooth_l1_loss",
    aten=("smooth_l1_loss", "smooth_l1_loss.out"),
    runtime_scalars=("beta",),
    cases=cases.elementwise,
)
def smooth_l1_loss(
    ctx: Context, x: TensorSpec, target: TensorSpec, reduction: int = MEAN, beta: Scalar = 1.0
) -> TensorSpec:
    require(within(beta, 0), "beta is negative")
    return _distance(ctx, kernels.smooth_l1, x, target, reduction, beta)


@declare(
    "binary_cross_entropy", aten=("binary_cross_entropy", "binary_cross_entropy.out"), cases=cases.elementwise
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
    cases=cases.mse_loss_backward,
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
    cases=cases.smooth_l1_loss_backward,
)
def smooth_l1_loss_backward(
    ctx: Context, grad: TensorSpec, x: TensorSpec, target: TensorSpec, reduction: int, beta: Scalar
) -> TensorSpec:
    require(within(beta, 0) and not equals(beta, 0), "beta is not positive, where PyTorch's kernels differ")
    return _distance_gradient(ctx, kernels.smooth_l1_gradient, grad, x, target, reduction, beta)


@declare(
    "binary_cross_entropy_backward",
    aten=("binary_cross_entropy_backward", "binary_cross_entropy_backward.grad_input"),
    cases=cases.binary_cross_entropy_backward,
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
    block = power_of_two(x.numel, most=block * 16) if ctx.target.tiles == "interpreter" else block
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
