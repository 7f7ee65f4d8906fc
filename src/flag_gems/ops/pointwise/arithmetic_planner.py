"""The arithmetic ops, which check their numbers or choose a function by them."""

from dataclasses import replace
from typing import Any

import torch

from flag_gems.ops.mapping.operands import Constant, Inside
from flag_gems.ops.pointwise import arithmetic_kernels as kernels
from flag_gems.ops.pointwise import cases, math_kernels
from flag_gems.ops.pointwise.declaration import light_op, three_forms
from flag_gems.ops.pointwise.promotion import (
    ARITHMETIC,
    FLOAT,
    NUMBERS,
    SAME_FLOAT,
    SAME_NUMBER,
    Input,
    Rule,
)
from flag_gems.ops.pointwise.template import apply, common_dtype
from flag_gems.runtime.context import Context
from flag_gems.runtime.math_library import WHOLE_LIBRARY
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.scalars import Scalar, fits, kind_of
from flag_gems.runtime.specs import TensorSpec, equals

Out = TensorSpec | None

_BOTH = ("x", "y")
_QUOTIENT = replace(NUMBERS, rounds_scalars=False)


@light_op("add", three_forms("add", "Tensor", "out"), cases.of(2), (*_BOTH, "alpha"))
def add(ctx: Context, x: Input, y: Input, *, alpha: Scalar = 1, out: Out = None) -> TensorSpec:
    return _sum(ctx, kernels.add, x, y, alpha, out)


@light_op("sub", three_forms("sub", "Tensor", "out"), cases.of(2), (*_BOTH, "alpha"))
def sub(ctx: Context, x: Input, y: Input, *, alpha: Scalar = 1, out: Out = None) -> TensorSpec:
    return _sum(ctx, kernels.sub, x, y, alpha, out)


@light_op("rsub", ("rsub.Tensor",), cases.of(2), (*_BOTH, "alpha"))
def rsub(ctx: Context, x: Input, y: Input, *, alpha: Scalar = 1) -> TensorSpec:
    return _sum(ctx, kernels.sub, y, x, alpha, None)


def _sum(ctx: Context, function: Any, x: Input, y: Input, alpha: Scalar, out: Out) -> TensorSpec:
    dtype, kind = common_dtype(ctx, ARITHMETIC, (x, y)), kind_of(alpha)
    suits = dtype == torch.bool if kind is bool else kind is int or dtype.is_floating_point
    require(suits and fits(alpha, dtype), "alpha does not suit the dtype")
    require(function is kernels.add or not any(map(_is_bool, (x, y))), "bool cannot be subtracted")
    if dtype == torch.bool:
        alpha = int(not equals(alpha, 0))
    return apply(ctx, function, ARITHMETIC, (x, y), [None if equals(alpha, 1) else alpha], out=out)


def _is_bool(x: Input) -> bool:
    return x.dtype == torch.bool if isinstance(x, TensorSpec) else kind_of(x) is bool


@light_op("mul", three_forms("mul", "Tensor", "out"), cases.broadcasts, _BOTH)
def mul(ctx: Context, x: Input, y: Input, *, out: Out = None) -> TensorSpec:
    return apply(ctx, kernels.mul, ARITHMETIC, (x, y), out=out)


@declare(
    "div",
    aten=(*three_forms("div", "Tensor", "out"), *three_forms("div", "Tensor_mode", "out_mode")),
    reference=torch.div,
    heavy=False,
    runtime_scalars=_BOTH,
    cases=cases.each(cases.of(2), cases.of(2, rounding_mode="trunc")),
)
def div(ctx: Context, x: Input, y: Input, *, rounding_mode: str | None = None, out: Out = None) -> TensorSpec:
    if rounding_mode is None:
        return apply(ctx, math_kernels.divide, replace(ARITHMETIC, result="float"), (x, y), out=out)
    require(rounding_mode in ("floor", "trunc"), "no such rounding_mode")
    function = kernels.floor_divide if rounding_mode == "floor" else kernels.trunc_divide
    return _division(ctx, function, _QUOTIENT, x, y, out)


@light_op("floor_divide", ("floor_divide", "floor_divide.out", "floor_divide_.Tensor"), cases.of(2), _BOTH)
def floor_divide(ctx: Context, x: Input, y: Input, *, out: Out = None) -> TensorSpec:
    return _division(ctx, kernels.floor_divide, _QUOTIENT, x, y, out)


@light_op("fmod", three_forms("fmod", "Tensor"), cases.of(2), _BOTH)
def fmod(ctx: Context, x: Input, y: Input, *, out: Out = None) -> TensorSpec:
    return _division(ctx, kernels.fmod, NUMBERS, x, y, out)


@light_op("remainder", (*three_forms("remainder", "Tensor"), "remainder.Scalar_Tensor"), cases.of(2), _BOTH)
def remainder(ctx: Context, x: Input, y: Input, *, out: Out = None) -> TensorSpec:
    return _division(ctx, kernels.remainder, NUMBERS, x, y, out)


def _division(ctx: Context, function: Any, rule: Rule, x: Input, y: Input, out: Out) -> TensorSpec:
    exact = WHOLE_LIBRARY.value or function is kernels.trunc_divide
    require(exact or not common_dtype(ctx, rule, (x, y)).is_floating_point, "this chip has no exact fmod")
    # Dividing an integer by zero is an error on the CPU, and gives any value on a GPU.
    return apply(ctx, function, rule, (x, y), [Inside()], out=out, cost=2, checks=ctx.conditions.on_cpu)


@light_op("addcmul", three_forms("addcmul"), cases.of(3), ("value",))
def addcmul(
    ctx: Context, x: TensorSpec, a: TensorSpec, b: TensorSpec, *, value: Scalar = 1, out: Out = None
) -> TensorSpec:
    return apply(ctx, kernels.addcmul, NUMBERS, (x, a, b), [value], out=out)


@light_op("addcdiv", three_forms("addcdiv"), cases.of(3), ("value",))
def addcdiv(
    ctx: Context, x: TensorSpec, a: TensorSpec, b: TensorSpec, *, value: Scalar = 1, out: Out = None
) -> TensorSpec:
    require(a.dtype.is_floating_point or b.dtype.is_floating_point, "it does not divide integers")
    return apply(ctx, kernels.addcdiv, FLOAT, (x, a, b), [value], out=out)


@light_op(
    "lerp", (*three_forms("lerp", "Scalar"), *three_forms("lerp", "Tensor")), cases.of(2, 0.1), ("weight",)
)
def lerp(ctx: Context, start: TensorSpec, end: TensorSpec, weight: Input, *, out: Out = None) -> TensorSpec:
    require(start.dtype == end.dtype, "dtypes differ")
    if not isinstance(weight, TensorSpec):
        return apply(ctx, kernels.lerp, SAME_FLOAT, (start, end), [weight], out=out)
    require(weight.dtype == start.dtype or (start.ndim and not weight.ndim), "dtypes differ")
    ctx.require_dtypes(FLOAT.dtypes, start)
    return apply(ctx, kernels.lerp, SAME_FLOAT, (start, end, weight), out=out)


@light_op(
    "pow",
    ("pow.Tensor_Tensor", "pow.Tensor_Tensor_out", "pow_.Tensor", "pow.Scalar", "pow.Scalar_out"),
    cases.of(2),
    ("base",),
)
def power(ctx: Context, base: Input, exponent: TensorSpec, *, out: Out = None) -> TensorSpec:
    if not isinstance(base, TensorSpec):  # ATen allocates this one's result contiguous.
        out = ctx.output(out, exponent.shape, common_dtype(ctx, NUMBERS, (base, exponent)))
    return apply(ctx, kernels.pow, NUMBERS, (base, exponent), out=out, cost=4)


@light_op("pow_number", ("pow.Tensor_Scalar", "pow.Tensor_Scalar_out", "pow_.Scalar"), cases.of(1, 2))
def power_of_number(ctx: Context, base: TensorSpec, exponent: int | float, *, out: Out = None) -> TensorSpec:
    """The exponent is a constant of the plan, since the usual ones have far cheaper functions."""
    dtype = common_dtype(ctx, NUMBERS, (base, exponent))
    require(
        base.dtype.is_floating_point or type(exponent) is float or exponent >= 0, "a negative integer power"
    )
    require(fits(exponent, dtype), "a number overflows the dtype")
    if dtype == base.dtype or dtype.is_floating_point:
        rule = replace(SAME_NUMBER, result="float") if dtype.is_floating_point else SAME_NUMBER
        if root := {0.5: math_kernels.sqrt, -0.5: math_kernels.rsqrt}.get(exponent):
            return apply(ctx, root, rule, (base,), out=out)
        if exponent in (-2, -1, 0, 1, 2, 3):
            return apply(ctx, kernels.small_power, rule, (base,), [Constant(int(exponent))], out=out)
    return apply(ctx, kernels.pow, SAME_NUMBER, (base, exponent), out=out, cost=4)


@light_op("round_decimals", three_forms("round", "decimals"), cases.of(1, decimals=2))
def round_decimals(ctx: Context, x: TensorSpec, *, decimals: int, out: Out = None) -> TensorSpec:
    require(abs(decimals) <= 308, "a number overflows the dtype")
    parameters = 10.0 ** abs(decimals), Constant(decimals < 0)
    return apply(ctx, math_kernels.round_decimals, SAME_FLOAT, (x,), parameters, out=out)
