"""Plans the steps of `channel_kernels`: for batch norm, group norm, and LayerNorm's widest rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from flag_gems.backends import Target
from flag_gems.ops.norm import channel_kernels as kernels
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import Scalar, TensorSpec
from flag_gems.templates.mapping import contiguous, contiguous_copy
from flag_gems.templates.rows import USUAL_TILE, RowVariant, fit_tile, tile_capacity, tile_warps
from flag_gems.templates.sizes import (
    ALL_FLOATS,
    ceil_div,
    math_dtype,
    power_of_two,
    triton_dtype,
)

Pair = tuple[TensorSpec, TensorSpec]
OptionalPair = tuple[TensorSpec | None, TensorSpec | None]


class Channels:
    """Tensors of one shape, (samples, channels, ...), that is not empty, shared among programs.

    A statistic covers `members` channels of one sample, or with None one channel of all samples.
    """

    def __init__(self, ctx: Context, members: int | None, **tensors: TensorSpec | None) -> None:
        self._ctx, self._pooled = ctx, members is None
        views = {name: _three_dimensional(ctx, x) for name, x in tensors.items() if x is not None}
        if self._pooled and all(joined := [_one_sample(x) for x in views.values()]):
            views = dict(zip(views, filter(None, joined), strict=True))
        samples, channels, width = views["x"].shape
        require(max(samples, channels, width) < INT32_LIMIT, "a dimension is too long")
        problem = problem_of(views["x"], list(views.values()), self._pooled)
        default = default_variant(problem, ctx.target)
        variant = ctx.choose(problem.shape_class, default, lambda: candidates(problem, ctx.target))

        batch = ceil_div(samples, variant.splits) if self._pooled else 1
        batches = ceil_div(samples, batch)
        col_splits = ceil_div(variant.splits, batches) if self._pooled else variant.splits
        span = ceil_div(width, col_splits * variant.block) * variant.block
        spans = ceil_div(width, span)
        self._programs, self._warps = ceil_div(channels, variant.rows) * spans * batches, variant.warps
        self._partials = (1, channels, batches * spans) if self._pooled else (samples, channels, spans)
        self._statistics = channels if members is None else samples * channels // members
        self._count = samples * channels * width // self._statistics
        self._real = math_dtype(views["x"].dtype)
        self._arguments: dict[str, Any] = {
            "samples": samples,
            "channels": channels,
            "width": width,
            "batch": batch,
            "span": span,
            "parts": self._partials[2],
            "members": members,
            "POOLED": self._pooled,
            "ROWS": variant.rows,
            "BLOCK": variant.block,
            "REAL": triton_dtype(self._real),
            "INDEX": ctx.index_type(*views.values(), TensorSpec.dense(views["x"].shape, self._real)),
        }
        for name, view in views.items():
            self._arguments |= strided(name, view, "sample", "row", "col")

    def moments(
        self, saved: Pair, eps: Scalar, running: OptionalPair = (None, None), momentum: Scalar = 0.0
    ) -> Pair:
        """Fills `saved` with the mean and rstd, updates `running`, and returns the two in full precision."""
        ctx = self._ctx
        partials = {name: ctx.empty(self._partials, self._real) for name in ("counts", "means", "squares")}
        self._launch(kernels.channel_moments, **partials)
        saved_mean, saved_rstd = saved
        is_exact = saved_mean.dtype == self._real
        mean, rstd = saved if is_exact else self._per_statistic()
        self._merge(
            kernels.merge_moments,
            partials,
            mean=mean,
            rstd=rstd,
            saved_mean=None if is_exact else saved_mean,
            saved_rstd=None if is_exact else saved_rstd,
            **strided("running_mean", running[0], "row"),
            **strided("running_var", running[1], "row"),
            eps=ctx.number(eps, self._real),
            momentum=ctx.number(momentum, self._real),
        )
        return mean, rstd

    def normalise(self, statistics: Pair, weight: TensorSpec | None, bias: TensorSpec | None) -> None:
        """From `x` to `y`."""
        mean, rstd = statistics
        weight, bias = flat(self._ctx, weight), flat(self._ctx, bias)
        self._launch(kernels.channel_norm, mean=mean, rstd=rstd, weight=weight, bias=bias)

    def products(self, statistics: Pair, column_weight: TensorSpec | None = None) -> Pair:
        """Sums of `grad` and of `grad` times normalised `x`, as (samples or 1, channels, parts)."""
        sums, products = (self._ctx.empty(self._partials, self._real) for _ in range(2))
        self._launch(
            kernels.channel_products,
            mean=statistics[0],
            rstd=statistics[1],
            column_weight=flat(self._ctx, column_weight),
            sums=sums,
            products=products,
        )
        return sums, products

    def corrections(
        self, products: Pair, weight: TensorSpec | None = None, gradients: OptionalPair = (None, None)
    ) -> Pair:
        """The means of `products`: what the statistics' own dependence on x takes from its gradient."""
        shifts, slopes = self._per_statistic()
        self._merge(
            kernels.merge_products,
            {"sums": products[0], "products": products[1]},
            weight=weight,
            shifts=shifts,
            slopes=slopes,
            grad_weight=gradients[0],
            grad_bias=gradients[1],
            count=self._count,
        )
        return shifts, slopes

    def differentiate(self, statistics: Pair, weight: TensorSpec | None, corrections: OptionalPair) -> None:
        """From `grad` and `x` to `grad_x`."""
        (mean, rstd), (shifts, slopes) = statistics, corrections
        self._launch(
            kernels.channel_norm_backward, mean=mean, rstd=rstd, weight=weight, shifts=shifts, slopes=slopes
        )

    def _per_statistic(self) -> Pair:
        return self._ctx.empty((self._statistics,), self._real), self._ctx.empty(
            (self._statistics,), self._real
        )

    def _launch(self, kernel: Any, **arguments: Any) -> None:
        self._ctx.launch(kernel, self._programs, warps=self._warps, **self._arguments, **arguments)

    def _merge(self, kernel: Any, partials: dict[str, TensorSpec], **arguments: Any) -> None:
        """Launches a kernel that sees `partials` as matrices, with a row for each statistic."""
        rows, target = self._statistics, self._ctx.target
        entries, tile = math.prod(self._partials) // rows, target.max_block // 16
        block = power_of_two(entries, most=tile)
        height = power_of_two(rows, most=tile // block) if target.sizes_tiles_per_call else tile // block
        arguments |= {name: x.view((rows, entries), (entries, 1)) for name, x in partials.items()}
        arguments |= {"rows": rows, "entries": entries, "ROWS": height, "BLOCK": block}
        self._ctx.launch(kernel, ceil_div(rows, height), **self._arguments | arguments)


def _three_dimensional(ctx: Context, x: TensorSpec) -> TensorSpec:
    positions = x.view(x.shape[2:], x.strides[2:]).coalesced()
    if positions.ndim > 1:
        return _three_dimensional(ctx, contiguous_copy(ctx, x))
    return x.view((*x.shape[:2], positions.numel), (*x.strides[:2], sum(positions.strides)))


def _one_sample(x: TensorSpec) -> TensorSpec | None:
    """With the samples as further columns, where that is a view, as it is for channels-last."""
    matrix = x.permute(1, 0, 2).as_matrix(1)
    return matrix and matrix.unsqueeze(0)


# Chooses the tile of (channels, columns) for `channel_kernels`, and how many programs share a statistic.


@dataclass(frozen=True)
class Problem:
    samples: int
    channels: int
    width: int
    itemsize: int
    pooled: bool
    interleaved: bool
    """Whether it is channels that are adjacent in memory."""
    vectorised: bool
    gathered: bool
    """Whether some tensor's columns are not adjacent."""

    @property
    def shape_class(self) -> str:
        access = (" channels-last" if self.interleaved else "") + ("" if self.vectorised else " unaligned")
        samples, channels, width = map(power_of_two, (self.samples, self.channels, self.width))
        return f"{self.itemsize * 8}bit{access} samples{samples} channels{channels} width{width}"


def problem_of(x: TensorSpec, tensors: Sequence[TensorSpec], pooled: bool) -> Problem:
    samples, channels, width = x.shape
    interleaved = channels > 1 and x.strides[1] == 1
    along, across = (1, 2) if interleaved else (2, 1)
    vectorised = x.shape[along] % 16 == 0 and all(
        t.aligned and t.strides[along] == 1 and t.strides[0] % 16 == t.strides[across] % 16 == 0
        for t in tensors
    )
    gathered = any(t.strides[2] != 1 for t in tensors)
    return Problem(samples, channels, width, x.dtype.itemsize, pooled, interleaved, vectorised, gathered)


def default_variant(problem: Problem, target: Target) -> RowVariant:
    tile = min(target.max_block // 2, USUAL_TILE) if target.has_threads else target.max_block // 2
    tile = tile_capacity(
        tile // (2 if problem.itemsize == 8 else 1), target, problem.vectorised, problem.gathered
    )
    # A short run along memory is enough for whole lines, and wastes less of an odd size than a long one.
    least_rows = power_of_two(problem.channels, most=64 if problem.interleaved else 8)
    of_one_warp = tile * target.warp_size // 128
    if not problem.interleaved and problem.width >= of_one_warp and target.has_threads:
        # One warp for one channel: its statistics are scalars, and nothing waits.
        tile, least_rows = of_one_warp, 1
    rows, block = fit_tile(problem.channels, problem.width, tile, least_rows)
    programs = ceil_div(problem.channels, rows) * (1 if problem.pooled else problem.samples)
    warps = tile_warps(rows, block, problem.vectorised, target)
    # No more programs than run at once, since a second wave of a few would leave the chip idle.
    resident = target.processors * (768 // (warps * target.warp_size) if target.has_threads else 1)
    return RowVariant(rows, block, warps, 1 if target.sizes_tiles_per_call else max(1, resident // programs))


def candidates(problem: Problem, target: Target) -> Iterator[RowVariant]:
    default = default_variant(problem, target)
    yield default
    yield replace(default, warps=default.warps * 2)
    yield replace(default, block=default.block * 2, warps=default.warps * 2)
    for splits in (ceil_div(default.splits, 2), default.splits * 4):
        yield replace(default, splits=splits)


# What ATen's norms accept as parameters and statistics.


def parameter_dtype(
    ctx: Context, x: TensorSpec, *parameters: TensorSpec | None, may_be_wider: bool
) -> torch.dtype:
    """The one dtype of those that are given: x's, or fp32 beside a half type where that is allowed."""
    ctx.require_dtypes(ALL_FLOATS, x)
    dtypes = {parameter.dtype for parameter in parameters if parameter} or {x.dtype}
    allowed = (x.dtype, math_dtype(x.dtype)) if may_be_wider else (x.dtype,)
    require(len(dtypes) == 1 and dtypes <= set(allowed), "the parameters' dtypes do not suit the input")
    return dtypes.pop()


def require_per_channel(channels: int, *parameters: TensorSpec | None) -> None:
    require(all(x.shape == (channels,) for x in parameters if x), "a parameter does not match the channels")


def flat(ctx: Context, parameter: TensorSpec | None) -> TensorSpec | None:
    return parameter and contiguous(ctx, parameter)
