"""Scatters along one dimension. They take `out`, so that in place they touch only what is selected."""

from typing import cast, get_args

import torch

from flag_gems.ops.index import cases
from flag_gems.ops.index.combination import ADD, REPLACE, Combination, Reduction
from flag_gems.ops.index.selection import at_least_1d, elements_along, require_on_device, slices_along
from flag_gems.ops.index.writing import Values, write
from flag_gems.ops.mapping.planner import copy
from flag_gems.ops.tile.dims import wrap_dim
from flag_gems.ops.tile.sizes import ALL_DTYPES
from flag_gems.runtime.context import Context
from flag_gems.runtime.overlap import same_elements
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.scalars import Scalar, fits
from flag_gems.runtime.specs import TensorSpec, equals

_SCATTER_KINDS = ("src", "value", "reduce", "value_reduce")
_SCATTER_REDUCES = {None: REPLACE, "add": ADD, "multiply": Combination("prod")}


@declare(
    "scatter",
    aten=[
        name.format(kind)
        for name in ("scatter.{}", "scatter_.{}", "scatter.{}_out")
        for kind in _SCATTER_KINDS
    ],
    heavy=False,
    runtime_scalars=("src",),
    cases=cases.scatter,
)
def scatter(
    ctx: Context,
    x: TensorSpec,
    dim: int,
    index: TensorSpec,
    src: Values,
    *,
    reduce: str | None = None,
    out: TensorSpec | None = None,
) -> TensorSpec:
    require(reduce in _SCATTER_REDUCES, "the reduction is unknown")
    return _scatter_elements(ctx, x, dim, index, src, _SCATTER_REDUCES[reduce], out)


@declare(
    "scatter_add",
    aten=("scatter_add", "scatter_add_", "scatter_add.out"),
    heavy=False,
    cases=cases.scatter_add,
)
def scatter_add(
    ctx: Context,
    x: TensorSpec,
    dim: int,
    index: TensorSpec,
    src: TensorSpec,
    *,
    out: TensorSpec | None = None,
) -> TensorSpec:
    return _scatter_elements(ctx, x, dim, index, src, ADD, out)


@declare(
    "scatter_reduce",
    aten=("scatter_reduce.two", "scatter_reduce_.two", "scatter_reduce.two_out"),
    heavy=False,
    cases=cases.scatter_reduce,
)
def scatter_reduce(
    ctx: Context,
    x: TensorSpec,
    dim: int,
    index: TensorSpec,
    src: TensorSpec,
    reduce: str,
    *,
    include_self: bool = True,
    out: TensorSpec | None = None,
) -> TensorSpec:
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    require(reduce in get_args(Reduction) and reduce != "last", "the reduction is unknown")
    require(x.dtype != torch.bool or (reduce != "mean" and ctx.conditions.on_cpu), "no kernel for bool")
    return _scatter_elements(ctx, x, dim, index, src, Combination(cast(Reduction, reduce), include_self), out)


@declare(
    "index_add",
    aten=("index_add", "index_add_", "index_add.out"),
    heavy=False,
    runtime_scalars=("alpha",),
    cases=cases.index_add,
)
def index_add(
    ctx: Context,
    x: TensorSpec,
    dim: int,
    index: TensorSpec,
    source: TensorSpec,
    *,
    alpha: Scalar = 1,
    out: TensorSpec | None = None,
) -> TensorSpec:
    require(source.ndim == x.ndim, "the source has another rank than self")
    require(fits(alpha, x.dtype), "alpha overflows the dtype")
    is_one = equals(alpha, 1) or (x.dtype == torch.bool and not equals(alpha, 0))
    return _scatter_slices(
        ctx, x, dim, index, source, ADD if is_one else Combination("sum", scale=alpha), out
    )


@declare(
    "index_copy", aten=("index_copy", "index_copy_", "index_copy.out"), heavy=False, cases=cases.index_copy
)
def index_copy(
    ctx: Context,
    x: TensorSpec,
    dim: int,
    index: TensorSpec,
    source: TensorSpec,
    *,
    out: TensorSpec | None = None,
) -> TensorSpec:
    require(index.dtype == torch.int64, "the index is not int64")
    return _scatter_slices(ctx, x, dim, index, source, REPLACE, out)


def _scatter_elements(
    ctx: Context,
    x: TensorSpec,
    dim: int,
    index: TensorSpec,
    src: Values,
    how: Combination,
    out: TensorSpec | None,
) -> TensorSpec:
    dim = wrap_dim(dim, x.ndim)
    result = _starting_from(ctx, x, out, index, src)
    if not index.numel:  # ATen checks neither its shape nor its dtype.
        return result
    selection = elements_along(result, dim, index)
    if isinstance(src, TensorSpec):
        src = at_least_1d(src)
        sizes = zip(selection.shape, src.shape, strict=True)
        covers = src.ndim == len(selection.shape) and all(wanted <= size for wanted, size in sizes)
        require(covers, "the index is larger than src")
        src = src.view(selection.shape, src.strides)
    else:
        require(fits(src, x.dtype), "the value overflows the dtype")
    write(ctx, selection, src, how)
    return result


def _scatter_slices(
    ctx: Context,
    x: TensorSpec,
    dim: int,
    index: TensorSpec,
    source: TensorSpec,
    how: Combination,
    out: TensorSpec | None,
) -> TensorSpec:
    result = _starting_from(ctx, x, out, index, source)
    selection = slices_along(result, wrap_dim(dim, x.ndim), index)
    require(
        at_least_1d(source).shape == selection.shape, "the source's shape does not match self and the index"
    )
    write(ctx, selection, source, how)
    return result


def _starting_from(
    ctx: Context, x: TensorSpec, out: TensorSpec | None, index: TensorSpec, values: Values
) -> TensorSpec:
    """The result, holding x."""
    sources = [values] if isinstance(values, TensorSpec) else []
    ctx.require_dtypes(ALL_DTYPES, x)
    require(all(source.dtype == x.dtype for source in sources), "the source has another dtype than self")
    require_on_device(x, index, *sources)
    result = ctx.output(out, x.shape, x.dtype)
    in_place = result.slot == x.slot or same_elements(result, x)
    ctx.require_writable(result, index, *sources, None if in_place else x)
    return result if in_place else copy(ctx, x, result)
