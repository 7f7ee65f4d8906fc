"""Ops that choose among their inputs: clamp, where and masked_fill."""

from dataclasses import replace

import torch

from flag_gems.ops.mapping.operands import As
from flag_gems.ops.mapping.planner import map_elements
from flag_gems.ops.pointwise import cases
from flag_gems.ops.pointwise import logic_kernels as kernels
from flag_gems.ops.pointwise.declaration import light_op, three_forms
from flag_gems.ops.pointwise.promotion import ANY, SAME_NUMBER, Input
from flag_gems.ops.pointwise.template import (
    apply,
    broadcast_shape,
    common_dtype,
    require_elementwise_writable,
)
from flag_gems.ops.tile.sizes import ALL_DTYPES
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.scalars import Scalar, fits, within
from flag_gems.runtime.specs import TensorSpec

Out = TensorSpec | None

_BOUNDS = ("low", "high")


@light_op("clamp", (*three_forms("clamp"), *three_forms("clamp", "Tensor")), cases.of(1, 0, 6), _BOUNDS)
def clamp(
    ctx: Context, x: TensorSpec, low: Input | None = None, high: Input | None = None, *, out: Out = None
) -> TensorSpec:
    bounds = [bound for bound in (low, high) if bound is not None]
    require(bounds, "there is no bound")
    numbers = [bound for bound in bounds if not isinstance(bound, TensorSpec)]
    rule = SAME_NUMBER if numbers or len(bounds) == 2 else ANY
    dtype = common_dtype(ctx, rule, (x, *bounds))
    require(all(fits(number, dtype) for number in numbers), "a number overflows the dtype")
    function = kernels.minimum if low is None else kernels.maximum if high is None else kernels.clamp
    return apply(ctx, function, rule, (x, *bounds), out=out)


@light_op("hardtanh", three_forms("hardtanh"), cases.of(1, 0, 6), _BOUNDS)
def hardtanh(
    ctx: Context, x: TensorSpec, low: Scalar = -1, high: Scalar = 1, *, out: Out = None
) -> TensorSpec:
    dtype = common_dtype(ctx, SAME_NUMBER, (x,))
    suit = (fits(bound, dtype) and (dtype.is_signed or within(bound, 0)) for bound in (low, high))
    require(all(suit), "a number overflows the dtype")
    return apply(ctx, kernels.clamp, SAME_NUMBER, (x,), (low, high), out=out)


@light_op("where", ("where.self", "where.self_out"), cases.where)
def where(
    ctx: Context, condition: TensorSpec, x: TensorSpec, y: TensorSpec, *, out: Out = None
) -> TensorSpec:
    require(condition.dtype == torch.bool, "the condition is not bool")
    rule = replace(ANY, casts_out=False, widens=False)
    return apply(ctx, kernels.where, rule, (x, y), out=out, condition=condition)


@light_op(
    "masked_fill",
    ("masked_fill.Scalar", "masked_fill.Tensor", "masked_fill_.Scalar", "masked_fill_.Tensor"),
    cases.masked_fill,
    ("value",),
)
def masked_fill(
    ctx: Context, x: TensorSpec, mask: TensorSpec, value: Input, *, out: Out = None
) -> TensorSpec:
    """One pass, where PyTorch's plain form clones and then fills."""
    require(
        mask.dtype == torch.bool and not (mask.on_host or x.on_host), "the mask is not bool, or is elsewhere"
    )
    tensors = [x, mask]
    if isinstance(value, TensorSpec):
        require(not value.ndim, "the value is not 0-dim")
        tensors.append(value)
    ctx.require_dtypes(ALL_DTYPES, *tensors)
    require(isinstance(value, TensorSpec) or fits(value, x.dtype), "a number overflows the dtype")
    out = ctx.output(out, broadcast_shape(tensors), x.dtype)
    require_elementwise_writable(ctx, out, *tensors)
    map_elements(ctx, kernels.masked_fill, [out], x, mask, As(value, x.dtype))
    return out
