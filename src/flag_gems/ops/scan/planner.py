import math

import torch

from flag_gems.ops.mapping.planner import copy
from flag_gems.ops.reduce.planner import total_dtype
from flag_gems.ops.reduce.reductions import SUM, state_dtype
from flag_gems.ops.reduce.rows import Rows
from flag_gems.ops.reduce.template import partial_states
from flag_gems.ops.reduce.tiles import choose_tiling
from flag_gems.ops.scan import cases, kernels
from flag_gems.ops.tile.dims import wrap_dim
from flag_gems.ops.tile.dtypes import triton_dtype
from flag_gems.ops.tile.sizes import ALL_DTYPES, NUMERIC
from flag_gems.runtime.context import Context
from flag_gems.runtime.overlap import same_elements
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec


def running_sum(ctx: Context, x: TensorSpec, dim: int, dtype: torch.dtype) -> TensorSpec:
    """Inclusive sums along `dim` of x converted to `dtype`, in a new contiguous tensor."""
    return _scan_into(ctx, x, wrap_dim(dim, x.ndim), ctx.empty(x.shape, dtype))


@declare("cumsum", aten=("cumsum", "cumsum.out", "cumsum_"), heavy=False, cases=cases.cumsum)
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
