"""ATen's average, adaptive and max pooling, and `col2im`."""

import math
from collections.abc import Sequence

import torch

from flag_gems.ops.image import kernels, workloads
from flag_gems.ops.image.windows import (
    Windows,
    adaptive_windows,
    declare_table,
    each_axis,
    map_planes,
    planes,
    sliding_windows,
)
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Planner
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.conventions import in_3d, is_channels_last, split_dim, suggested_order
from flag_gems.templates.gemm import sum_dtype
from flag_gems.templates.mapping import As, Constant
from flag_gems.templates.sizes import ALL_FLOATS, NUMERIC

Ints = Sequence[int]
Axes = tuple[Windows, ...]

_AVERAGED = ("size", "count", "taps", "stride", "padding")
_SLID = ("taps", "stride", "padding", "dilation")
_LARGE_WINDOW = 256


def avg_pool(rank: int) -> Planner:
    def plan(
        ctx: Context,
        x: TensorSpec,
        kernel_size: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> TensorSpec:
        axes = _pooled(x, rank, kernel_size, stride, padding, (1,), ceil_mode)
        require(
            rank == 2 or all(axis.taps <= axis.size for axis in axes), "the window is larger than the input"
        )
        return _average(ctx, x, axes, "padded" if count_include_pad else "clipped", divisor_override)

    return plan


def avg_pool2d_backward(
    ctx: Context,
    grad: TensorSpec,
    x: TensorSpec,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> TensorSpec:
    axes = _pooled(x, 2, kernel_size, stride, padding, (1,), ceil_mode)
    return _average_backward(
        ctx, grad, x, axes, "padded" if count_include_pad else "clipped", divisor_override
    )


def adaptive_avg_pool(rank: int) -> Planner:
    def plan(ctx: Context, x: TensorSpec, output_size: Ints) -> TensorSpec:
        return _average(ctx, x, *_adapted(ctx, x, rank, output_size))

    return plan


def adaptive_avg_pool2d_backward(ctx: Context, grad: TensorSpec, x: TensorSpec) -> TensorSpec:
    require(all(grad.shape[1:]), "a dimension other than the batch is empty")
    return _average_backward(ctx, grad, x, *_adapted(ctx, x, 2, grad.shape[-2:]))


def max_pool(rank: int) -> Planner:
    def plan(
        ctx: Context,
        x: TensorSpec,
        kernel_size: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        dilation: Ints = (1,),
        ceil_mode: bool = False,
    ) -> tuple[TensorSpec, TensorSpec]:
        axes, order = _pooled(x, rank, kernel_size, stride, padding, dilation, ceil_mode), _order(x, rank)
        if (rank, x.ndim) == (3, 4) and not x.contiguous and is_channels_last(x.unsqueeze(0)):
            order = (1, 2, 3, 0)
        return _maximum(ctx, x, axes, order)

    return plan


def max_pool2d_backward(
    ctx: Context,
    grad: TensorSpec,
    x: TensorSpec,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    indices: TensorSpec,
) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, x)
    axes = _pooled(x, 2, kernel_size, stride, padding, dilation, ceil_mode)
    require(
        indices.dtype == torch.int64 and indices.shape == grad.shape, "the indices do not match the gradient"
    )
    out = _input_gradient(ctx, grad, x, axes)
    sources = (*planes(grad, 2), *planes(indices, 2), As(0, sum_dtype(x.dtype)))
    map_planes(
        ctx,
        kernels.maximum_backward,
        [out],
        2,
        *sources,
        x.shape[-1],
        *each_axis(axes, "count", *_SLID, "overlap"),
    )
    return out


def col2im(
    ctx: Context,
    columns: TensorSpec,
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints,
    padding: Ints,
    stride: Ints,
) -> TensorSpec:
    ctx.require_dtypes((*ALL_FLOATS, torch.bool), columns)
    lists = (output_size, kernel_size, dilation, padding, stride)
    require(all(len(values) == 2 for values in lists), "a list has the wrong length")
    require(columns.ndim in (2, 3) and all(columns.shape[-2:]), "expected a matrix or a batch of them")
    require(min(output_size) > 0, "the output would be empty")
    down, across = axes = sliding_windows(output_size, kernel_size, stride, padding, dilation)
    *batch, values, windows = columns.shape
    channels, spare = divmod(values, down.taps * across.taps)
    require(not spare and windows == down.count * across.count, "the columns do not match the windows")

    out = ctx.empty((*batch, channels, *output_size), columns.dtype)
    blocks = split_dim(columns, len(batch) + 1, down.count, across.count)
    blocks = split_dim(blocks, len(batch), channels, down.taps * across.taps)
    blocks = split_dim(blocks, len(batch) + 1, down.taps, across.taps)
    source = (*planes(blocks, 4, out_rank=2), As(0, sum_dtype(out.dtype)))
    map_planes(ctx, kernels.fold, [out], 2, *source, *each_axis(axes, "count", *_SLID, "overlap"))
    return out


def _require_image(x: TensorSpec, rank: int) -> None:
    require(x.ndim in (rank + 1, rank + 2), f"expected channels of {rank} dimensions, or a batch of them")


def _pooled(
    x: TensorSpec, rank: int, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Axes:
    _require_image(x, rank)
    require(all(x.shape[-rank - 1 :]), "a dimension other than the batch is empty")
    axes = sliding_windows(x.shape[-rank:], kernel_size, stride or kernel_size, padding, dilation, ceil_mode)
    require(all(axis.padding <= axis.taps // 2 for axis in axes), "the padding is over half the window")
    return axes


def _adapted(ctx: Context, x: TensorSpec, rank: int, counts: Ints) -> tuple[Axes, str]:
    ctx.require_dtypes(ALL_FLOATS, x)
    _require_image(x, rank)
    require(len(counts) == rank and min(counts) >= 0, "the output size is not valid")
    require(all(x.shape[1:]), "a dimension other than the batch is empty")
    axes = tuple(map(adaptive_windows, x.shape[-rank:], counts))
    is_wide = any((axis.size + 1) * (axis.count + 1) >= INT32_LIMIT for axis in axes)
    return axes, "adaptive_wide" if is_wide else "adaptive"


def _order(x: TensorSpec, rank: int) -> tuple[int, ...] | None:
    return suggested_order(x) if x.ndim == rank + 2 else None


def _pooled_shape(x: TensorSpec, axes: Axes) -> tuple[int, ...]:
    return (*x.shape[: -len(axes)], *each_axis(axes, "count"))


def _in_3d(ctx: Context, x: TensorSpec, axes: Axes) -> tuple[TensorSpec, Axes]:
    if math.prod(each_axis(axes, "taps")) > _LARGE_WINDOW:
        ctx.why_slower = "one lane walks the whole of a large window"
    return in_3d(x, len(axes)), (Windows(),) * (3 - len(axes)) + axes


def _require_averageable(ctx: Context, x: TensorSpec, divisor: int | None) -> None:
    ctx.require_dtypes((*ALL_FLOATS, torch.int64) if ctx.conditions.on_cpu else ALL_FLOATS, x)
    require(divisor != 0, "the divisor is zero")


def _average(ctx: Context, x: TensorSpec, axes: Axes, kind: str, divisor: int | None = None) -> TensorSpec:
    _require_averageable(ctx, x, divisor)
    rank = len(axes)
    out = ctx.empty(_pooled_shape(x, axes), x.dtype, _order(x, 2) if rank == 2 else None)
    x, axes = _in_3d(ctx, x, axes)
    operands = (
        *planes(x, 3),
        As(0, sum_dtype(x.dtype)),
        divisor,
        *each_axis(axes, *_AVERAGED),
        Constant(kind),
    )
    map_planes(ctx, kernels.average, [in_3d(out, rank)], 3, *operands)
    return out


def _average_backward(
    ctx: Context, grad: TensorSpec, x: TensorSpec, axes: Axes, kind: str, divisor: int | None = None
) -> TensorSpec:
    _require_averageable(ctx, x, divisor)
    out = _input_gradient(ctx, grad, x, axes)
    operands = (*planes(grad, 2), As(0, sum_dtype(x.dtype)), divisor, *each_axis(axes, *_AVERAGED, "overlap"))
    map_planes(ctx, kernels.average_backward, [out], 2, *operands, Constant(kind))
    return out


def _input_gradient(ctx: Context, grad: TensorSpec, x: TensorSpec, axes: Axes) -> TensorSpec:
    require(grad.dtype == x.dtype, "dtypes differ")
    require(grad.shape == _pooled_shape(x, axes), "the gradient has the wrong shape")
    return ctx.empty(x.shape, x.dtype, _order(x, 2))


def _maximum(ctx: Context, x: TensorSpec, axes: Axes, order: Ints | None) -> tuple[TensorSpec, TensorSpec]:
    ctx.require_dtypes(NUMERIC if ctx.conditions.on_cpu else ALL_FLOATS, x)
    rank = len(axes)
    require(math.prod(x.shape[-rank:]) < max(INT32_LIMIT, x.span + 1), "a broadcast plane is too large")
    values, indices = (ctx.empty(_pooled_shape(x, axes), dtype, order) for dtype in (x.dtype, torch.int64))
    x, axes = _in_3d(ctx, x, axes)
    lowest = As(-math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min, sum_dtype(x.dtype))
    outputs = [in_3d(values, rank), in_3d(indices, rank)]
    map_planes(ctx, kernels.maximum, outputs, 3, *planes(x, 3), lowest, *each_axis(axes, "size", *_SLID))
    return values, indices


declare_table(
    {
        "avg_pool2d.out": (avg_pool(2), workloads.avg_pool2d),
        "avg_pool3d.out": (avg_pool(3), workloads.avg_pool3d),
        "avg_pool2d_backward.grad_input": (avg_pool2d_backward, workloads.avg_pool2d_backward),
        "_adaptive_avg_pool2d": (adaptive_avg_pool(2), workloads.adaptive_avg_pool2d),
        "_adaptive_avg_pool3d": (adaptive_avg_pool(3), workloads.adaptive_avg_pool3d),
        "_adaptive_avg_pool2d_backward": (
            adaptive_avg_pool2d_backward,
            workloads.adaptive_avg_pool2d_backward,
        ),
        "max_pool2d_with_indices.out": (max_pool(2), workloads.max_pool2d),
        "max_pool3d_with_indices.out": (max_pool(3), workloads.max_pool3d),
        "max_pool2d_with_indices_backward.grad_input": (max_pool2d_backward, workloads.max_pool2d_backward),
        "col2im.out": (col2im, workloads.col2im),
    }
)
