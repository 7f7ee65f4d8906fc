"""`isin` and `histc`."""

import math

import torch
from torch import Tensor

from flag_gems.ops.forms import form
from flag_gems.ops.layout.planner import contiguous
from flag_gems.ops.mapping.operands import Addresses, As, Constant, Inside, Position, Table
from flag_gems.ops.mapping.planner import fill, map_elements, zeros
from flag_gems.ops.reduce.extremes_planner import aminmax
from flag_gems.ops.reduce.reductions import SUM
from flag_gems.ops.reduce.template import reduce_into
from flag_gems.ops.sort import cases
from flag_gems.ops.sort import lookup_kernels as kernels
from flag_gems.ops.sort.planner import sort_rows
from flag_gems.ops.tile.dtypes import math_dtype, triton_dtype
from flag_gems.ops.tile.sizes import ALL_FLOATS, NUMERIC, power_of_two
from flag_gems.runtime import calls
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import NeedsData, require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.scalars import Scalar, fits, kind_of
from flag_gems.runtime.specs import TensorSpec, dense_strides

_MOST_COMPARED = 64
"""A larger set is sorted and searched."""
_ATEN_SORTS = 10
"""From this many members on, ATen promotes a lone value as it would a whole tensor."""
_COUNTERS = 2**16
"""In all the copies of a histogram. Additions to one counter wait for each other."""


@declare("isin", aten=("isin.Tensor_Tensor", "isin.Tensor_Tensor_out"), heavy=False, cases=cases.isin)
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
    cases=cases.scalar_in_tensor,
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
    cases=cases.tensor_in_scalar,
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


@declare("histc", aten=("histc", "histc.out"), heavy=False, reference=torch.histc, cases=cases.histc)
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
