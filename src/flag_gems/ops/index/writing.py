"""The one scatter. It stores or adds atomically where any order will do, and else combines sorted runs."""

from dataclasses import replace

import torch

from flag_gems.ops.index import kernels
from flag_gems.ops.index.combination import Combination, accumulator_dtype
from flag_gems.ops.index.runs import combine_in_order
from flag_gems.ops.index.selection import Selection
from flag_gems.ops.mapping.operands import As, Operand
from flag_gems.ops.mapping.planner import copy, fill, map_elements
from flag_gems.runtime.context import Context
from flag_gems.runtime.scalars import Scalar
from flag_gems.runtime.specs import TensorSpec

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
        ctx.weakness = "narrow types are summed in a 32-bit copy"
        wide = copy(ctx, table, ctx.empty_strided(table.shape, table.strides, accumulator_dtype(table.dtype)))
        _add(ctx, replace(selection, table=wide), _as_tensor(ctx, values, table.dtype), how)
        copy(ctx, wide, table)
    else:
        if not deterministic:
            ctx.weakness = "it sorts where PyTorch uses atomics"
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
