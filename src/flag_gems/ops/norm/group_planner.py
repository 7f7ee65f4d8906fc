from collections.abc import Sequence

from flag_gems.ops.layout.formats import suggested_order
from flag_gems.ops.layout.planner import contiguous
from flag_gems.ops.mapping.planner import fill
from flag_gems.ops.norm import channel_cases as cases
from flag_gems.ops.norm.channels import Channels
from flag_gems.ops.norm.parameters import flat, parameter_dtype, require_per_channel
from flag_gems.ops.reduce.planner import sum_into
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.scalars import Scalar
from flag_gems.runtime.specs import TensorSpec


@declare("native_group_norm", aten=("native_group_norm",), runtime_scalars=("eps",), cases=cases.group_norm)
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


@declare("native_group_norm_backward", aten=("native_group_norm_backward",), cases=cases.group_norm_backward)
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
