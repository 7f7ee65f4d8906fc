"""Sums and the reductions made of them."""

import math
from collections.abc import Sequence

import torch

from flag_gems.ops.reduce import workloads
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.reduction import (
    ALL,
    ANY,
    ANY_NORM,
    ARGMAX,
    ARGMIN,
    COUNT,
    MAX,
    MEAN,
    MIN,
    NORMS,
    PRODUCT,
    RANGE,
    SUM,
    VARIANCE,
    Dims,
    Reduction,
    new_result,
    reduce_into,
    reduced_dims,
    state_dtype,
)
from flag_gems.templates.sizes import ALL_DTYPES, ALL_FLOATS, NUMERIC


def sum_into(ctx: Context, x: TensorSpec, dims: Sequence[int], out: TensorSpec) -> TensorSpec:
    """Sums x over `dims`, in a fixed order, and rounds once to `out`, which has those dimensions as 1."""
    dtype = torch.promote_types(x.dtype, out.dtype)
    reduce_into(ctx, SUM, x, [dim % x.ndim for dim in dims], out, dtype=dtype)
    return out


def total_dtype(x: TensorSpec, dtype: torch.dtype | None) -> torch.dtype:
    """Of a sum or a product: integers widen unless a dtype is named."""
    return dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)


@declare("sum", aten=("sum.dim_IntList", "sum.IntList_out"), heavy=False, cases=workloads.every_direction)
def sum_(
    ctx: Context, x: TensorSpec, dim: Dims, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> TensorSpec:
    reduction = ANY if dtype == torch.bool else SUM
    return _reduced(ctx, reduction, x, reduced_dims(x, dim), keepdim, total_dtype(x, dtype))


@declare("prod", aten=("prod",), heavy=False, cases=workloads.whole)
def prod(ctx: Context, x: TensorSpec, *, dtype: torch.dtype | None = None) -> TensorSpec:
    return _reduced(ctx, PRODUCT, x, reduced_dims(x, None), False, total_dtype(x, dtype))


@declare("prod_dim", aten=("prod.dim_int", "prod.int_out"), heavy=False, cases=workloads.along_a_row)
def prod_dim(
    ctx: Context, x: TensorSpec, dim: int, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> TensorSpec:
    return _reduced(ctx, PRODUCT, x, reduced_dims(x, dim), keepdim, total_dtype(x, dtype))


@declare("mean", aten=("mean.dim", "mean.out"), heavy=False, cases=workloads.rows)
def mean(
    ctx: Context, x: TensorSpec, dim: Dims, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> TensorSpec:
    dtype, dims = dtype or x.dtype, reduced_dims(x, dim)
    ctx.require_dtypes(ALL_FLOATS, dtype)
    ctx.require_dtypes(ALL_DTYPES, x)
    out = new_result(ctx, x, dims, keepdim, dtype)
    # For a half result, the CPU's kernel reads its input as fp32, where a GPU's rounds it first.
    read_as = state_dtype(dtype) if ctx.conditions.on_cpu else dtype
    reduce_into(ctx, MEAN, x, dims, out, dtype=read_as, parameter=_count(x, dims))
    return out


@declare("count_nonzero", aten=("count_nonzero.dim_IntList",), heavy=False, cases=workloads.rows)
def count_nonzero(ctx: Context, x: TensorSpec, dim: Dims) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, x)
    dims = reduced_dims(x, dim)
    out = new_result(ctx, x, dims, False, torch.int64)
    reduce_into(ctx, COUNT, x, dims, out)
    return out


@declare("var", aten=("var.correction", "var.correction_out"), heavy=False, cases=workloads.rows)
def var(
    ctx: Context, x: TensorSpec, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, x)
    dims = reduced_dims(x, dim)
    count = _count(x, dims)
    freedom = count - (1 if correction is None else correction)
    require(count and freedom > 0, "there are no degrees of freedom, of which PyTorch warns")
    return _reduced(ctx, VARIANCE, x, dims, keepdim, x.dtype, freedom)


@declare(
    "linalg_vector_norm",
    aten=("linalg_vector_norm", "linalg_vector_norm.out"),
    heavy=False,
    cases=workloads.norms,
)
def linalg_vector_norm(
    ctx: Context,
    x: TensorSpec,
    order: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> TensorSpec:
    dtype, dims = dtype or x.dtype, reduced_dims(x, dim)
    ctx.require_dtypes(ALL_FLOATS, x, dtype)
    require(torch.promote_types(x.dtype, dtype) == dtype, "dtype= is narrower than the input")
    if order < 0 or order == math.inf:
        require(_count(x, dims), "this norm has no value for no elements")
    if order and _count(x, dims) == 1:
        order = 1  # Every norm of one element is its magnitude, and this one cannot overflow.
    if order in NORMS:
        return _reduced(ctx, NORMS[order], x, dims, keepdim, dtype)
    return _reduced(ctx, ANY_NORM, x, dims, keepdim, dtype, order)


def _count(x: TensorSpec, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def _reduced(
    ctx: Context,
    reduction: Reduction,
    x: TensorSpec,
    dims: Sequence[int],
    keepdim: bool,
    dtype: torch.dtype,
    parameter: float | None = None,
) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, x, dtype)
    out = new_result(ctx, x, dims, keepdim, dtype)
    reduce_into(ctx, reduction, x, dims, out, dtype=dtype, parameter=parameter)
    return out


# The largest and smallest elements, where they are, and `any` and `all`, the extremes of truth.

Pair = tuple[TensorSpec, TensorSpec]


def _searched_dims(ctx: Context, x: TensorSpec, dim: Dims) -> Sequence[int]:
    ctx.require_dtypes(ALL_DTYPES, x)
    dims = reduced_dims(x, dim)
    require(all(x.shape[dim] for dim in dims), "an empty dimension has no extreme")
    return dims


def _declare_extreme(name: str, plain: Reduction, located: Reduction) -> None:
    def value(ctx: Context, x: TensorSpec, dim: Dims = None, keepdim: bool = False) -> TensorSpec:
        dims = _searched_dims(ctx, x, dim)
        out = new_result(ctx, x, dims, keepdim, x.dtype)
        reduce_into(ctx, plain, x, dims, out)
        return out

    def position(ctx: Context, x: TensorSpec, dim: int | None = None, keepdim: bool = False) -> TensorSpec:
        ctx.require_dtypes(NUMERIC, x)
        dims = _searched_dims(ctx, x, dim)
        indices = new_result(ctx, x, dims, keepdim, torch.int64)
        reduce_into(ctx, located, x, dims, None, indices)
        return indices

    def both(ctx: Context, x: TensorSpec, dim: int, keepdim: bool = False) -> Pair:
        dims = _searched_dims(ctx, x, dim)
        values, indices = (new_result(ctx, x, dims, keepdim, dtype) for dtype in (x.dtype, torch.int64))
        reduce_into(ctx, located, x, dims, values, indices)
        return values, indices

    declare(name, aten=(name, f"{name}.unary_out"), heavy=False, cases=workloads.whole)(value)
    declare(f"a{name}", aten=(f"a{name}", f"a{name}.out"), heavy=False, cases=workloads.rows)(value)
    declare(f"arg{name}", aten=(f"arg{name}", f"arg{name}.out"), heavy=False, cases=workloads.logits)(
        position
    )
    overloads = (f"{name}.dim", f"{name}.dim_{name}")
    declare(f"{name}_dim", aten=overloads, heavy=False, cases=workloads.along_a_row)(both)


def _declare_truth(name: str, reduction: Reduction) -> None:
    def truth(ctx: Context, x: TensorSpec, dim: Dims = None, keepdim: bool = False) -> TensorSpec:
        ctx.require_dtypes(ALL_DTYPES, x)
        dtype = torch.uint8 if x.dtype == torch.uint8 else torch.bool
        # Unlike the other reductions, these two take an empty list to mean no dimension.
        dims = reduced_dims(x, dim) if dim is None or isinstance(dim, int) or dim else ()
        out = new_result(ctx, x, dims, keepdim, dtype)
        reduce_into(ctx, reduction, x, dims, out)
        return out

    overloads = [name, *(f"{name}.{variant}" for variant in ("all_out", "dim", "out", "dims", "dims_out"))]
    declare(name, aten=overloads, heavy=False, cases=workloads.whole)(truth)


_declare_extreme("max", MAX, ARGMAX)
_declare_extreme("min", MIN, ARGMIN)
_declare_truth("any", ANY)
_declare_truth("all", ALL)


@declare("aminmax", aten=("aminmax", "aminmax.out"), heavy=False, cases=workloads.whole)
def aminmax(ctx: Context, x: TensorSpec, *, dim: int | None = None, keepdim: bool = False) -> Pair:
    dims = _searched_dims(ctx, x, dim)
    least, most = (new_result(ctx, x, dims, keepdim, x.dtype) for _ in range(2))
    reduce_into(ctx, RANGE, x, dims, least, most)
    return least, most
