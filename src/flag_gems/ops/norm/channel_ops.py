"""Batch norm and group norm."""

from collections.abc import Sequence

import torch

from flag_gems.ops.norm import channel_kernels, workloads
from flag_gems.ops.norm.channels import (
    Channels,
    OptionalPair,
    Pair,
    flat,
    parameter_dtype,
    require_per_channel,
)
from flag_gems.ops.reduce.ops import sum_into
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import Decline, require
from flag_gems.runtime.specs import Scalar, TensorSpec, equals
from flag_gems.templates.conventions import (
    channels_last_order,
    is_channels_last,
    preserved_strides,
    suggested_order,
)
from flag_gems.templates.mapping import As, contiguous, copy, fill, map_elements
from flag_gems.templates.sizes import math_dtype

Results = tuple[TensorSpec, TensorSpec, TensorSpec]


@declare(
    "native_batch_norm",
    aten=(
        "native_batch_norm",
        "native_batch_norm.out",
        "_native_batch_norm_legit",
        "_native_batch_norm_legit.out",
    ),
    runtime_scalars=("momentum", "eps"),
    writes=("running_mean", "running_var"),
    cases=workloads.batch_norm,
)
def batch_norm(
    ctx: Context,
    x: TensorSpec,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    running_mean: TensorSpec | None,
    running_var: TensorSpec | None,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> Results:
    return _forward(ctx, x, weight, bias, (running_mean, running_var), training, momentum, eps)


@declare(
    "native_batch_norm_no_stats",
    aten=("_native_batch_norm_legit.no_stats", "_native_batch_norm_legit.no_stats_out"),
    runtime_scalars=("momentum", "eps"),
    cases=workloads.batch_norm_no_stats,
)
def batch_norm_no_stats(
    ctx: Context,
    x: TensorSpec,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> Results:
    return _forward(ctx, x, weight, bias, (None, None), training, momentum, eps)


@declare(
    "native_batch_norm_backward",
    aten=("native_batch_norm_backward",),
    runtime_scalars=("eps",),
    cases=workloads.batch_norm_backward,
)
def batch_norm_backward(
    ctx: Context,
    grad: TensorSpec,
    x: TensorSpec,
    weight: TensorSpec | None,
    running_mean: TensorSpec | None,
    running_var: TensorSpec | None,
    save_mean: TensorSpec | None,
    save_invstd: TensorSpec | None,
    train: bool,
    eps: Scalar,
    output_mask: Sequence[bool],
) -> tuple[TensorSpec | None, ...]:
    given = (save_mean, save_invstd) if train else (running_mean, running_var)
    dtype = _checked_dtype(ctx, x, (weight, None), given)
    require((grad.shape, grad.dtype) == (x.shape, x.dtype), "the gradient differs from the input")
    require(x.numel, "the batch is empty")
    first, second = _both(given)
    statistics = (contiguous(ctx, first), contiguous(ctx, second)) if train else _fixed(ctx, x, given, eps)
    if not ctx.conditions.on_cpu:
        dtype = weight.dtype if weight else math_dtype(x.dtype)
    grad_x = ctx.empty(x.shape, x.dtype, _order(x)) if output_mask[0] else None
    grad_weight, grad_bias = (
        ctx.empty(x.shape[1:2], dtype) if needed else None for needed in output_mask[1:]
    )

    steps = Channels(ctx, None, x=x, grad=grad, grad_x=grad_x)
    corrections: OptionalPair = (None, None)
    if grad_weight or grad_bias or (train and grad_x):
        corrections = steps.corrections(steps.products(statistics), gradients=(grad_weight, grad_bias))
    if grad_x:
        steps.differentiate(statistics, flat(ctx, weight), corrections if train else (None, None))
    return grad_x, grad_weight, grad_bias


def _forward(
    ctx: Context,
    x: TensorSpec,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    running: OptionalPair,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> Results:
    dtype, on_cpu = _checked_dtype(ctx, x, (weight, bias), running), ctx.conditions.on_cpu
    if on_cpu:
        y = ctx.empty(x.shape, x.dtype, _order(x))
    else:
        y = ctx.empty_strided(x.shape, preserved_strides(x), x.dtype)
    # The kernels take the positions as one dimension.
    result = y if y.view(y.shape[2:], y.strides[2:]).coalesced().ndim <= 1 else ctx.empty(x.shape, x.dtype)
    if training:
        require(x.numel, "the batch is empty")
        require(not (on_cpu and equals(eps, 0)), "eps is 0, where PyTorch's kernels differ")
        if any(running):
            ctx.require_writable(_both(running)[0], running[1], x, weight, bias)
            ctx.require_writable(_both(running)[1], x, weight, bias)
        saved = _statistics(ctx, x.shape[1], dtype if on_cpu else math_dtype(x.dtype))
        steps = Channels(ctx, None, x=x, y=result)
        steps.normalise(steps.moments(saved, eps, running, momentum), weight, bias)
    else:
        statistics = _fixed(ctx, x, running, eps)
        saved = _statistics(ctx, 0, dtype) if on_cpu else statistics
        if x.numel:
            Channels(ctx, None, x=x, y=result).normalise(statistics, weight, bias)
    return y if result is y else copy(ctx, result, y), *saved


def _checked_dtype(
    ctx: Context, x: TensorSpec, affine: OptionalPair, statistics: OptionalPair
) -> torch.dtype:
    """On the CPU, parameters and statistics share a dtype. Elsewhere each pair has its own."""
    require(x.ndim >= 2, "the input has no channels")
    require_per_channel(x.shape[1], *affine, *statistics)
    parameter_dtype(ctx, x, *statistics, may_be_wider=True)
    return parameter_dtype(ctx, x, *affine, *(statistics if ctx.conditions.on_cpu else ()), may_be_wider=True)


def _order(x: TensorSpec) -> Sequence[int] | None:
    if x.contiguous:
        return None
    return channels_last_order(x.ndim) if is_channels_last(x) else suggested_order(x)


def _both(statistics: OptionalPair) -> Pair:
    first, second = statistics
    if first is None or second is None:
        raise Decline("a statistic is missing")
    return first, second


def _statistics(ctx: Context, channels: int, dtype: torch.dtype) -> Pair:
    return ctx.empty((channels,), dtype), ctx.empty((channels,), dtype)


def _fixed(ctx: Context, x: TensorSpec, running: OptionalPair, eps: Scalar) -> Pair:
    """The mean and rstd that the running statistics give."""
    real = math_dtype(x.dtype)
    statistics = _statistics(ctx, x.shape[1], real)
    map_elements(
        ctx,
        channel_kernels.running_statistics,
        statistics,
        *(As(value, real) for value in (*_both(running), eps)),
    )
    return statistics


@declare(
    "native_group_norm", aten=("native_group_norm",), runtime_scalars=("eps",), cases=workloads.group_norm
)
def group_norm(
    ctx: Context,
    x: TensorSpec,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    samples: int,
    channels: int,
    positions: int,
    groups: int,
    eps: Scalar,
) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    _check(x, samples, channels, positions, groups)
    require_per_channel(channels, weight, bias)
    dtype = parameter_dtype(ctx, x, weight, bias, may_be_wider=ctx.conditions.on_cpu)
    y = ctx.empty(x.shape, x.dtype, suggested_order(x))
    saved = ctx.empty((samples, groups), dtype), ctx.empty((samples, groups), dtype)
    if samples:
        steps = Channels(ctx, channels // groups, x=x, y=y)
        steps.normalise(steps.moments(saved, eps), weight, bias)
    return y, *saved


@declare(
    "native_group_norm_backward", aten=("native_group_norm_backward",), cases=workloads.group_norm_backward
)
def group_norm_backward(
    ctx: Context,
    grad: TensorSpec,
    x: TensorSpec,
    mean: TensorSpec,
    rstd: TensorSpec,
    weight: TensorSpec | None,
    samples: int,
    channels: int,
    positions: int,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[TensorSpec | None, ...]:
    _check(x, samples, channels, positions, groups)
    require_per_channel(channels, weight)
    require((grad.shape, grad.dtype) == (x.shape, x.dtype), "the gradient differs from the input")
    require(mean.numel == rstd.numel == samples * groups, "the statistics do not fit")
    dtype = parameter_dtype(ctx, x, mean, rstd, weight, may_be_wider=ctx.conditions.on_cpu)
    grad_x = ctx.empty(x.shape, x.dtype, suggested_order(x)) if output_mask[0] else None
    grad_weight, grad_bias = (ctx.empty((channels,), dtype) if needed else None for needed in output_mask[1:])
    if not samples or not any(output_mask):
        return grad_x, grad_weight and fill(ctx, grad_weight, 0), grad_bias and fill(ctx, grad_bias, 0)

    statistics, weight = (contiguous(ctx, mean), contiguous(ctx, rstd)), flat(ctx, weight)
    steps = Channels(ctx, channels // groups, x=x, grad=grad, grad_x=grad_x)
    products = steps.products(statistics)
    if grad_x:
        steps.differentiate(statistics, weight, steps.corrections(products, weight))
    for partials, out in zip(products, (grad_bias, grad_weight), strict=True):
        if out:
            sum_into(ctx, partials, (0, 2), out.view((1, channels, 1), (0, 1, 0)))
    return grad_x, grad_weight, grad_bias


def _check(x: TensorSpec, samples: int, channels: int, positions: int, groups: int) -> None:
    matches = x.shape[:2] == (samples, channels) and x.numel == samples * channels * positions
    require(matches, "the sizes do not match the input")
    require(groups > 0 and channels % groups == 0, "the groups do not divide the channels")
    require(channels and positions, "the groups are empty")
