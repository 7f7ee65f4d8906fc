"""Running sums, and `nonzero`, which places its results by counting."""

import math

import torch
from torch import Tensor

from flag_gems.ops.reduce import kernels, workloads
from flag_gems.ops.reduce.ops import count_nonzero, total_dtype
from flag_gems.runtime import calls
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import NeedsData, require
from flag_gems.runtime.specs import TensorSpec, same_elements
from flag_gems.runtime.torch_adapter import warn_if_resized
from flag_gems.templates.conventions import wrap_dim
from flag_gems.templates.forms import form
from flag_gems.templates.mapping import Addresses, Inside, Position, copy, map_elements
from flag_gems.templates.reduction import SUM, Rows, choose_tiling, partial_states, state_dtype
from flag_gems.templates.sizes import ALL_DTYPES, NUMERIC, triton_dtype


def running_sum(ctx: Context, x: TensorSpec, dim: int, dtype: torch.dtype) -> TensorSpec:
    """Inclusive sums along `dim` of x converted to `dtype`, in a new contiguous tensor."""
    return _scan_into(ctx, x, wrap_dim(dim, x.ndim), ctx.empty(x.shape, dtype))


@declare("cumsum", aten=("cumsum", "cumsum.out", "cumsum_"), heavy=False, cases=workloads.cumsum)
def cumsum(
    ctx: Context, x: TensorSpec, dim: int, *, dtype: torch.dtype | None = None, out: TensorSpec | None = None
) -> TensorSpec:
    dtype = total_dtype(x, dtype or (out.dtype if out else None))
    ctx.require_dtypes(ALL_DTYPES, x)
    ctx.require_dtypes(NUMERIC, dtype)
    dim, out = wrap_dim(dim, x.ndim), ctx.output(out, x.shape, dtype)
    ctx.require_writable(out, None if out.slot == x.slot or same_elements(x, out) else x)
    if out.contiguous:
        return _scan_into(ctx, x, dim, out)
    return copy(ctx, running_sum(ctx, x, dim, dtype), out)


def _scan_into(ctx: Context, x: TensorSpec, dim: int, out: TensorSpec, may_split: bool = True) -> TensorSpec:
    """`out` is contiguous, and may be x: a program reads each block before it writes there."""
    if not x.numel:
        return out
    rows = Rows.of(ctx, x, [other for other in range(x.ndim) if other != dim], [dim] if x.ndim else [])
    state, inner = state_dtype(out.dtype), math.prod(x.shape[dim + 1 :])
    tiling = choose_tiling(rows, 3 * state.itemsize, ctx.target, may_split)
    totals = partial_states(ctx, SUM, rows, tiling, out.dtype).value if tiling.splits > 1 else None
    if totals:
        _scan_into(ctx, totals, 0, totals, may_split=False)
    one_dimension = inner in (1, rows.count)
    ctx.launch(
        kernels.running_sum,
        tiling.programs,
        **rows.arguments,
        **tiling.arguments,
        totals=totals,
        out=out,
        out_inner=None if one_dimension else inner,
        out_outer=1 if inner == rows.count else rows.length * inner,
        out_col=inner,
        STATE=triton_dtype(state),
        INDEX=ctx.index_type(rows.x, out),
    )
    return out


# `nonzero`: the host reads how many there are, and a running count then gives each its place.


def _reference(x: Tensor, size: int | None = None, out: Tensor | None = None) -> Tensor:
    return torch.nonzero(x, out=out)


@declare(
    "nonzero",
    aten=("nonzero", "nonzero.out"),
    heavy=False,
    reference=_reference,
    cases=workloads.nonzero_cases,
)
def nonzero(
    ctx: Context, x: TensorSpec, size: int | None = None, out: TensorSpec | None = None
) -> TensorSpec:
    """`size` is the number of nonzero elements. ATen's call lacks it, and the host calls again with it."""
    ctx.require_dtypes(ALL_DTYPES, x)
    if out:
        require(out.dtype == torch.int64, "out= has another dtype")
        ctx.require_writable(out, x)
    if size is None and x.numel:
        raise NeedsData(_count_then_place)
    size = size or 0
    out = ctx.output(out, (size, x.ndim), torch.int64, (1, size))
    if not out.numel:
        return out

    flags = ctx.empty(x.shape, torch.bool)
    map_elements(ctx, kernels.is_set, [flags], x)
    flat = flags.view((x.numel,), (1,))
    ranks = running_sum(ctx, flat, 0, torch.int32 if x.numel < INT32_LIMIT else torch.int64)
    direct = x.ndim == 1 and out.contiguous
    found = out if direct else ctx.empty((size, 1), torch.int64)
    operands = (flat, ranks, Position((1,)), Addresses(found, (0,)), Inside(), size)
    map_elements(ctx, kernels.compact, [], *operands, shape=flat.shape, cost=4)
    for dim in range(0 if direct else x.ndim):
        map_elements(
            ctx, kernels.coordinate, [out.narrow(1, dim, 1)], found, flags.strides[dim], x.shape[dim]
        )
    return out


def _count_then_place(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    size = int(calls.run(count_nonzero, x, []))
    if out is None:
        return calls.run(nonzero, x, size)
    if out.shape != (size, x.ndim):
        warn_if_resized(out, (size, x.ndim))  # For PyTorch's warning.
        out.resize_(0)
    return calls.run(form(nonzero, "nonzero.out"), x, size, out=out)
