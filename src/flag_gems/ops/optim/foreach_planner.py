"""The elementwise `_foreach_` ops that torch.optim's Adam, AdamW and SGD, and gradient clipping, call."""

from collections.abc import Callable
from typing import Any

import torch

from flag_gems.ops.optim import cases
from flag_gems.ops.optim import foreach_kernels as kernels
from flag_gems.ops.optim.cases import NUMBERS, TENSORS
from flag_gems.ops.optim.elementwise import Formula, Operand, apply, zero
from flag_gems.ops.optim.rows import require_lists
from flag_gems.ops.tile.sizes import ALL_DTYPES, ALL_FLOATS, NUMERIC
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import BumpVersions, require
from flag_gems.runtime.registry import Op, Planner, declare
from flag_gems.runtime.scalars import Scalar, fits, kind_of
from flag_gems.runtime.specs import TensorSpec

Tensors = list[TensorSpec]

_ARITHMETIC = ("Scalar", "List", "ScalarList", "Tensor")


def _foreach(name: str, variants: tuple[str, ...], *example: Any) -> Callable[[Planner], Op]:
    """One planner serves all the variants. `example` holds the arguments after `self` of the first."""
    return declare(
        f"foreach_{name}",
        aten=[f"_foreach_{name}.{variant}" for variant in variants] or [f"_foreach_{name}"],
        runtime_scalars=("other", "alpha", "value", "weight"),
        writes=("xs",) if name.endswith("_") else (),
        cases=cases.lists(TENSORS, *example),
    )


def _bump_versions(ctx: Context, xs: Tensors) -> None:
    ctx.steps.append(BumpVersions(tuple(x.slot for x in xs)))


def _in_place(ctx: Context, formula: Formula, xs: Tensors, *operands: Any, **factor: Any) -> None:
    apply(ctx, formula, xs, *operands, **factor, in_place=True)
    _bump_versions(ctx, xs)


def _items(operand: Operand) -> list[Any]:
    return operand if isinstance(operand, list) else [operand]


def _kinds(*operands: Operand) -> set[type]:
    def kind(x: Any) -> type:
        if not isinstance(x, TensorSpec):
            return kind_of(x)
        return float if x.dtype.is_floating_point else bool if x.dtype == torch.bool else int

    return {kind(x) for operand in operands for x in _items(operand)}


def _pairs(xs: Tensors, other: Operand) -> list[tuple[TensorSpec, Any]]:
    require_lists(xs, other)
    return list(zip(xs, other if isinstance(other, list) else [other] * len(xs), strict=True))


def _check_alpha(xs: Tensors, other: Operand, alpha: Scalar) -> None:
    for x, y in _pairs(xs, other):
        kinds = _kinds(x, y)
        suits = {float: float in kinds, bool: kinds == {bool}, int: True}[kind_of(alpha)]
        require(suits and fits(alpha, x.dtype), "alpha does not suit the dtype")


@_foreach("add", _ARITHMETIC, 0.5)
def add(ctx: Context, xs: Tensors, other: Operand, *, alpha: Scalar = 1) -> Any:
    _check_alpha(xs, other, alpha)
    return apply(ctx, Formula(kernels.add, ALL_DTYPES), xs, other, factor=alpha, in_place=False)


@_foreach("add_", ("List", "Scalar", "ScalarList", "Tensor"), TENSORS)
def add_(ctx: Context, xs: Tensors, other: Operand, *, alpha: Scalar = 1) -> None:
    _check_alpha(xs, other, alpha)
    _in_place(ctx, Formula(kernels.add, ALL_DTYPES), xs, other, factor=alpha)


@_foreach("sub_", ("Scalar", "List", "ScalarList"), 1)
def sub_(ctx: Context, xs: Tensors, other: Operand, *, alpha: Scalar = 1) -> None:
    _check_alpha(xs, other, alpha)
    require(bool not in _kinds(xs, other), "bools cannot be subtracted")
    _in_place(ctx, Formula(kernels.sub), xs, other, factor=alpha)


@_foreach("mul", _ARITHMETIC, 2)
def mul(ctx: Context, xs: Tensors, other: Operand) -> Any:
    return apply(ctx, Formula(kernels.mul, ALL_DTYPES), xs, other, in_place=False)


@_foreach("mul_", _ARITHMETIC, -1)
def mul_(ctx: Context, xs: Tensors, other: Operand) -> None:
    _in_place(ctx, Formula(kernels.mul, ALL_DTYPES), xs, other)


@_foreach("div_", ("ScalarList", "Scalar", "List", "Tensor"), NUMBERS)
def div_(ctx: Context, xs: Tensors, other: Operand) -> None:
    _in_place(ctx, Formula(kernels.div, ALL_FLOATS), xs, other)


@_foreach("addcmul_", ("Scalar", "ScalarList"), TENSORS, TENSORS, 0.5)
def addcmul_(ctx: Context, xs: Tensors, ys: Tensors, zs: Tensors, value: list[Scalar] | Scalar = 1) -> None:
    _in_place(ctx, Formula(kernels.addcmul), xs, ys, zs, factor=value)


@_foreach("addcdiv_", ("ScalarList", "Scalar"), TENSORS, TENSORS, NUMBERS)
def addcdiv_(ctx: Context, xs: Tensors, ys: Tensors, zs: Tensors, value: list[Scalar] | Scalar = 1) -> None:
    require(all(float in _kinds(y, z) for y, z in _pairs(ys, zs)), "addcdiv does not divide integers")
    _in_place(ctx, Formula(kernels.addcdiv, ALL_FLOATS), xs, ys, zs, factor=value)


@_foreach("lerp_", ("Scalar", "List", "ScalarList"), TENSORS, 0.1)
def lerp_(ctx: Context, xs: Tensors, ends: Tensors, weight: Operand) -> None:
    pairs = (*_pairs(xs, ends), *_pairs(xs, weight))
    alike = all(x.dtype == y.dtype for x, y in pairs if isinstance(y, TensorSpec))
    require(alike, "the end or the weight has another dtype")
    _in_place(ctx, Formula(kernels.lerp, ALL_FLOATS), xs, ends, weight)


def _declare_bound(name: str, function: Any) -> Op:
    @_foreach(name, ("List", "Scalar", "ScalarList"), TENSORS)
    def planner(ctx: Context, xs: Tensors, other: Operand) -> None:
        fitting = all(isinstance(y, TensorSpec) or fits(y, x.dtype) for x, y in _pairs(xs, other))
        require(fitting, "a scalar overflows the dtype")
        takes_bools = ctx.conditions.on_cpu and isinstance(_items(other)[0], TensorSpec)
        _in_place(ctx, Formula(function, ALL_DTYPES if takes_bools else NUMERIC), xs, other)

    return planner


maximum_ = _declare_bound("maximum_", kernels.maximum)
clamp_min_ = _declare_bound("clamp_min_", kernels.maximum)
clamp_max_ = _declare_bound("clamp_max_", kernels.minimum)


@_foreach("neg", ())
def neg(ctx: Context, xs: Tensors) -> Any:
    return apply(ctx, Formula(kernels.neg), xs, in_place=False)


@_foreach("neg_", ())
def neg_(ctx: Context, xs: Tensors) -> None:
    _in_place(ctx, Formula(kernels.neg), xs)


@_foreach("sqrt", ())
def sqrt(ctx: Context, xs: Tensors) -> Any:
    return apply(ctx, Formula(kernels.sqrt, ALL_FLOATS, to_float=True), xs, in_place=False)


@_foreach("sqrt_", ())
def sqrt_(ctx: Context, xs: Tensors) -> None:
    _in_place(ctx, Formula(kernels.sqrt, ALL_FLOATS), xs)


@_foreach("reciprocal_", ())
def reciprocal_(ctx: Context, xs: Tensors) -> None:
    _in_place(ctx, Formula(kernels.reciprocal, ALL_FLOATS), xs)


@declare(
    "foreach_pow",
    aten=("_foreach_pow.ScalarAndTensor",),
    runtime_scalars=("base",),
    cases=cases.lists(0.9, TENSORS),
)
def power(ctx: Context, base: Scalar, exponents: Tensors) -> Any:
    return apply(ctx, Formula(kernels.power_of_scalar), exponents, base, in_place=False)


@_foreach("zero_", ())
def zero_(ctx: Context, xs: Tensors) -> None:
    require_lists(xs)
    ctx.require_dtypes(ALL_DTYPES, *xs)
    zero(ctx, xs)
    # CUDA's kernel, which takes dense tensors of one dtype, leaves their versions alone.
    on_cuda = ctx.conditions.device is not None and ctx.conditions.device.type == "cuda"
    if not (on_cuda and all(x.packed and x.dtype == xs[0].dtype for x in xs)):
        _bump_versions(ctx, xs)
