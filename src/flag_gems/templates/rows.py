"""The one row tiler: how much of a matrix a program holds, for softmax, the losses, norms and reductions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from flag_gems.backends import Target
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.mapping import contiguous_copy
from flag_gems.templates.sizes import ceil_div, gather_cost, math_dtype, power_of_two, triton_dtype, warps_for


@dataclass(frozen=True)
class RowVariant:
    rows: int
    block: int
    """Columns held at once; a wider row is looped over."""
    warps: int
    splits: int = 1
    """Programs that share one row."""
    programs_per_processor: int = 1
    """For a kernel whose programs stay resident, each with a running sum over the rows."""
    stages: int = 1
    """With so few programs, only loading the next rows early keeps memory busy."""


@dataclass(frozen=True)
class RowProblem:
    rows: int
    width: int
    itemsize: int
    vectorised: bool
    """Whether rows can be read 16 bytes at a time. Otherwise each element needs an address register."""
    gathered: bool
    """Whether some row's elements are not adjacent."""
    held: int
    """How many tiles a program keeps at once, with a tile of fp64 as two."""
    shrink: int
    """How much less than its capacity a program takes of a row that does not fit."""
    columnar: bool = False
    """Whether it is neighbouring rows that are adjacent in memory."""
    splits_rows: bool = False
    """Whether the kernel lets programs share a row."""
    streamed: int = 0
    """How many matrices a kernel with resident programs reads."""
    lean_loop: bool = False
    """Whether the loop over a long row holds so little that twice the warps have registers."""
    lone_warp: bool = False
    """Whether one warp has the registers for a usual tile."""

    @property
    def shape_class(self) -> str:
        access = " columnar" if self.columnar else " gathered" if self.gathered else ""
        access += "" if self.vectorised or (self.gathered and not self.splits_rows) else " unaligned"
        return f"{self.itemsize * 8}bit{access} rows{power_of_two(self.rows)} width{power_of_two(self.width)}"


USUAL_TILE = 2048
"""Elements for a program of threads whose rows are short."""


def fit_tile(count: int, width: int, capacity: int, least_rows: int = 1) -> tuple[int, int]:
    """Rows and columns: as much of each row as leaves room for `least_rows`, then as many rows as fit."""
    block = power_of_two(width, most=max(capacity // least_rows, 1))
    return power_of_two(count, most=capacity // block), block


def tile_capacity(elements: int, target: Target, vectorised: bool, gathered: bool) -> int:
    return elements // (1 if vectorised else 2) // (gather_cost(target) if gathered else 1)


def tile_warps(rows: int, block: int, vectorised: bool, target: Target) -> int:
    return warps_for(rows * block, 16 if vectorised else 8, target.warp_size)


def default_variant(problem: RowProblem, target: Target) -> RowVariant:
    # The limits keep each kernel within its registers on sm_90, as `flaggems audit` shows.
    most = tile_capacity(target.max_block // problem.held, target, problem.vectorised, problem.gathered)
    # Columnar tiles are at least one 128-byte line of memory tall.
    least = power_of_two(problem.rows, most=min(128 // problem.itemsize, most)) if problem.columnar else 1
    fits = power_of_two(problem.width) * least <= most
    _, block = fit_tile(problem.rows, problem.width, most if fits else most // problem.shrink, least)
    # On a chip the tile does not depend on the number of rows, so a new batch compiles nothing.
    rows = max(least, (min(most, USUAL_TILE) if target.has_threads else most) // block)
    may_split = problem.splits_rows and block < problem.width
    if target.sizes_tiles_per_call or may_split:
        rows = power_of_two(problem.rows, most=rows)
    splits, programs = 1, ceil_div(problem.rows, rows)
    if may_split and programs < target.processors * (2 if target.has_threads else 1):
        block = min(block, 1024) if target.has_threads and not problem.columnar else block
        splits = ceil_div(target.processors * (8 if target.has_threads else 1), programs)
    warps = tile_warps(rows, block, problem.vectorised, target)
    if problem.lean_loop and not fits and 2 * warps * target.warp_size <= 1024:
        warps *= 2
    if problem.lone_warp and problem.columnar and problem.vectorised and fits and rows * block <= USUAL_TILE:
        # More would share each row, exchange its sums through shared memory, and all finish it alike.
        warps = 1
    resident = max(1, 512 // (warps * target.warp_size)) if target.has_threads else 1
    stages = 1
    if problem.streamed and problem.vectorised and target.has_async_copy:
        stage_bytes = problem.streamed * rows * block * problem.itemsize * resident
        stages = min(3, 1 + target.shared_memory * 7 // 8 // stage_bytes)
    return RowVariant(rows, block, warps, splits, resident, stages)


def candidates(problem: RowProblem, target: Target) -> Iterator[RowVariant]:
    default = default_variant(problem, target)
    yield default
    yield replace(default, rows=default.rows * 2)
    for warps in (default.warps // 2, default.warps * 2):
        if 1 <= warps * target.warp_size <= 1024:
            yield replace(default, warps=warps)
    if problem.lone_warp and problem.columnar:
        yield replace(default, warps=4, programs_per_processor=4)
    if default.block < problem.width:
        yield replace(default, block=default.block * 2)
        if problem.shrink == 1:
            yield replace(default, block=max(default.block // 2, 1))
    if problem.streamed:
        yield replace(default, programs_per_processor=default.programs_per_processor * 2)
        yield replace(default, stages=1)


def choose_variant(ctx: Context, problem: RowProblem, *others: RowVariant) -> RowVariant:
    """`others` are further candidates, which only this kernel can run."""
    default = default_variant(problem, ctx.target)
    return ctx.choose(problem.shape_class, default, lambda: (*candidates(problem, ctx.target), *others))


@dataclass(frozen=True)
class Rows:
    variant: RowVariant
    count: int
    width: int
    arguments: dict[str, Any]
    """What every kernel over these rows takes."""

    @property
    def tiles(self) -> int:
        return ceil_div(self.count, self.variant.rows)


def rows_along(
    ctx: Context, dim: int, held: int, rereads: bool = False, lone_warp: bool = False, **tensors: TensorSpec
) -> Rows:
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
    # Large programs mean few rows in flight, which the L2 cache can then keep for a second pass.
    shrink = (1 if rereads and inner == 1 else 4) if ctx.target.has_threads else 2
    problem = RowProblem(outer * inner, width, first.dtype.itemsize, vectorised, gathered, held, shrink)
    variant = choose_variant(ctx, replace(problem, columnar=inner > 1, splits_rows=True, lone_warp=lone_warp))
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
