"""Plans the steps of `channel_kernels`: for batch norm, group norm, and LayerNorm's widest rows."""

import math
from typing import Any

from flag_gems.ops.layout.planner import contiguous_copy
from flag_gems.ops.norm import channel_kernels as kernels
from flag_gems.ops.norm import channel_tiles as tiles
from flag_gems.ops.norm.parameters import flat
from flag_gems.ops.tile.dtypes import math_dtype, triton_dtype
from flag_gems.ops.tile.sizes import ceil_div, power_of_two
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.scalars import Scalar
from flag_gems.runtime.specs import TensorSpec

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
        problem = tiles.problem_of(views["x"], list(views.values()), self._pooled)
        default = tiles.default_variant(problem, ctx.target)
        variant = ctx.choose(problem.shape_class, default, lambda: tiles.candidates(problem, ctx.target))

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
        is_exact = saved[0].dtype == self._real
        mean, rstd = saved if is_exact else self._per_statistic()
        self._merge(
            kernels.merge_moments,
            partials,
            mean=mean,
            rstd=rstd,
            saved_mean=None if is_exact else saved[0],
            saved_rstd=None if is_exact else saved[1],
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
        height = power_of_two(rows, most=tile // block) if target.tiles == "interpreter" else tile // block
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
