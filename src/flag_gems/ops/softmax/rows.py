"""Sees tensors as rows along one of their dimensions, and shares those rows among programs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from flag_gems.backends import Target
from flag_gems.ops.layout.planner import contiguous_copy
from flag_gems.ops.tile.dtypes import math_dtype, triton_dtype
from flag_gems.ops.tile.sizes import ceil_div, gather_cost, power_of_two, warps_for
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec


@dataclass(frozen=True)
class SpanVariant:
    rows: int
    block: int
    """Columns held at once; a wider row is looped over."""
    warps: int
    splits: int = 1
    """Programs that share one row."""


@dataclass(frozen=True)
class Problem:
    rows: int
    width: int
    itemsize: int
    columnar: bool
    """Whether it is neighbouring rows that are adjacent in memory."""
    vectorised: bool
    gathered: bool
    """Whether some row's elements are not adjacent."""
    held: int
    """How many tiles a program keeps at once, with a tile of fp64 as two."""
    rereads: bool
    """Whether a row that does not fit is read twice."""

    @property
    def shape_class(self) -> str:
        access = " columnar" if self.columnar else " gathered" if self.gathered else ""
        access += "" if self.vectorised else " unaligned"
        return f"{self.itemsize * 8}bit{access} rows{power_of_two(self.rows)} width{power_of_two(self.width)}"


def default_variant(problem: Problem, target: Target) -> SpanVariant:
    # The limits keep each kernel within its registers on sm_90, as `flaggems audit` shows.
    most = target.max_block // problem.held // (1 if problem.vectorised else 2)
    most //= gather_cost(target) if problem.gathered else 1
    roomy = target.tiles in ("interpreter", "cube")
    # Columnar tiles are at least one 128-byte line of memory tall.
    least_rows = (
        power_of_two(problem.rows, most=min(128 // problem.itemsize, most)) if problem.columnar else 1
    )
    block = power_of_two(problem.width)
    if block * least_rows > most:
        # Large programs mean few rows in flight, which the L2 cache can then keep for a second pass.
        shrink = 2 if roomy else 1 if problem.rereads and not problem.columnar else 4
        block = max(most // shrink // least_rows, 1)
    rows = max(least_rows, (most if roomy else min(most, 2048)) // block)
    if target.tiles == "interpreter" or block < problem.width:
        rows = power_of_two(problem.rows, most=rows)
    splits, programs = 1, ceil_div(problem.rows, rows)
    if block < problem.width and programs < target.processors * (1 if roomy else 2):
        block = block if roomy or problem.columnar else min(block, 1024)
        splits = ceil_div(target.processors * (1 if roomy else 8), programs)
    warps = warps_for(rows * block, 16 if problem.vectorised else 8, target.warp_size)
    return SpanVariant(rows, block, warps, splits)


def candidates(problem: Problem, target: Target) -> Iterator[SpanVariant]:
    default = default_variant(problem, target)
    yield default
    yield replace(default, rows=default.rows * 2)
    for warps in (default.warps // 2, default.warps * 2):
        if 1 <= warps * target.warp_size <= 1024:
            yield replace(default, warps=warps)
    if default.block < problem.width:
        yield replace(default, block=default.block * 2)


@dataclass(frozen=True)
class Rows:
    variant: SpanVariant
    count: int
    width: int
    arguments: dict[str, Any]
    """What every kernel over these rows takes."""

    @property
    def tiles(self) -> int:
        return ceil_div(self.count, self.variant.rows)


def rows_along(ctx: Context, dim: int, held: int, rereads: bool = False, **tensors: TensorSpec) -> Rows:
    """For tensors of one shape that is not empty, and a kernel that keeps `held` tiles at once."""
    views = {name: _three_dimensional(ctx, tensor, dim) for name, tensor in tensors.items()}
    first = next(iter(views.values()))
    outer, width, inner = first.shape
    require(width < INT32_LIMIT, "a dimension is too long")
    along = 2 if inner > 1 else 1
    vectorised = first.shape[along] % 16 == 0 and all(
        x.aligned and x.strides[along] == 1 and all(step % 16 == 0 for step in x.strides[:along])
        for x in views.values()
    )
    gathered = width > 1 and any(x.strides[1] != 1 for x in views.values())
    real = math_dtype(first.dtype)
    held *= real.itemsize // 4
    problem = Problem(
        outer * inner, width, first.dtype.itemsize, inner > 1, vectorised, gathered, held, rereads
    )
    default = default_variant(problem, ctx.target)
    variant = ctx.choose(problem.shape_class, default, lambda: candidates(problem, ctx.target))
    arguments: dict[str, Any] = {"rows": outer * inner, "width": width, "inner": inner}
    for name, view in views.items():
        arguments |= strided(name, view, "outer", "col", "inner")
    index = ctx.index_type(*views.values(), TensorSpec.dense(first.shape, first.dtype))
    arguments |= {"ROWS": variant.rows, "BLOCK": variant.block, "REAL": triton_dtype(real), "INDEX": index}
    return Rows(variant, outer * inner, width, arguments)


def _three_dimensional(ctx: Context, x: TensorSpec, dim: int) -> TensorSpec:
    """As (the dimensions before `dim`, `dim`, those after): a view if there is one, else a copy."""
    x = x if x.ndim else x.unsqueeze(0)
    cuts = (slice(dim), slice(dim, dim + 1), slice(dim + 1, None))
    parts = [x.view(x.shape[cut], x.strides[cut]).coalesced() for cut in cuts]
    if any(part.ndim > 1 for part in parts):
        return _three_dimensional(ctx, contiguous_copy(ctx, x), dim)
    return x.view([math.prod(part.shape) for part in parts], [sum(part.strides) for part in parts])
