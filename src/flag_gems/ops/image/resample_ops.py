"""ATen's nearest and bilinear resizing, and `grid_sample`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from flag_gems.ops.image import kernels, workloads
from flag_gems.ops.image.windows import declare_table, each_axis, map_planes, planes
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.conventions import is_channels_last, suggested_order
from flag_gems.templates.mapping import As, Constant, Inside, copy, map_elements
from flag_gems.templates.sizes import ALL_FLOATS, math_dtype

# How a resize maps the positions of its result to those of its input, and back.


@dataclass(frozen=True)
class Stretch:
    """One axis, from `size` elements to `count`. Position j lies at `(j + shift) * scale - shift`."""

    size: int
    count: int
    scale: float
    shift: float = 0.0
    reach: int = 0
    """How far past its own element a position reads: 0 for nearest, 1 for linear."""

    @property
    def inverse(self) -> float:
        return 1 / self.scale if self.scale else 0.0

    @property
    def lead(self) -> float:
        """No position before `i * inverse + lead` reads element i."""
        return (self.shift - self.reach) * self.inverse - self.shift - self._margin

    @property
    def readers(self) -> int:
        """From there, how many positions to ask. The last element also has all those that overshoot."""
        usual = math.floor((self.reach + 1) * self.inverse + 2 * self._margin) + 1
        last = self.count - max(math.ceil((self.size - 1) * self.inverse + self.lead - self._margin), 0)
        return min(max(usual, last), self.count)

    @property
    def _margin(self) -> float:
        """More than fp32's rounding can move a position."""
        return (self.size + 2) * self.inverse * 2**-20


def nearest_stretch(size: int, count: int, factor: float | None, round_factor: bool) -> Stretch:
    """With `round_factor`, a result of the same size or of twice the size ignores the factor."""
    return Stretch(
        size, count, _scale(size, count, None if round_factor and count in (size, 2 * size) else factor)
    )


def linear_stretch(size: int, count: int, factor: float | None, align_corners: bool) -> Stretch:
    if align_corners:
        return Stretch(size, count, (size - 1) / (count - 1) if count > 1 else 0.0, reach=1)
    return Stretch(size, count, _scale(size, count, factor), shift=0.5, reach=1)


def _scale(size: int, count: int, factor: float | None) -> float:
    if not (factor and factor > 0):
        return size / count
    require(count / factor < max(INT32_LIMIT, size + 1), "a factor puts positions far past the input")
    return 1 / factor


Ints = Sequence[int]
Factors = tuple[float | None, float | None]

_TAPS = (2, 1, 4)
_PADDINGS = ("zeros", "border", "reflection")


def upsample_nearest2d(
    ctx: Context,
    x: TensorSpec,
    output_size: Ints,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> TensorSpec:
    ctx.require_dtypes((*ALL_FLOATS, torch.uint8), x)
    out = _resized(ctx, x, output_size)
    # Of the CPU's two kernels, only the one for small or channels-last images rounds factors.
    rounds = sum(output_size) <= 128 or (is_channels_last(x) and x.shape[1] > 3)
    axes = _nearest_axes(ctx, x.shape, output_size, (scales_h, scales_w), rounds)
    scales = _numbers(axes, torch.float32, "scale")
    map_planes(ctx, kernels.nearest, [out], 2, *planes(x, 2), *scales, *x.shape[2:])
    return out


def upsample_nearest2d_backward(
    ctx: Context,
    grad: TensorSpec,
    output_size: Ints,
    input_size: Ints,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> TensorSpec:
    out = _input_gradient(ctx, grad, output_size, input_size)
    axes = _nearest_axes(ctx, input_size, output_size, (scales_h, scales_w), rounds=True)
    return _gather_gradient(ctx, grad, out, axes, torch.float32, None)


def upsample_bilinear2d(
    ctx: Context,
    x: TensorSpec,
    output_size: Ints,
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, x)
    out = _resized(ctx, x, output_size)
    if out.shape == x.shape:
        return copy(ctx, x, out)
    axes = _linear_axes(ctx, x.shape, output_size, (scales_h, scales_w), align_corners)
    scales = _numbers(axes, math_dtype(x.dtype), "scale")
    map_planes(ctx, kernels.bilinear, [out], 2, *planes(x, 2), *scales, *x.shape[2:], Constant(axes[0].shift))
    return out


def upsample_bilinear2d_backward(
    ctx: Context,
    grad: TensorSpec,
    output_size: Ints,
    input_size: Ints,
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> TensorSpec:
    out = _input_gradient(ctx, grad, output_size, input_size)
    if out.shape == grad.shape:
        return copy(ctx, grad, out)
    axes = _linear_axes(ctx, input_size, output_size, (scales_h, scales_w), align_corners)
    return _gather_gradient(ctx, grad, out, axes, math_dtype(grad.dtype), axes[0].shift)


def grid_sampler_2d(
    ctx: Context,
    x: TensorSpec,
    grid: TensorSpec,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, x)
    require(grid.dtype == x.dtype, "dtypes differ")
    require(x.ndim == 4 and all(x.shape[2:]), "expected a batch of images")
    require(grid.ndim == 4 and grid.shape[::3] == (x.shape[0], 2), "expected a grid of points for each image")
    require(0 <= interpolation_mode < 3 and 0 <= padding_mode < 3, "a mode is not known")
    out = ctx.empty((*x.shape[:2], *grid.shape[1:3]), x.dtype)
    points = (As(grid.narrow(3, axis, 1).permute(0, 3, 1, 2), math_dtype(x.dtype)) for axis in (1, 0))
    taps = _TAPS[interpolation_mode]
    keeps_nan = taps == 4 or ctx.conditions.on_cpu  # CUDA's bilinear kernel moves such a point outside.
    modes = (taps, _PADDINGS[padding_mode], align_corners, keeps_nan, ctx.index_type(x))
    operands = (Inside(), *planes(x, 2), *points, *x.shape[2:], *map(Constant, modes))
    map_elements(ctx, kernels.sample, [out], *operands, cost=4)
    return out


def _require_sizes(input_size: Ints, output_size: Ints) -> None:
    require(len(input_size) == 4 and len(output_size) == 2, "expected a batch of images and a size of two")
    require(min(*input_size[1:], *output_size) > 0, "a dimension other than the batch is empty")


def _resized(ctx: Context, x: TensorSpec, output_size: Ints) -> TensorSpec:
    _require_sizes(x.shape, output_size)
    return ctx.empty((*x.shape[:2], *output_size), x.dtype, suggested_order(x))


def _input_gradient(ctx: Context, grad: TensorSpec, output_size: Ints, input_size: Ints) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, grad)
    _require_sizes(input_size, output_size)
    require(grad.shape == (*input_size[:2], *output_size), "the gradient has the wrong shape")
    return ctx.empty(input_size, grad.dtype, suggested_order(grad))


def _nearest_axes(ctx: Context, shape: Ints, counts: Ints, factors: Factors, rounds: bool) -> list[Stretch]:
    rounds = rounds if ctx.conditions.on_cpu else tuple(shape[2:]) == tuple(counts)
    return [nearest_stretch(*axis, rounds) for axis in zip(shape[2:], counts, factors, strict=True)]


def _linear_axes(ctx: Context, shape: Ints, counts: Ints, factors: Factors, corners: bool) -> list[Stretch]:
    """The CPU ignores the factor of an axis that keeps its size."""
    return [
        linear_stretch(size, count, None if ctx.conditions.on_cpu and size == count else factor, corners)
        for size, count, factor in zip(shape[2:], counts, factors, strict=True)
    ]


def _numbers(axes: Sequence[Stretch], dtype: torch.dtype, *fields: str) -> Iterator[As]:
    return (As(value, dtype) for value in each_axis(axes, *fields))


def _gather_gradient(
    ctx: Context,
    grad: TensorSpec,
    out: TensorSpec,
    axes: Sequence[Stretch],
    coordinates: torch.dtype,
    shift: float | None,
) -> TensorSpec:
    map_planes(
        ctx,
        kernels.resize_backward,
        [out],
        2,
        *planes(grad, 2),
        As(0, math_dtype(grad.dtype)),
        *_numbers(axes, coordinates, "scale", "inverse", "lead"),
        *each_axis(axes, "size", "count", "readers"),
        Constant(shift),
    )
    return out


declare_table(
    {
        "upsample_nearest2d.out": (upsample_nearest2d, workloads.nearest),
        "upsample_nearest2d_backward.grad_input": (upsample_nearest2d_backward, workloads.nearest_backward),
        "upsample_bilinear2d.out": (upsample_bilinear2d, workloads.bilinear),
        "upsample_bilinear2d_backward.grad_input": (
            upsample_bilinear2d_backward,
            workloads.bilinear_backward,
        ),
        "grid_sampler_2d": (grid_sampler_2d, workloads.grid_sampler),
    }
)
