"""Brings every convolution to one form, and plans it and its gradients on the kernels."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton.language as tl

from flag_gems.backends import Target
from flag_gems.ops.conv import depthwise_kernels, kernels
from flag_gems.ops.reduce.ops import sum_into
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates import tile_kernels
from flag_gems.templates.conventions import in_3d, split_dim
from flag_gems.templates.gemm import PLAIN_PRECISIONS, sum_dtype
from flag_gems.templates.gemm_tiles import plain_tile
from flag_gems.templates.mapping import Addresses, As, Constant, Inside, Position, copy, map_elements
from flag_gems.templates.sizes import FLOATS, SMALLEST_DOT, ceil_div, gather_cost, power_of_two

# Brings every convolution, transposed or not, and every input gradient to one form: a correlation in 3-D.


@dataclass(frozen=True)
class Axis:
    """Position p of the result reads the source at `start + p * stride + tap * dilation`."""

    stride: int = 1
    start: int = 0
    dilation: int = 1

    def positions(self, size: int, taps: int) -> int:
        """How many windows fit a source that is padded alike at both ends."""
        return (size - 2 * self.start - (taps - 1) * self.dilation - 1) // self.stride + 1


@dataclass(frozen=True)
class Correlation:
    """result[n, g, o, p] = the sum over i and taps t of source[n, g, i, axes(p, t)] * weight[g, o, i, t]."""

    source: TensorSpec
    weight: TensorSpec
    result: TensorSpec
    axes: tuple[Axis, ...]

    @property
    def groups(self) -> int:
        return self.weight.shape[0]

    @property
    def outputs(self) -> int:
        return self.weight.shape[1]

    @property
    def inputs(self) -> int:
        return self.weight.shape[2]

    @property
    def taps(self) -> int:
        return math.prod(self.weight.shape[3:])

    @property
    def positions(self) -> int:
        """Of the result, in all of the batch."""
        return self.result.shape[0] * math.prod(self.result.shape[3:])


def grouped(x: TensorSpec, dim: int, groups: int) -> TensorSpec:
    """An image or a weight as a Correlation has it, with the channels in `dim` divided into groups."""
    return split_dim(in_3d(x, x.ndim - 2), dim, groups, x.shape[dim] // groups)


def adjoint_phases(forward: Correlation) -> Iterator[Correlation]:
    """The correlations that compute `forward.source` from `forward.result`.

    Positions that are equal modulo the stride meet the same taps, so each such phase is a dense correlation
    with a part of the filter, and no product is spent on the zeros between strides. A phase may have no taps.
    """
    sizes = forward.source.shape[3:]
    for phase in itertools.product(
        *(range(min(axis.stride, size)) for axis, size in zip(forward.axes, sizes, strict=True))
    ):
        weight, result, axes = forward.weight.transpose(1, 2), forward.source, []
        for dim, (axis, first) in enumerate(zip(forward.axes, phase, strict=True), start=3):
            period = axis.stride // math.gcd(axis.stride, axis.dilation)
            distances = (first - axis.start - tap * axis.dilation for tap in range(period))
            tap, distance = next(
                (found for found in enumerate(distances) if found[1] % axis.stride == 0),
                (weight.shape[dim], 0),
            )
            weight, result = _every(weight, dim, tap, period), _every(result, dim, first, axis.stride)
            axes.append(Axis(1, distance // axis.stride, -period * axis.dilation // axis.stride))
        yield Correlation(forward.result, weight, result, tuple(axes))


def _every(x: TensorSpec, dim: int, first: int, step: int) -> TensorSpec:
    shape, strides = list(x.shape), list(x.strides)
    shape[dim], strides[dim] = len(range(first, shape[dim], step)), strides[dim] * step
    return x.view(shape, strides, first * x.strides[dim])


# Chooses the tile of a convolution's matmul. The sizes are cautious guesses, not measurements.

VECTOR = 16
"""Triton widens an access only when it knows that sizes and strides are multiples of this."""

_LEAST_STEPS = 8


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 1


def matmul_tile(m: int, n: int, k: int, dtype: torch.dtype, vectorised: bool, target: Target) -> Tile:
    if dtype not in FLOATS:
        return Tile(*plain_tile(m, n, k, target))
    if target.sizes_tiles_per_call:
        most = (512, 256, 512)
    elif target.has_vector_buffer:
        most = (32, 32, 32)
    elif vectorised and dtype.itemsize == 2:
        most = (128, 128, 64 if target.has_async_copy else 32)
    else:
        # Loads of single elements need an address each, and fp32 operands pass through registers.
        most = (64, 64, 32 if vectorised else 16)
    m, n, k = (power_of_two(size, SMALLEST_DOT, limit) for size, limit in zip((m, n, k), most, strict=True))
    stages = max(1, min(3, target.shared_memory // ((m + n) * k * dtype.itemsize)))
    return Tile(m, n, k, 8 if m * n >= 128 * 128 else 4, stages)


def depthwise_tile(groups: int, positions: int, target: Target) -> Tile:
    """`k` positions of `n` groups."""
    elements = target.max_block if target.sizes_tiles_per_call else 1024 // gather_cost(target)
    n = power_of_two(groups, 2, 64)
    return Tile(1, n, power_of_two(positions, 2, elements // n))


def sliding_tile(groups: int, dtype: torch.dtype, target: Target) -> Tile:
    """`k` rows of `n` groups, which give each thread 16 bytes."""
    n = min(groups & -groups, 64)
    return Tile(1, n, 4 * target.warp_size * 16 // dtype.itemsize // n)


def channels_per_block(inputs: int, block: int) -> int:
    """A divisor of `inputs` if one is wide enough for vectors, since then no column is wasted."""
    return min(block, inputs & -inputs if inputs % VECTOR == 0 else power_of_two(inputs))


def column_blocks(inputs: int, taps: int, block: int) -> int:
    channels = channels_per_block(inputs, block)
    return ceil_div(inputs, channels) * ceil_div(taps, block // channels)


def split_steps(steps: int, tiles: int, programs: int, least: int = _LEAST_STEPS) -> tuple[int, int]:
    """How many parts to sum the positions in, so as to have about `programs`, and the steps of each."""
    each = max(ceil_div(steps, max(programs // tiles, 1)), min(steps, least))
    return ceil_div(steps, each), each


# Plans a Correlation, its adjoint and its weight's gradient on the kernels.

_AXES = ("d", "h", "w")
_CHANNELS_LAST = (0, 3, 4, 5, 1, 2)
_INPUTS_LAST = (0, 1, 3, 4, 5, 2)
_OUTPUTS_LAST = (0, 3, 4, 5, 2, 1)
_GROUPS_LAST = (3, 4, 5, 2, 0, 1)
_NARROW = 8
_WIDEST_WINDOW = 7


def correlate(ctx: Context, job: Correlation, bias: TensorSpec | None) -> None:
    """Writes `job.result`. The bias broadcasts to it."""
    source, weight = _operands(ctx, job.source, job.weight, job.result)
    _launch(ctx, replace(job, source=source, weight=weight), bias)


def correlate_back(ctx: Context, job: Correlation, bias: TensorSpec | None) -> None:
    """Writes `job.source` from `job.result`: a transposed convolution, or an input's gradient."""
    result, weight = _operands(ctx, job.result, job.weight.transpose(1, 2), job.source)
    phases = list(adjoint_phases(replace(job, result=result, weight=weight.transpose(1, 2))))
    if not all(phase.taps for phase in phases):
        map_elements(ctx, tile_kernels.same, [job.source], As(bias or 0, job.source.dtype))
    for phase in phases:
        if phase.taps:
            _launch(ctx, phase, bias)


def weight_gradient(ctx: Context, job: Correlation) -> None:
    """Writes `job.weight`, for a `job.result` that holds a gradient. Parts are added in a fixed order."""
    plan_parts = _depthwise_parts if job.inputs == 1 and _is_narrow(job.weight) else _matmul_parts
    sum_into(ctx, plan_parts(ctx, job), (0,), job.weight.unsqueeze(0))


def _is_narrow(weight: TensorSpec) -> bool:
    """Depthwise, or nearly: a tile of a matmul would be almost all padding."""
    groups, outputs, inputs = weight.shape[:3]
    return groups > 1 and min(outputs, inputs) == 1 and max(outputs, inputs) <= _NARROW


def _is_vectorised(x: TensorSpec, dim: int = 2) -> bool:
    steps = [step for other, step in enumerate(x.expand(x.shape).strides) if other != dim]
    return x.aligned and x.strides[dim] == 1 and all(n % VECTOR == 0 for n in (x.shape[dim], *steps))


def _vectorised(ctx: Context, x: TensorSpec, order: tuple[int, ...], dim: int = 2) -> TensorSpec:
    """Copied into `order` if that allows wide loads along `dim`, which a matmul repeats many times."""
    if _is_vectorised(x, dim) or x.shape[dim] % VECTOR:
        return x
    return copy(ctx, x, ctx.empty(x.shape, x.dtype, order))


def _operands(
    ctx: Context, source: TensorSpec, weight: TensorSpec, result: TensorSpec
) -> tuple[TensorSpec, TensorSpec]:
    if _is_narrow(weight):
        return source, _vectorised(ctx, weight, _GROUPS_LAST, dim=0) if result.strides[1] == 1 else weight
    if weight.shape[2] % VECTOR:
        return source, _vectorised(ctx, weight, _OUTPUTS_LAST, dim=1)
    return _vectorised(ctx, source, _CHANNELS_LAST), _vectorised(ctx, weight, _INPUTS_LAST)


def _launch(ctx: Context, job: Correlation, bias: TensorSpec | None) -> None:
    if _is_narrow(job.weight):
        slides = _slides(ctx, job) and job.weight.strides[0] == 1
        (_launch_sliding if slides else _launch_directly)(ctx, job, bias)
        return
    vectorised = _is_vectorised(job.source) and _is_vectorised(job.weight)
    depth = job.inputs * job.taps
    tile = matmul_tile(job.positions, job.outputs, depth, job.source.dtype, vectorised, ctx.target)
    ctx.launch(
        kernels.correlate,
        job.groups * ceil_div(job.positions, tile.m) * ceil_div(job.outputs, tile.n),
        **_arguments(ctx, job, tile),
        **strided("weight", job.weight, "g", "o", "c", *_AXES),
        **strided("bias", bias and bias.view(bias.shape[:2], bias.strides[:2]), "g", "c"),
        steps=column_blocks(job.inputs, job.taps, tile.k),
        CHANNELS=channels_per_block(job.inputs, tile.k),
        PLANAR=job.result.strides[2] != 1 or job.outputs == 1,
        INDEX=_index_type(ctx, job, job.weight, bias),
    )


def _launch_directly(ctx: Context, job: Correlation, bias: TensorSpec | None) -> None:
    x, weight = job.source.expand(job.source.shape), job.weight.expand(job.weight.shape)
    map_elements(
        ctx,
        kernels.correlate_directly,
        [job.result],
        Addresses(x, (*x.strides[:2], 0, 0, 0, 0)),
        Addresses(weight, (0, *weight.strides[:2], 0, 0, 0)),
        As(bias or 0, sum_dtype(x.dtype)),
        Inside(),
        *(
            Position(tuple(axis.stride * (dim == own) for dim in range(6)))
            for own, axis in enumerate(job.axes, start=3)
        ),
        job.inputs,
        *x.shape[3:],
        *(axis.start for axis in job.axes),
        *(axis.dilation for axis in job.axes),
        *x.strides[2:],
        *weight.strides[2:],
        *map(Constant, (job.taps, *weight.shape[4:])),
        cost=2 if job.result.strides[1] == 1 else 4,
    )


def _slides(ctx: Context, job: Correlation) -> bool:
    """Whether `depthwise_kernels` can run it, 16 bytes at a time."""
    along = job.axes[2]
    return (
        ctx.target.has_threads
        and job.source.dtype in FLOATS
        and job.inputs == job.outputs == along.stride == abs(along.dilation) == 1
        and 1 < job.weight.shape[5] <= _WIDEST_WINDOW
        and all(_is_vectorised(x, dim=1) for x in (job.source, job.result))
    )


def _launch_sliding(ctx: Context, job: Correlation, bias: TensorSpec | None) -> None:
    weight, along = strided("weight", job.weight, "g", "o", "c", *_AXES), job.axes[2]
    weight["weight_start"] = 0
    if along.dilation < 0:  # An input's gradient. The same taps in the other order have a dilation of 1.
        last, step = job.weight.shape[5] - 1, job.weight.strides[5]
        weight |= {"weight_start": last * step, "weight_w": -step}
        job = replace(job, axes=(*job.axes[:2], Axis(1, along.start - last, 1)))
    tile, width = sliding_tile(job.groups, job.source.dtype, ctx.target), job.result.shape[5]
    rows = job.positions // width * ceil_div(width, 4)
    ctx.launch(
        depthwise_kernels.slide,
        ceil_div(rows, tile.k) * ceil_div(job.groups, tile.n),
        **_arguments(ctx, job, tile),
        **weight,
        **strided("bias", bias, "g"),
        rows=rows,
        INDEX=_index_type(ctx, job, job.weight, bias),
    )


def _matmul_parts(ctx: Context, job: Correlation) -> TensorSpec:
    source, grad = (_vectorised(ctx, x, _CHANNELS_LAST) for x in (job.source, job.result))
    vectorised = _is_vectorised(source) and _is_vectorised(grad)
    width = job.inputs * job.taps
    tile = matmul_tile(job.outputs, width, job.positions, source.dtype, vectorised, ctx.target)
    tiles_n = column_blocks(job.inputs, job.taps, tile.n)
    count = job.groups * ceil_div(job.outputs, tile.m) * tiles_n
    job = replace(job, source=source, result=grad)
    channels = channels_per_block(job.inputs, tile.n)
    # Gathered tiles are small, and their loads are not pipelined, so only other programs can hide those.
    resident = 2 if vectorised or not ctx.target.has_threads else 4
    return _launch_parts(
        ctx, kernels.weight_gradient, job, tile, count, resident, tiles_n=tiles_n, CHANNELS=channels
    )


def _depthwise_parts(ctx: Context, job: Correlation) -> TensorSpec:
    def groups_last(x: TensorSpec) -> TensorSpec:
        return x if x.strides[1] == 1 else copy(ctx, x, ctx.empty(x.shape, x.dtype, (0, 3, 4, 5, 2, 1)))

    job = replace(job, source=groups_last(job.source), result=groups_last(job.result))
    if _slides(ctx, job) and (parts := _sliding_parts(ctx, job)):
        return parts
    tile = depthwise_tile(job.groups, job.positions, ctx.target)
    count = ceil_div(job.groups, tile.n) * job.outputs * job.taps
    return _launch_parts(ctx, kernels.depthwise_weight_gradient, job, tile, count, 16)


def _sliding_parts(ctx: Context, job: Correlation) -> TensorSpec | None:
    """None if the lines are too few to fill the chip, as in a long 1-D signal: each has one thread."""
    tile, rows = sliding_tile(job.groups, job.source.dtype, ctx.target), job.positions // job.result.shape[5]
    count = ceil_div(job.groups, tile.n) * job.taps // job.weight.shape[5]
    if rows // tile.k * count < ctx.target.processors:
        return None
    splits, steps = split_steps(ceil_div(rows, tile.k), count, 16 * ctx.target.processors, least=1)
    parts = ctx.empty((splits, *job.weight.shape), torch.float32)
    ctx.launch(
        depthwise_kernels.slide_weight_gradient,
        splits * count,
        **_arguments(ctx, job, tile),
        parts=parts,
        rows=rows,
        steps=steps,
        INDEX=_index_type(ctx, job, parts),
    )
    return parts


def _launch_parts(
    ctx: Context, kernel: Any, job: Correlation, tile: Tile, count: int, resident: int, **own: Any
) -> TensorSpec:
    """Splits the positions until each processor has `resident` programs, of which a split has `count`."""
    splits, steps = split_steps(ceil_div(job.positions, tile.k), count, resident * ctx.target.processors)
    order = (0, *(dim + 1 for dim in _INPUTS_LAST))
    parts = ctx.empty((splits, *job.weight.shape), sum_dtype(job.weight.dtype), order)
    index = _index_type(ctx, job, parts)
    ctx.launch(
        kernel, splits * count, **_arguments(ctx, job, tile), **own, parts=parts, steps=steps, INDEX=index
    )
    return parts


def _index_type(ctx: Context, job: Correlation, *others: TensorSpec | None) -> tl.dtype:
    """A broadcast gradient has more rows than its offsets show, and the last split overhangs them."""
    return tl.int64 if 2 * job.positions >= INT32_LIMIT else ctx.index_type(job.source, job.result, *others)


def _arguments(ctx: Context, job: Correlation, tile: Tile) -> dict[str, Any]:
    """Those that the tiled kernels share."""
    geometry: dict[str, int] = {}
    for name, axis, size, count in zip(
        _AXES, job.axes, job.source.shape[3:], job.result.shape[3:], strict=True
    ):
        geometry |= {
            f"{key}_{name}": value for key, value in dict(vars(axis), size=size, count=count).items()
        }
    return {
        **strided("x", job.source, "n", "g", "c", *_AXES),
        **strided("y", job.result, "n", "g", "c", *_AXES),
        **geometry,
        "positions": job.positions,
        "groups": job.groups,
        "inputs": job.inputs,
        "outputs": job.outputs,
        "warps": tile.warps,
        "stages": tile.stages,
        "TAPS": job.taps,
        "TAPS_H": job.weight.shape[4],
        "TAPS_W": job.weight.shape[5],
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n,
        "BLOCK_K": tile.k,
        "PRECISION": _precision(ctx, job.source.dtype),
    }


def _precision(ctx: Context, dtype: torch.dtype) -> str:
    """Never plain TF32: the setting that plans are keyed by is for matmuls, not for convolutions."""
    split = dtype == torch.float32 and "tf32x3" in ctx.target.dot_precisions
    return PLAIN_PRECISIONS.get(sum_dtype(dtype), "tf32x3" if split else "ieee")
