"""Which elements of a table some indices select. Every gather and scatter is described this way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from flag_gems.ops.index import kernels
from flag_gems.ops.mapping.operands import Addresses, Compact, Constant, Inside, Operand, Position
from flag_gems.ops.mapping.planner import map_elements
from flag_gems.ops.pointwise.template import broadcast_shape
from flag_gems.ops.tile.dtypes import triton_dtype
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec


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
