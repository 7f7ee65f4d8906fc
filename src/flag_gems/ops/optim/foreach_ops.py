"""The elementwise `_foreach_` ops that torch.optim's Adam, AdamW and SGD, and gradient clipping, call."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from flag_gems.ops.optim import kernels, workloads
from flag_gems.ops.optim.lists import Row, choose_variant, launch_rows, require_lists
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import BumpVersions, require
from flag_gems.runtime.registry import Op, Planner
from flag_gems.runtime.specs import Scalar, TensorSpec, fits, kind_of
from flag_gems.runtime.triton_adapter.source import bind_hooks
from flag_gems.templates.conventions import elementwise_strides, result_type
from flag_gems.templates.elementwise import broadcast_shape
from flag_gems.templates.sizes import ALL_DTYPES, ALL_FLOATS, NUMERIC, math_dtype, triton_dtype

# Runs one of the kernels' functions down lists, with the promotion of the op on single tensors.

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
    body = bind_hooks(kernels.elementwise, function=formula.function)
    launch_rows(ctx, formula.function.fn.__name__, body, rows, choose_variant(ctx, xs))
    return None if in_place else tuple(row.written["out"] for row in rows)


def zero(ctx: Context, xs: list[TensorSpec]) -> None:
    rows = []
    for x in xs:
        numbers = {role: ctx.number(0, _arithmetic_dtype(x.dtype)) for role in ("value", "factor")}
        rows.append(Row(written={"out": x}, shared=numbers | _dtypes(x.dtype)))
    launch_rows(ctx, "zero", kernels.elementwise, rows, choose_variant(ctx, xs))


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


Tensors = list[TensorSpec]

_ARITHMETIC = ("Scalar", "List", "ScalarList", "Tensor")


def _foreach(name: str, variants: tuple[str, ...], *example: Any) -> Callable[[Planner], Op]:
    """One planner serves all the variants. `example` holds the arguments after `self` of the first."""

    def register(planner: Planner) -> Op:
        taken = inspect.signature(planner).parameters
        return declare(
            f"foreach_{name}",
            aten=[f"_foreach_{name}.{variant}" for variant in variants] or [f"_foreach_{name}"],
            runtime_scalars=[each for each in ("other", "alpha", "value", "weight") if each in taken],
            writes=("xs",) if name.endswith("_") else (),
            cases=functools.partial(workloads.lists, ["tensors", *example]),
        )(planner)

    return register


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


@_foreach("add_", ("List", "Scalar", "ScalarList", "Tensor"), "tensors")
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


@_foreach("div_", ("ScalarList", "Scalar", "List", "Tensor"), "numbers")
def div_(ctx: Context, xs: Tensors, other: Operand) -> None:
    _in_place(ctx, Formula(kernels.div, ALL_FLOATS), xs, other)


@_foreach("addcmul_", ("Scalar", "ScalarList"), "tensors", "tensors", 0.5)
def addcmul_(ctx: Context, xs: Tensors, ys: Tensors, zs: Tensors, value: list[Scalar] | Scalar = 1) -> None:
    _in_place(ctx, Formula(kernels.addcmul), xs, ys, zs, factor=value)


@_foreach("addcdiv_", ("ScalarList", "Scalar"), "tensors", "tensors", "numbers")
def addcdiv_(ctx: Context, xs: Tensors, ys: Tensors, zs: Tensors, value: list[Scalar] | Scalar = 1) -> None:
    require(all(float in _kinds(y, z) for y, z in _pairs(ys, zs)), "addcdiv does not divide integers")
    _in_place(ctx, Formula(kernels.addcdiv, ALL_FLOATS), xs, ys, zs, factor=value)


@_foreach("lerp_", ("Scalar", "List", "ScalarList"), "tensors", 0.1)
def lerp_(ctx: Context, xs: Tensors, ends: Tensors, weight: Operand) -> None:
    pairs = (*_pairs(xs, ends), *_pairs(xs, weight))
    alike = all(x.dtype == y.dtype for x, y in pairs if isinstance(y, TensorSpec))
    require(alike, "the end or the weight has another dtype")
    _in_place(ctx, Formula(kernels.lerp, ALL_FLOATS), xs, ends, weight)


def _declare_bound(name: str, function: str) -> Op:
    @_foreach(name, ("List", "Scalar", "ScalarList"), "tensors")
    def planner(ctx: Context, xs: Tensors, other: Operand) -> None:
        fitting = all(isinstance(y, TensorSpec) or fits(y, x.dtype) for x, y in _pairs(xs, other))
        require(fitting, "a scalar overflows the dtype")
        takes_bools = ctx.conditions.on_cpu and isinstance(_items(other)[0], TensorSpec)
        _in_place(ctx, Formula(getattr(kernels, function), ALL_DTYPES if takes_bools else NUMERIC), xs, other)

    return planner


maximum_ = _declare_bound("maximum_", "maximum")
clamp_min_ = _declare_bound("clamp_min_", "maximum")
clamp_max_ = _declare_bound("clamp_max_", "minimum")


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
    cases=functools.partial(workloads.lists, [0.9, "tensors"]),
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
