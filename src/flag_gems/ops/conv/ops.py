"""ATen's convolution and its gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from flag_gems.ops.conv import launches, workloads
from flag_gems.ops.conv.launches import Axis, Correlation, grouped
from flag_gems.ops.reduce.ops import sum_into
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.conventions import channels_last_order, per_axis, split_dim, suggested_order
from flag_gems.templates.mapping import fill
from flag_gems.templates.sizes import ALL_FLOATS, NUMERIC

_WEAKNESS = "the vendor's library has tuned convolutions"


@dataclass(frozen=True)
class _Layer:
    axes: tuple[Axis, ...]
    transposed: bool
    groups: int
    output_shape: tuple[int, ...]

    def correlation(self, x: TensorSpec, weight: TensorSpec, y: TensorSpec) -> Correlation:
        """A transposed layer is the adjoint of the correlation from its output to its input."""
        source, result = (grouped(image, 1, self.groups) for image in ((y, x) if self.transposed else (x, y)))
        axes = (Axis(),) * (3 - len(self.axes)) + self.axes
        return Correlation(source, grouped(weight, 0, self.groups), result, axes)


@declare("convolution", aten=("convolution",), heavy=False, cases=workloads.convolution)
def convolution(
    ctx: Context,
    x: TensorSpec,
    weight: TensorSpec,
    bias: TensorSpec | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> TensorSpec:
    layer = _layer(x, weight, stride, padding, dilation, transposed, output_padding, groups)
    ctx.require_dtypes(_forward_dtypes(ctx, layer), x)
    require(bias is None or bias.dtype == x.dtype, "dtypes differ")
    require(bias is None or bias.shape == layer.output_shape[1:2], "the bias has the wrong shape")
    y = ctx.empty(layer.output_shape, x.dtype, _order(ctx, x, weight))
    if y.numel:
        job = layer.correlation(x, weight, y)
        if bias is not None:
            bias = split_dim(
                bias.view((*bias.shape, 1, 1, 1), (*bias.strides, 0, 0, 0)), 0, groups, y.shape[1] // groups
            )
        (launches.correlate_back if transposed else launches.correlate)(ctx, job, bias)
        ctx.flops += 2 * job.positions * weight.numel
    ctx.why_slower = _WEAKNESS
    return y


@declare(
    "convolution_backward", aten=("convolution_backward",), heavy=False, cases=workloads.convolution_backward
)
def convolution_backward(
    ctx: Context,
    grad: TensorSpec,
    x: TensorSpec,
    weight: TensorSpec,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[TensorSpec | None, ...]:
    layer = _layer(x, weight, stride, padding, dilation, transposed, output_padding, groups)
    ctx.require_dtypes(ALL_FLOATS, x)
    require(grad.dtype == x.dtype, "dtypes differ")
    require(grad.shape == layer.output_shape, "the gradient has the wrong shape")
    order = _order(ctx, x, weight)
    grad_x = ctx.empty(x.shape, x.dtype, order) if output_mask[0] else None
    grad_weight = ctx.empty(weight.shape, x.dtype, order) if output_mask[1] else None
    grad_bias = ctx.empty(grad.shape[1:2], x.dtype) if output_mask[2] else None
    ctx.why_slower = _WEAKNESS
    if not grad.numel:
        return tuple(result and fill(ctx, result, 0) for result in (grad_x, grad_weight, grad_bias))

    job = layer.correlation(x, weight, grad)
    ctx.flops += 2 * job.positions * weight.numel * sum(output_mask[:2])
    if grad_x:
        back = launches.correlate if transposed else launches.correlate_back
        back(ctx, layer.correlation(grad_x, weight, grad), None)
    if grad_weight:
        launches.weight_gradient(ctx, layer.correlation(x, grad_weight, grad))
    if grad_bias:
        kept = grad_bias.view((1, *grad_bias.shape, *[1] * (x.ndim - 2)), (0, 1, *[0] * (x.ndim - 2)))
        sum_into(ctx, grad, (0, *range(2, x.ndim)), kept)
    return grad_x, grad_weight, grad_bias


def _layer(
    x: TensorSpec,
    weight: TensorSpec,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> _Layer:
    require(
        x.ndim == weight.ndim and x.ndim in (3, 4, 5), "input and weight must both have 3 to 5 dimensions"
    )
    require(x.dtype == weight.dtype, "dtypes differ")
    stride, padding, dilation, extra = (
        per_axis(values, x.ndim - 2) for values in (stride, padding, dilation, output_padding)
    )
    require(min(*stride, *dilation, groups) > 0 <= min(*padding, *extra), "a parameter is out of range")
    require(weight.numel and math.prod(x.shape[1:]), "a dimension other than the batch is empty")
    require(weight.shape[0] % groups == 0, "the groups do not divide the channels")
    channels = weight.shape[0], weight.shape[1] * groups
    inputs, outputs = channels if transposed else reversed(channels)
    require(x.shape[1] == inputs, "input and weight have different channels")

    axes = tuple(map(Axis, stride, (-pad for pad in padding), dilation))
    counts = []
    for axis, size, taps, more in zip(axes, x.shape[2:], weight.shape[2:], extra, strict=True):
        if transposed:
            require(more < max(axis.stride, axis.dilation), "the output padding is too large")
            counts.append((size - 1) * axis.stride + 2 * axis.start + (taps - 1) * axis.dilation + 1 + more)
        else:
            counts.append(axis.positions(size, taps))
        require(max(size, counts[-1]) - 2 * axis.start < INT32_LIMIT, "an axis is too long")
    require(min(counts) > 0, "the output would be empty")
    return _Layer(axes, transposed, groups, (x.shape[0], outputs, *counts))


def _forward_dtypes(ctx: Context, layer: _Layer) -> tuple[torch.dtype, ...]:
    if not ctx.conditions.on_cpu:
        return ALL_FLOATS
    is_simple = not layer.transposed and all(axis.dilation == 1 for axis in layer.axes)
    return NUMERIC if is_simple else (*ALL_FLOATS, torch.int64)


def _order(ctx: Context, x: TensorSpec, weight: TensorSpec) -> tuple[int, ...] | None:
    """Channels last if either operand is, in the dtypes for which PyTorch has such a kernel."""
    order = channels_last_order(x.ndim)
    offered = (x.ndim == 4 or x.dtype == torch.float32) if ctx.conditions.on_cpu else x.dtype != torch.float64
    return order if x.numel and offered and order in map(suggested_order, (x, weight)) else None
