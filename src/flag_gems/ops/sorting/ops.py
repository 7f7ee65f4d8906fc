"""Sorting, top-k, `isin` and `histc`."""

import math

import torch
from torch import Tensor

from flag_gems.ops.reduce.ops import aminmax
from flag_gems.ops.sorting import kernels, ranking, workloads
from flag_gems.ops.sorting.ranking import merge_sort, rank_along, select
from flag_gems.runtime import calls
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import NeedsData, require
from flag_gems.runtime.specs import Scalar, TensorSpec, dense_strides, fits, kind_of
from flag_gems.templates.conventions import preserved_strides, wrap_dim
from flag_gems.templates.forms import form
from flag_gems.templates.mapping import (
    Addresses,
    As,
    Constant,
    Inside,
    Position,
    Table,
    contiguous,
    fill,
    map_elements,
    zeros,
)
from flag_gems.templates.reduction import SUM, reduce_into
from flag_gems.templates.sizes import ALL_DTYPES, ALL_FLOATS, NUMERIC, math_dtype, power_of_two, triton_dtype


def sort_rows(ctx: Context, x: TensorSpec, descending: bool = False) -> tuple[TensorSpec, TensorSpec]:
    """A stable sort along the last dimension: contiguous values, and their int64 positions in x."""
    outs = ctx.empty(x.shape, x.dtype), ctx.empty(x.shape, torch.int64)
    rank_along(ctx, merge_sort, x, wrap_dim(-1, x.ndim), descending, outs)
    return outs


@declare("sort", aten=("sort.stable", "sort.values_stable"), heavy=False, cases=workloads.sort_cases)
def sort(
    ctx: Context, x: TensorSpec, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> tuple[TensorSpec, TensorSpec]:
    ctx.require_dtypes(ALL_DTYPES, x)
    dim, strides = wrap_dim(dim, x.ndim), preserved_strides(x)
    outs = ctx.empty_strided(x.shape, strides, x.dtype), ctx.empty_strided(x.shape, strides, torch.int64)
    rank_along(ctx, merge_sort, x, dim, descending, outs)
    if x.ndim and x.shape[dim] > ranking.LONGEST_RUN:
        ctx.why_slower = "a radix sort makes fewer passes over rows this long"
    return outs


@declare("topk", aten=("topk", "topk.values"), heavy=False, cases=workloads.topk_cases)
def topk(
    ctx: Context, x: TensorSpec, k: int, dim: int = -1, largest: bool = True, in_order: bool = True
) -> tuple[TensorSpec, TensorSpec]:
    """The results are in order whether or not that is asked for."""
    ctx.require_dtypes(NUMERIC, x)
    dim = wrap_dim(dim, x.ndim)
    require(0 <= k <= (x.shape[dim] if x.ndim else 1), "k is out of range")
    shape = [k if other == dim else size for other, size in enumerate(x.shape)]
    outs = ctx.empty(shape, x.dtype), ctx.empty(shape, torch.int64)
    rank_along(ctx, select, x, dim, largest, outs)
    return outs


# `isin` and `histc`.

_MOST_COMPARED = 64
"""A larger set is sorted and searched."""
_ATEN_SORTS = 10
"""From this many members on, ATen promotes a lone value as it would a whole tensor."""
_COUNTERS = 2**16
"""In all the copies of a histogram. Additions to one counter wait for each other."""


@declare("isin", aten=("isin.Tensor_Tensor", "isin.Tensor_Tensor_out"), heavy=False, cases=workloads.isin)
def isin(
    ctx: Context, x: TensorSpec, members: TensorSpec, *, assume_unique: bool = False, invert: bool = False
) -> TensorSpec:
    dtype = torch.promote_types(x.dtype, members.dtype)
    if bool(x.ndim) != bool(members.ndim) and members.numel < _ATEN_SORTS:
        lone, whole = (members, x) if x.ndim else (x, members)
        if whole.dtype.is_floating_point or not lone.dtype.is_floating_point:
            dtype = whole.dtype
    return _isin(ctx, x, members, dtype, invert)


@declare(
    "isin_scalar_tensor",
    aten=("isin.Scalar_Tensor", "isin.Scalar_Tensor_out"),
    heavy=False,
    runtime_scalars=("x",),
    cases=workloads.scalar_in_tensor,
)
def isin_scalar_tensor(
    ctx: Context, x: Scalar, members: TensorSpec, *, assume_unique: bool = False, invert: bool = False
) -> TensorSpec:
    dtype = _compared_in(ctx, members, x)
    if members.numel >= _ATEN_SORTS:
        dtype = torch.promote_types(members.dtype, torch.float64 if kind_of(x) is float else torch.int64)
    ctx.require_dtypes(NUMERIC, dtype)
    return _isin(ctx, fill(ctx, ctx.empty((), dtype), x), members, dtype, invert)


@declare(
    "isin_tensor_scalar",
    aten=("isin.Tensor_Scalar", "isin.Tensor_Scalar_out"),
    heavy=False,
    runtime_scalars=("member",),
    cases=workloads.tensor_in_scalar,
)
def isin_tensor_scalar(
    ctx: Context, x: TensorSpec, member: Scalar, *, assume_unique: bool = False, invert: bool = False
) -> TensorSpec:
    dtype, out = _compared_in(ctx, x, member), ctx.empty(x.shape, torch.bool)
    map_elements(ctx, kernels.is_member, [out], As(x, dtype), As(member, dtype), Constant(invert))
    return out


def _compared_in(ctx: Context, tensor: TensorSpec, number: Scalar) -> torch.dtype:
    require(kind_of(number) is not bool, "no kernel for bool")
    widens = kind_of(number) is float and not tensor.dtype.is_floating_point
    dtype = ctx.conditions.default_dtype if widens else tensor.dtype
    ctx.require_dtypes(NUMERIC, tensor, dtype)
    return dtype


def _isin(ctx: Context, x: TensorSpec, members: TensorSpec, dtype: torch.dtype, invert: bool) -> TensorSpec:
    ctx.require_dtypes(NUMERIC, x, members)
    require(not x.on_host and not members.on_host, "tensors are on different devices")
    out, count = ctx.empty(x.shape, torch.bool), members.numel
    if not count or not x.numel:
        return fill(ctx, out, invert)
    members = contiguous(ctx, members).view((count,), (1,))
    if count <= _MOST_COMPARED:
        map_elements(ctx, kernels.is_among, [out], As(x, dtype), Table(members), count, Constant(invert))
        return out
    table = Addresses(sort_rows(ctx, members)[0], (0,) * x.ndim)
    search = (table, Inside(), count, (count - 1).bit_length(), Constant(invert))
    map_elements(ctx, kernels.is_among_sorted, [out], As(x, dtype), *search, cost=4)
    return out


@declare(
    "histc", aten=("histc", "histc.out"), heavy=False, reference=torch.histc, cases=workloads.histc_cases
)
def histc(
    ctx: Context, x: TensorSpec, bins: int = 100, low: int | float = 0, high: int | float = 0
) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS if ctx.conditions.on_cpu else NUMERIC, x)
    dtype = math_dtype(x.dtype) if x.dtype.is_floating_point else torch.int64
    require(bins > 0, "there are no bins")
    require(math.isfinite(low) and math.isfinite(high) and low <= high, "the range is not valid")
    require(fits(low, dtype) and fits(high, dtype), "the range overflows")
    if not x.numel:
        return zeros(ctx, (bins,), x.dtype)
    if not x.dtype.is_floating_point:
        low, high = int(low), int(high)
    if low == high:
        raise NeedsData(_histc_over_own_range)

    steps = x.dtype if x.dtype.is_floating_point else dtype
    copies = power_of_two(min(_COUNTERS, x.numel) // bins, most=1024)
    counts = zeros(ctx, (copies, bins), torch.int32 if x.numel < 2**31 * copies else torch.int64)
    numbers = (As(number, dtype, through=steps) for number in (low, high, bins))
    counters = (Position(dense_strides(x.shape, x.order)), Addresses(counts, (0,) * x.ndim), Inside())
    sizes = (bins, copies, Constant(triton_dtype(steps)))
    map_elements(ctx, kernels.tally, [], As(x, dtype), *numbers, *counters, *sizes, shape=x.shape, cost=2)
    out = ctx.empty((bins,), x.dtype)
    reduce_into(ctx, SUM, counts, [0], out, dtype=torch.int64)
    return out


def _histc_over_own_range(x: Tensor, bins: int = 100, *unused: float, **out: Tensor) -> Tensor:
    low, high = (bound.item() for bound in calls.run(aminmax, x))
    if low == high and math.isfinite(low):
        # One either way, or the least that a large float can tell apart.
        margin = max(1, abs(low) * torch.finfo(x.dtype).eps) if x.is_floating_point() else 1
        low, high = low - margin, high + margin
    if not (math.isfinite(low) and math.isfinite(high)):
        raise RuntimeError(f"torch.histc: range of [{low}, {high}] is not finite")
    return calls.run(form(histc, "histc.out") if out else histc, x, bins, low, high, **out)
