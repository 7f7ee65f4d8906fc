"""Which elements of a table some indices select. Every gather and scatter is described this way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from flag_gems.backends import Target
from flag_gems.ops.indexing import kernels
from flag_gems.ops.sorting.ops import sort_rows
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import ALIGNMENT, Scalar, TensorSpec
from flag_gems.templates.elementwise import broadcast_shape
from flag_gems.templates.mapping import (
    Addresses,
    As,
    Compact,
    Constant,
    Inside,
    Operand,
    Position,
    Table,
    as_matrix,
    copy,
    fill,
    map_elements,
)
from flag_gems.templates.sizes import ceil_div, gather_cost, math_dtype, power_of_two, triton_dtype


@dataclass(frozen=True)
class Axis:
    """An indexed dimension of the table."""

    index: TensorSpec
    size: int
    step: int


@dataclass(frozen=True)
class Selection:
    """An element of `shape` lies in the table at its position times `steps`, plus each index times its step.

    The indices broadcast to `shape`.
    """

    table: TensorSpec
    shape: tuple[int, ...]
    steps: tuple[int, ...]
    axes: tuple[Axis, ...]
    wraps: bool = False
    """Whether a negative index counts from the end."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def addresses(self) -> Addresses:
        return Addresses(self.table, self.steps)

    def require_checkable(self) -> None:
        """Indices are checked as they are followed. Some of PyTorch's kernels check them even if none is."""
        has_indices = all(axis.index.numel for axis in self.axes)
        require(self.numel or not (self.axes and has_indices), "the indices select no element")

    def lookup(self, ctx: Context) -> list[Operand]:
        """The operands with which a function of kernels.py follows the indices. It has room for two."""
        axes = list(self.axes)
        while len(axes) > 2:
            axes[:2] = [self._merged(ctx, axes[:2])]
        own = [operand for axis in axes for operand in (Compact(axis.index), axis.size, axis.step)]
        offset_type = triton_dtype(counting_dtype(ctx, self.table.span))
        return [Inside(), *own, *[None] * (6 - len(own)), Constant(self.wraps), Constant(offset_type)]

    def as_axis(self, ctx: Context, skipped: int | None = None, checks: bool = True) -> Axis:
        """One contiguous index for all of this. It holds the axis's size where an index is bad or skipped."""
        # The largest step, so that kernels still see that rows are aligned.
        unit = math.gcd(*self.steps, *(axis.step for axis in self.axes)) or 1
        size = self.table.span // unit + 1
        index = ctx.empty(self.shape, counting_dtype(ctx, size))
        base = Position(tuple(step // unit for step in self.steps))
        in_units = replace(self, axes=tuple(replace(axis, step=axis.step // unit) for axis in self.axes))
        operands = base, skipped, size, *in_units.lookup(ctx)
        map_elements(ctx, kernels.destinations, [index], *operands, checks_indices=checks)
        return Axis(index, size, unit)

    def _merged(self, ctx: Context, axes: Sequence[Axis]) -> Axis:
        shape = broadcast_shape([axis.index for axis in axes])
        return replace(self, shape=shape, steps=(0,) * len(shape), axes=tuple(axes)).as_axis(ctx)


def counting_dtype(ctx: Context, largest: int) -> torch.dtype:
    return torch.int64 if largest >= INT32_LIMIT or ctx.conditions.forced.get("wide") else torch.int32


def at_least_1d(x: TensorSpec) -> TensorSpec:
    return x if x.ndim else x.unsqueeze(0)


def require_index(index: TensorSpec) -> None:
    require(index.dtype in (torch.int32, torch.int64), "an index is neither int32 nor int64")


def require_on_device(*tensors: TensorSpec) -> None:
    require(not any(x.on_host for x in tensors), "tensors are on different devices")


def elements_along(table: TensorSpec, dim: int, index: TensorSpec) -> Selection:
    """`table[i, index[i, j]]` for dimension 1, as in gather and scatter."""
    table, index = at_least_1d(table), at_least_1d(index)
    require_index(index)
    require(index.ndim == table.ndim, "the index has another rank than self")
    fits = all(index.shape[other] <= table.shape[other] for other in range(table.ndim) if other != dim)
    require(fits, "the index is larger than self")
    return _along(table, dim, index, index.shape)


def slices_along(table: TensorSpec, dim: int, index: TensorSpec) -> Selection:
    """`table[:, index]` for dimension 1, as in index_select."""
    table, index = at_least_1d(table), at_least_1d(index)
    require_index(index)
    require(index.ndim == 1, "the index is not a vector")
    trailing = table.ndim - dim - 1
    column = index.view((*index.shape, *[1] * trailing), (*index.strides, *[0] * trailing))
    return _along(table, dim, column, (*table.shape[:dim], index.numel, *table.shape[dim + 1 :]))


def _along(table: TensorSpec, dim: int, index: TensorSpec, shape: tuple[int, ...]) -> Selection:
    require(table.shape[dim] or not index.numel, "an empty dimension is indexed")
    strides = table.expand(table.shape).strides
    steps = (*strides[:dim], 0, *strides[dim + 1 :])
    return Selection(table, shape, steps, (Axis(index, table.shape[dim], strides[dim]),))


# What a scatter does with the values that meet in one element.

Reduction = Literal["last", "sum", "prod", "mean", "amax", "amin"]


@dataclass(frozen=True)
class Combination:
    reduction: Reduction
    include_self: bool = True
    """Whether the element's old value takes part."""
    scale: Scalar | None = None
    """A factor for the values of a sum."""


REPLACE = Combination("last", include_self=False)
ADD = Combination("sum")


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """At least 32 bits, which is also what portable atomics need."""
    return math_dtype(dtype) if dtype.is_floating_point or dtype.itemsize >= 4 else torch.int32


# The tile of a kernel whose lanes each fold a run of rows into one.


@dataclass(frozen=True)
class RunTile:
    rows: int
    cols: int
    unroll: int
    """Rows that a lane asks for at once, to hide the latency of index, then row."""
    programs: int

    @property
    def constants(self) -> dict[str, Any]:
        return {"ROWS": self.rows, "COLS": self.cols, "UNROLL": self.unroll}


def run_tile(runs: int, matrix: TensorSpec, target: Target, usually_long: bool = False) -> RunTile:
    """`matrix` holds the rows to fold. The sizes are reasoned, not measured."""
    width, unroll = matrix.shape[1], 1
    if target.sizes_tiles_per_call:
        cols = power_of_two(width, most=target.max_block)
        rows = power_of_two(runs, most=target.max_block // cols)
    elif target.has_vector_buffer:
        # Never one row, whose index would be a tensor of one element.
        elements = target.max_block // 2 // (1 if matrix.strides[1] == 1 else gather_cost(target))
        cols = power_of_two(width, most=elements // 2)
        rows = min(elements // cols, 128)
    else:
        # Four warps whose threads move 16 bytes each. A tile waits for its longest run, so it has few.
        threads, unroll = 4 * target.warp_size, 8 if usually_long else 4
        if not (matrix.aligned and matrix.strides[1] == 1):
            unroll = 2  # Each element then takes a register and an address of its own.
        per_thread = min(power_of_two(width), ALIGNMENT // max(matrix.dtype.itemsize, 2))
        cols = power_of_two(width, most=threads * per_thread)
        rows = threads * per_thread // cols
    return RunTile(rows, cols, unroll, ceil_div(runs, rows) * ceil_div(width, cols))


# A scatter with no races and no atomics: sort the rows by destination, then fold each run of them.

_SHORTEST_CHUNK = 64
"""Up to this many entries, a loop over all of them costs less than another launch."""
_MANY_ENTRIES = 4096
"""For each element of a row. An estimate, not a measurement."""


def combine_in_order(
    ctx: Context,
    selection: Selection,
    values: TensorSpec,
    how: Combination,
    skipped: int | None = None,
    checks: bool = True,
) -> None:
    """Values whose index is `skipped` are dropped, and without `checks` so are those whose index is bad."""
    table = selection.table
    row_dims = _row_dims(selection)
    entry_dims = [dim for dim in range(len(selection.shape)) if dim not in row_dims]
    rows = as_matrix(ctx, values.expand(selection.shape).permute(*entry_dims, *row_dims), len(entry_dims))
    entries, width = rows.shape
    if entries > _MANY_ENTRIES * width:
        ctx.why_slower = "sorting is most of the work, and a radix sort makes fewer passes"

    destinations = _row_starts(selection, entry_dims).as_axis(ctx, skipped, checks)
    keys, order = sort_rows(ctx, destinations.index.view((entries,), (1,)))
    lengths = ctx.empty((entries,), counting_dtype(ctx, entries))
    search = Table(keys), entries, entries.bit_length()
    operands = keys, Position((1,)), *search, destinations.size, Inside()
    map_elements(ctx, kernels.run_lengths, [lengths], *operands, cost=4)

    accumulator = accumulator_dtype(table.dtype)
    chunk = max(math.isqrt(entries), _SHORTEST_CHUNK)
    chunks = ceil_div(entries, chunk)
    partials = ctx.empty((chunks, width), accumulator) if chunks > 1 and how.reduction != "last" else None
    shared = {
        **strided("values", rows, "row", "col"),
        "order": order,
        "lengths": lengths,
        "partials": partials,
        "chunk": chunk,
        "width": width,
        "REDUCTION": how.reduction,
        "INDEX": ctx.index_type(table, rows, partials),
    }
    if partials is not None:
        tile = run_tile(chunks, rows, ctx.target)
        ctx.launch(kernels.fold_chunks, tile.programs, chunks=chunks, **shared, **tile.constants)
    tile = run_tile(entries, rows, ctx.target)
    ctx.launch(
        kernels.fold_runs,
        tile.programs,
        table=table,
        table_row=destinations.step,
        table_col=selection.steps[row_dims[-1]] if row_dims else 0,
        keys=keys,
        scale=None if how.scale is None else ctx.number(how.scale, accumulator),
        entries=entries,
        INCLUDE_SELF=how.include_self,
        ACCUMULATOR=triton_dtype(accumulator),
        **shared,
        **tile.constants,
    )


def _row_dims(selection: Selection) -> list[int]:
    """The last dimensions along which no index changes, as many as one stride of the table spans."""
    shape, steps = selection.shape, selection.steps
    index_strides = [axis.index.expand(shape).strides for axis in selection.axes]
    dims: list[int] = []
    for dim in reversed(range(len(shape))):
        moves_alone = shape[dim] > 1 and steps[dim] and not any(own[dim] for own in index_strides)
        if moves_alone and (not dims or steps[dim] == steps[dims[0]] * shape[dims[0]]):
            dims.insert(0, dim)
    return dims


def _row_starts(selection: Selection, entry_dims: list[int]) -> Selection:
    def kept(own: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(own[dim] for dim in entry_dims)

    shape = kept(selection.shape)
    axes = (
        replace(axis, index=axis.index.view(shape, kept(axis.index.expand(selection.shape).strides)))
        for axis in selection.axes
    )
    return replace(selection, shape=shape, steps=kept(selection.steps), axes=tuple(axes))


# The one gather.


def read(ctx: Context, selection: Selection, out: TensorSpec) -> TensorSpec:
    selection.require_checkable()
    if selection.numel:
        operands = selection.addresses, *selection.lookup(ctx)
        map_elements(ctx, kernels.gather, [out.expand(selection.shape)], *operands, checks_indices=True)
    return out


# The one scatter. It stores or adds atomically where any order will do, and else combines sorted runs.

Values = TensorSpec | Scalar
"""A tensor that broadcasts to the selection's shape, or one number for all of it."""


def write(
    ctx: Context, selection: Selection, values: Values, how: Combination, deterministic: bool = False
) -> None:
    """`deterministic` marks an op that is so whatever torch's setting."""
    selection.require_checkable()
    if not selection.numel:
        return
    table = selection.table
    deterministic |= ctx.conditions.deterministic
    is_uniform = not isinstance(values, TensorSpec) or not any(values.expand(values.shape).strides)
    adds_in_any_order = how.reduction == "sum" and not (deterministic and table.dtype.is_floating_point)
    if how.reduction == "last" and (is_uniform or not deterministic):
        _store(ctx, selection, values)
    elif adds_in_any_order and table.dtype.itemsize >= 4:
        _add(ctx, selection, values, how)
    elif adds_in_any_order and table.packed and table.numel <= 2 * selection.numel:
        ctx.why_slower = "narrow types are summed in a 32-bit copy"
        wide = copy(ctx, table, ctx.empty_strided(table.shape, table.strides, accumulator_dtype(table.dtype)))
        _add(ctx, replace(selection, table=wide), _as_tensor(ctx, values, table.dtype), how)
        copy(ctx, wide, table)
    else:
        if not deterministic:
            ctx.why_slower = "it sorts where PyTorch uses atomics"
        combine_in_order(ctx, selection, _as_tensor(ctx, values, table.dtype), how)


def _as_tensor(ctx: Context, values: Values, dtype: torch.dtype) -> TensorSpec:
    if not isinstance(values, TensorSpec):
        return fill(ctx, ctx.empty((), dtype), values)
    return copy(ctx, values, ctx.empty((), dtype)) if values.on_host else values


def _store(ctx: Context, selection: Selection, values: Values) -> None:
    _map(ctx, kernels.scatter, selection, As(values, selection.table.dtype))


def _add(ctx: Context, selection: Selection, values: Values, how: Combination) -> None:
    dtype = selection.table.dtype
    if not how.include_self:
        _store(ctx, selection, 0)
    scale = None if how.scale is None else As(how.scale, dtype)
    _map(ctx, kernels.scatter_add, selection, As(values, dtype), scale)


def _map(ctx: Context, function: object, selection: Selection, *leading: Operand) -> None:
    # The table is last: lanes follow the first operand's memory order, and its steps omit the indexed one.
    operands = *leading, *selection.lookup(ctx), selection.addresses
    map_elements(ctx, function, [], *operands, shape=selection.shape, checks_indices=True)
