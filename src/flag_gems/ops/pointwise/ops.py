"""The elementwise ops that need a planner of their own."""

import functools
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from flag_gems.ops.pointwise import kernels, workloads
from flag_gems.ops.pointwise.declaration import cases_of, gradient_forms, three_forms
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.math_library import WHOLE_LIBRARY
from flag_gems.runtime.plan import ChipLacks, require
from flag_gems.runtime.specs import Scalar, TensorSpec, equals, fits, kind_of, within
from flag_gems.templates.conventions import (
    ANY,
    ARITHMETIC,
    FLOAT,
    NUMBERS,
    SAME_FLOAT,
    SAME_NUMBER,
    Input,
    Rule,
)
from flag_gems.templates.elementwise import apply, broadcast_shape, common_dtype, require_elementwise_writable
from flag_gems.templates.mapping import As, Constant, Inside, map_elements
from flag_gems.templates.sizes import ALL_DTYPES

# The arithmetic ops, which check their numbers or choose a function by them.

Out = TensorSpec | None

_BOTH = ("x", "y")
_HALVES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@declare(
    "add",
    aten=three_forms("add", "Tensor", "out"),
    heavy=False,
    runtime_scalars=(*_BOTH, "alpha"),
    cases=cases_of(2),
)
def add(ctx: Context, x: Input, y: Input, *, alpha: Scalar = 1, out: Out = None) -> TensorSpec:
    return _sum(ctx, kernels.add, x, y, alpha, out)


@declare(
    "sub",
    aten=three_forms("sub", "Tensor", "out"),
    heavy=False,
    runtime_scalars=(*_BOTH, "alpha"),
    cases=cases_of(2),
)
def sub(ctx: Context, x: Input, y: Input, *, alpha: Scalar = 1, out: Out = None) -> TensorSpec:
    return _sum(ctx, kernels.sub, x, y, alpha, out)


@declare("rsub", aten=("rsub.Tensor",), heavy=False, runtime_scalars=(*_BOTH, "alpha"), cases=cases_of(2))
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


@declare(
    "mul",
    aten=three_forms("mul", "Tensor", "out"),
    heavy=False,
    runtime_scalars=_BOTH,
    cases=workloads.broadcasts,
)
def mul(ctx: Context, x: Input, y: Input, *, out: Out = None) -> TensorSpec:
    return apply(ctx, kernels.mul, ARITHMETIC, (x, y), out=out)


@declare(
    "div",
    aten=(*three_forms("div", "Tensor", "out"), *three_forms("div", "Tensor_mode", "out_mode")),
    reference=torch.div,
    heavy=False,
    runtime_scalars=_BOTH,
    cases=functools.partial(workloads.variants, 2, [{}, {"rounding_mode": "trunc"}]),
)
def div(ctx: Context, x: Input, y: Input, *, rounding_mode: str | None = None, out: Out = None) -> TensorSpec:
    if rounding_mode is None:
        return apply(ctx, kernels.divide, replace(ARITHMETIC, result="float"), (x, y), out=out)
    require(rounding_mode in ("floor", "trunc"), "no such rounding_mode")
    if rounding_mode == "floor":
        return _division(ctx, kernels.floor_divide, _quotient(ctx, y), x, y, out)
    # ATen rounds a half quotient before it truncates, so 6.99 gives 7. By a number it divides in fp32.
    rounded_to = None if _is_number(ctx, y) else _HALVES.get(common_dtype(ctx, NUMBERS, (x, y)))
    return _division(ctx, kernels.trunc_divide, _quotient(ctx, y), x, y, out, Constant(rounded_to))


@declare(
    "floor_divide",
    aten=("floor_divide", "floor_divide.out", "floor_divide_.Tensor"),
    heavy=False,
    runtime_scalars=_BOTH,
    cases=cases_of(2),
)
def floor_divide(ctx: Context, x: Input, y: Input, *, out: Out = None) -> TensorSpec:
    return _division(ctx, kernels.floor_divide, _quotient(ctx, y), x, y, out)


@declare("fmod", aten=three_forms("fmod", "Tensor"), heavy=False, runtime_scalars=_BOTH, cases=cases_of(2))
def fmod(ctx: Context, x: Input, y: Input, *, out: Out = None) -> TensorSpec:
    return _division(ctx, kernels.fmod, NUMBERS, x, y, out)


@declare(
    "remainder",
    aten=(*three_forms("remainder", "Tensor"), "remainder.Scalar_Tensor"),
    heavy=False,
    runtime_scalars=_BOTH,
    cases=cases_of(2),
)
def remainder(ctx: Context, x: Input, y: Input, *, out: Out = None) -> TensorSpec:
    return _division(ctx, kernels.remainder, NUMBERS, x, y, out)


def _is_number(ctx: Context, x: Input) -> bool:
    """The CPU's kernels also take a tensor of one element for a number."""
    return (
        not isinstance(x, TensorSpec) or x.on_host or (ctx.conditions.on_cpu and x.nbytes == x.dtype.itemsize)
    )


def _quotient(ctx: Context, divisor: Input) -> Rule:
    """A number keeps its fp32 value only as the divisor."""
    return replace(NUMBERS, rounds_scalars=not _is_number(ctx, divisor))


def _division(
    ctx: Context, function: Any, rule: Rule, x: Input, y: Input, out: Out, *constants: Constant
) -> TensorSpec:
    exact = WHOLE_LIBRARY.value or function is kernels.trunc_divide
    if not exact and common_dtype(ctx, rule, (x, y)).is_floating_point:
        raise ChipLacks("this chip has no exact fmod")
    # Dividing an integer by zero is an error on the CPU, and gives any value on a GPU.
    return apply(
        ctx, function, rule, (x, y), [Inside(), *constants], out=out, cost=2, checks=ctx.conditions.on_cpu
    )


@declare("addcmul", aten=three_forms("addcmul"), heavy=False, runtime_scalars=("value",), cases=cases_of(3))
def addcmul(
    ctx: Context, x: TensorSpec, a: TensorSpec, b: TensorSpec, *, value: Scalar = 1, out: Out = None
) -> TensorSpec:
    return apply(ctx, kernels.addcmul, NUMBERS, (x, a, b), [value], out=out)


@declare("addcdiv", aten=three_forms("addcdiv"), heavy=False, runtime_scalars=("value",), cases=cases_of(3))
def addcdiv(
    ctx: Context, x: TensorSpec, a: TensorSpec, b: TensorSpec, *, value: Scalar = 1, out: Out = None
) -> TensorSpec:
    require(a.dtype.is_floating_point or b.dtype.is_floating_point, "it does not divide integers")
    return apply(ctx, kernels.addcdiv, FLOAT, (x, a, b), [value], out=out)


@declare(
    "lerp",
    aten=(*three_forms("lerp", "Scalar"), *three_forms("lerp", "Tensor")),
    heavy=False,
    runtime_scalars=("weight",),
    cases=cases_of(2, 0.1),
)
def lerp(ctx: Context, start: TensorSpec, end: TensorSpec, weight: Input, *, out: Out = None) -> TensorSpec:
    require(start.dtype == end.dtype, "dtypes differ")
    if not isinstance(weight, TensorSpec):
        return apply(ctx, kernels.lerp, SAME_FLOAT, (start, end), [weight], out=out)
    require(weight.dtype == start.dtype or (start.ndim and not weight.ndim), "dtypes differ")
    ctx.require_dtypes(FLOAT.dtypes, start)
    return apply(ctx, kernels.lerp, SAME_FLOAT, (start, end, weight), out=out)


@declare(
    "pow",
    aten=("pow.Tensor_Tensor", "pow.Tensor_Tensor_out", "pow_.Tensor", "pow.Scalar", "pow.Scalar_out"),
    heavy=False,
    runtime_scalars=("base",),
    cases=cases_of(2),
)
def power(ctx: Context, base: Input, exponent: TensorSpec, *, out: Out = None) -> TensorSpec:
    if not isinstance(base, TensorSpec):  # ATen allocates this one's result contiguous.
        out = ctx.output(out, exponent.shape, common_dtype(ctx, NUMBERS, (base, exponent)))
    return apply(ctx, kernels.pow, NUMBERS, (base, exponent), out=out, cost=4)


@declare(
    "pow_number",
    aten=("pow.Tensor_Scalar", "pow.Tensor_Scalar_out", "pow_.Scalar"),
    heavy=False,
    cases=cases_of(1, 2),
)
def power_of_number(ctx: Context, base: TensorSpec, exponent: int | float, *, out: Out = None) -> TensorSpec:
    """The exponent is a constant of the plan, since the usual ones have far cheaper functions."""
    dtype = common_dtype(ctx, NUMBERS, (base, exponent))
    require(
        base.dtype.is_floating_point or type(exponent) is float or exponent >= 0, "a negative integer power"
    )
    require(fits(exponent, dtype), "a number overflows the dtype")
    if dtype == base.dtype or dtype.is_floating_point:
        rule = replace(SAME_NUMBER, result="float") if dtype.is_floating_point else SAME_NUMBER
        if root := {0.5: kernels.sqrt, -0.5: kernels.rsqrt}.get(exponent):
            return apply(ctx, root, rule, (base,), out=out)
        if exponent in (-2, -1, 0, 1, 2, 3):
            return apply(ctx, kernels.small_power, rule, (base,), [Constant(int(exponent))], out=out)
    return apply(ctx, kernels.pow, SAME_NUMBER, (base, exponent), out=out, cost=4)


@declare("round_decimals", aten=three_forms("round", "decimals"), heavy=False, cases=cases_of(1, decimals=2))
def round_decimals(ctx: Context, x: TensorSpec, *, decimals: int, out: Out = None) -> TensorSpec:
    require(abs(decimals) <= 308, "a number overflows the dtype")
    parameters = 10.0 ** abs(decimals), Constant(decimals < 0)
    return apply(ctx, kernels.round_decimals, SAME_FLOAT, (x,), parameters, out=out)


# Ops that choose among their inputs: clamp, where and masked_fill.


_BOUNDS = ("low", "high")


@declare(
    "clamp",
    aten=(*three_forms("clamp"), *three_forms("clamp", "Tensor")),
    heavy=False,
    runtime_scalars=_BOUNDS,
    cases=cases_of(1, 0, 6),
)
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


@declare(
    "hardtanh", aten=three_forms("hardtanh"), heavy=False, runtime_scalars=_BOUNDS, cases=cases_of(1, 0, 6)
)
def hardtanh(
    ctx: Context, x: TensorSpec, low: Scalar = -1, high: Scalar = 1, *, out: Out = None
) -> TensorSpec:
    dtype = common_dtype(ctx, SAME_NUMBER, (x,))
    suit = (fits(bound, dtype) and (dtype.is_signed or within(bound, 0)) for bound in (low, high))
    require(all(suit), "a number overflows the dtype")
    return apply(ctx, kernels.clamp, SAME_NUMBER, (x,), (low, high), out=out)


@declare("where", aten=("where.self", "where.self_out"), heavy=False, cases=workloads.where)
def where(
    ctx: Context, condition: TensorSpec, x: TensorSpec, y: TensorSpec, *, out: Out = None
) -> TensorSpec:
    require(condition.dtype == torch.bool, "the condition is not bool")
    rule = replace(ANY, casts_out=False, widens=False)
    return apply(ctx, kernels.where, rule, (x, y), out=out, condition=condition)


@declare(
    "masked_fill",
    aten=("masked_fill.Scalar", "masked_fill.Tensor", "masked_fill_.Scalar", "masked_fill_.Tensor"),
    heavy=False,
    runtime_scalars=("value",),
    cases=workloads.masked_fill,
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


# The activations whose arguments choose a function or need a check.


def _by_approximation(approximate: str, exact: Any, fitted: Any) -> Any:
    require(approximate in ("none", "tanh"), "no such approximation")
    return exact if approximate == "none" else fitted


@declare(
    "gelu",
    aten=three_forms("gelu"),
    heavy=False,
    cases=functools.partial(workloads.variants, 1, [{}, {"approximate": "tanh"}]),
)
def gelu(ctx: Context, x: TensorSpec, *, approximate: str = "none", out: Out = None) -> TensorSpec:
    return apply(
        ctx, _by_approximation(approximate, kernels.gelu, kernels.gelu_tanh), SAME_FLOAT, (x,), out=out
    )


@declare(
    "gelu_backward",
    aten=gradient_forms("gelu_backward"),
    heavy=False,
    cases=functools.partial(workloads.variants, 2, [{}, {"approximate": "tanh"}]),
)
def gelu_backward(
    ctx: Context, grad: TensorSpec, x: TensorSpec, *, approximate: str = "none", out: Out = None
) -> TensorSpec:
    function = _by_approximation(approximate, kernels.gelu_backward, kernels.gelu_tanh_backward)
    return apply(ctx, function, FLOAT, (grad, x), out=out)


@declare(
    "leaky_relu_backward",
    aten=gradient_forms("leaky_relu_backward"),
    heavy=False,
    runtime_scalars=("slope",),
    cases=cases_of(2, 0.01, False),
)
def leaky_relu_backward(
    ctx: Context, grad: TensorSpec, x: TensorSpec, slope: Scalar, is_result: bool, *, out: Out = None
) -> TensorSpec:
    require(not is_result or within(slope, 0), "with a negative slope the result does not give the gradient")
    return apply(ctx, kernels.leaky_relu_backward, replace(FLOAT, swapped=True), (grad, x), [slope], out=out)


@declare(
    "elu_backward",
    aten=gradient_forms("elu_backward"),
    heavy=False,
    runtime_scalars=("alpha", "scale", "input_scale"),
    cases=workloads.elu_backward,
)
def elu_backward(
    ctx: Context,
    grad: TensorSpec,
    alpha: Scalar,
    scale: Scalar,
    input_scale: Scalar,
    is_result: bool,
    x: TensorSpec,
    *,
    out: Out = None,
) -> TensorSpec:
    require(not is_result or within(alpha, 0), "with a negative alpha the result does not give the gradient")
    parameters = [alpha, scale, input_scale, Constant(is_result)]
    return apply(ctx, kernels.elu_backward, FLOAT, (grad, x), parameters, out=out)
