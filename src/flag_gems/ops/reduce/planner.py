"""Sums and the reductions made of them."""

import math
from collections.abc import Sequence

import torch

from flag_gems.ops.reduce import cases, reductions
from flag_gems.ops.reduce.reductions import Reduction
from flag_gems.ops.reduce.template import Dims, new_result, reduce_into, reduced_dims
from flag_gems.ops.tile.sizes import ALL_DTYPES, ALL_FLOATS
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec


def sum_into(ctx: Context, x: TensorSpec, dims: Sequence[int], out: TensorSpec) -> TensorSpec:
    """Sums x over `dims`, in a fixed order, and rounds once to `out`, which has those dimensions as 1."""
    dtype = torch.promote_types(x.dtype, out.dtype)
    reduce_into(ctx, reductions.SUM, x, [dim % x.ndim for dim in dims], out, dtype=dtype)
    return out


def total_dtype(x: TensorSpec, dtype: torch.dtype | None) -> torch.dtype:
    """Of a sum or a product: integers widen unless a dtype is named."""
    return dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)


@declare("sum", aten=("sum.dim_IntList", "sum.IntList_out"), heavy=False, cases=cases.every_direction)
def sum_(
    ctx: Context, x: TensorSpec, dim: Dims, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> TensorSpec:
    reduction = reductions.ANY if dtype == torch.bool else reductions.SUM
    return _reduced(ctx, reduction, x, reduced_dims(x, dim), keepdim, total_dtype(x, dtype))


@declare("prod", aten=("prod",), heavy=False, cases=cases.whole)
def prod(ctx: Context, x: TensorSpec, *, dtype: torch.dtype | None = None) -> TensorSpec:
    return _reduced(ctx, reductions.PRODUCT, x, reduced_dims(x, None), False, total_dtype(x, dtype))


@declare("prod_dim", aten=("prod.dim_int", "prod.int_out"), heavy=False, cases=cases.along_a_row)
def prod_dim(
    ctx: Context, x: TensorSpec, dim: int, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> TensorSpec:
    return _reduced(ctx, reductions.PRODUCT, x, reduced_dims(x, dim), keepdim, total_dtype(x, dtype))


@declare("mean", aten=("mean.dim", "mean.out"), heavy=False, cases=cases.rows)
def mean(
    ctx: Context, x: TensorSpec, dim: Dims, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> TensorSpec:
    dtype, dims = dtype or x.dtype, reduced_dims(x, dim)
    ctx.require_dtypes(ALL_FLOATS, dtype)
    ctx.require_dtypes(ALL_DTYPES, x)
    out = new_result(ctx, x, dims, keepdim, dtype)
    # For a half result, the CPU's kernel reads its input as fp32, where a GPU's rounds it first.
    read_as = reductions.state_dtype(dtype) if ctx.conditions.on_cpu else dtype
    reduce_into(ctx, reductions.MEAN, x, dims, out, dtype=read_as, parameter=_count(x, dims))
    return out


@declare("count_nonzero", aten=("count_nonzero.dim_IntList",), heavy=False, cases=cases.rows)
def count_nonzero(ctx: Context, x: TensorSpec, dim: Dims) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, x)
    dims = reduced_dims(x, dim)
    out = new_result(ctx, x, dims, False, torch.int64)
    reduce_into(ctx, reductions.COUNT, x, dims, out)
    return out


@declare("var", aten=("var.correction", "var.correction_out"), heavy=False, cases=cases.rows)
def var(
    ctx: Context, x: TensorSpec, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, x)
    dims = reduced_dims(x, dim)
    count = _count(x, dims)
    freedom = count - (1 if correction is None else correction)
    require(count and freedom > 0, "there are no degrees of freedom, of which PyTorch warns")
    return _reduced(ctx, reductions.VARIANCE, x, dims, keepdim, x.dtype, freedom)


@declare(
    "linalg_vector_norm",
    aten=("linalg_vector_norm", "linalg_vector_norm.out"),
    heavy=False,
    cases=cases.norms,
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
    if order in reductions.NORMS:
        return _reduced(ctx, reductions.NORMS[order], x, dims, keepdim, dtype)
    return _reduced(ctx, reductions.ANY_NORM, x, dims, keepdim, dtype, order)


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
