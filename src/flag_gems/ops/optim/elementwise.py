"""Runs one of `foreach_kernels`' functions down lists, with the promotion of the op on single tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from flag_gems.ops.layout.formats import elementwise_strides
from flag_gems.ops.optim import foreach_kernels
from flag_gems.ops.optim.rows import Row, launch_rows, require_lists
from flag_gems.ops.optim.tiles import choose_variant
from flag_gems.ops.pointwise.promotion import result_type
from flag_gems.ops.pointwise.template import broadcast_shape
from flag_gems.ops.tile.dtypes import math_dtype, triton_dtype
from flag_gems.ops.tile.sizes import NUMERIC
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.scalars import Scalar, fits
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.triton_adapter.hooks import bind_hooks

Operand = Sequence[TensorSpec | Scalar] | TensorSpec | Scalar | None
"""A list, or one number or 0-dim tensor for all of its places."""


@dataclass(frozen=True)
class Formula:
    function: Any
    dtypes: Sequence[torch.dtype] = NUMERIC
    """Those that the operands may promote to."""
    to_float: bool = False
    """Whether integers give the default float."""


def apply(
    ctx: Context,
    formula: Formula,
    xs: list[TensorSpec],
    y: Operand = None,
    z: Operand = None,
    factor: list[Scalar] | Scalar = 1,
    *,
    in_place: bool,
) -> tuple[TensorSpec, ...] | None:
    require_lists(xs, y, z, factor)
    rows = []
    for place, x in enumerate(xs):
        arrays, singles = {"x": x}, {}
        for role, operand in (("y", y), ("z", z)):
            if isinstance(operand, list) and isinstance(array := operand[place], TensorSpec):
                arrays[role] = array
            elif operand is not None:
                singles["value"] = operand
        rows.append(_row(ctx, formula, arrays, singles | {"factor": factor}, place, in_place))
    body = bind_hooks(foreach_kernels.elementwise, function=formula.function)
    launch_rows(ctx, formula.function.fn.__name__, body, rows, choose_variant(ctx, xs))
    return None if in_place else tuple(row.written["out"] for row in rows)


def zero(ctx: Context, xs: list[TensorSpec]) -> None:
    rows = []
    for x in xs:
        numbers = {role: ctx.number(0, _arithmetic_dtype(x.dtype)) for role in ("value", "factor")}
        rows.append(Row(written={"out": x}, shared=numbers | _dtypes(x.dtype)))
    launch_rows(ctx, "zero", foreach_kernels.elementwise, rows, choose_variant(ctx, xs))


def _row(
    ctx: Context,
    formula: Formula,
    arrays: dict[str, TensorSpec],
    singles: dict[str, Any],
    place: int,
    in_place: bool,
) -> Row:
    listed = {role: single[place] for role, single in singles.items() if isinstance(single, list)}
    singles = singles | listed
    operands = [*arrays.values(), *(single for role, single in singles.items() if role == "value")]
    common = result_type(operands, ctx.conditions.default_dtype)
    if formula.to_float and not common.is_floating_point:
        common = ctx.conditions.default_dtype
    ctx.require_dtypes(formula.dtypes, common)
    ctx.require_dtypes((*NUMERIC, torch.bool), *arrays.values())

    math = _arithmetic_dtype(common)
    own: dict[str, Any] = {}
    shared = _dtypes(common)
    for role, single in ({"value": 0} | singles).items():
        if isinstance(single, TensorSpec):
            require(not single.ndim, "a scalar tensor has dimensions")
            ctx.require_dtypes((*NUMERIC, torch.bool), single)
        else:
            require(fits(single, math_dtype(common)), "a scalar overflows the dtype")
        if isinstance(single, TensorSpec) and not single.on_host:
            shared["value_tensor"] = single
        else:
            (own if role in listed else shared)[role] = ctx.number(single, math)

    x, shape = arrays["x"], broadcast_shape(list(arrays.values()))
    if not in_place:
        out = ctx.empty_strided(shape, elementwise_strides(shape, list(arrays.values())), common)
        return Row(written={"out": out}, read=arrays, own=own, shared=shared)
    require(shape == x.shape, "the result has another shape than self")
    require(torch.can_cast(common, x.dtype), "the result cannot be cast to self's dtype")
    return Row(updated={"x": arrays.pop("x")}, read=arrays, own=own, shared=shared)


def _arithmetic_dtype(common: torch.dtype) -> torch.dtype:
    return torch.int32 if common == torch.bool else math_dtype(common)


def _dtypes(common: torch.dtype) -> dict[str, Any]:
    return {"COMMON": triton_dtype(common), "MATH": triton_dtype(_arithmetic_dtype(common))}
