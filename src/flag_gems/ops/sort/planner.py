import torch

from flag_gems.ops.layout.formats import preserved_strides
from flag_gems.ops.sort import cases, tiles
from flag_gems.ops.sort.ranking import merge_sort, rank_along
from flag_gems.ops.sort.selection import select
from flag_gems.ops.tile.dims import wrap_dim
from flag_gems.ops.tile.sizes import ALL_DTYPES, NUMERIC
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec


def sort_rows(ctx: Context, x: TensorSpec, descending: bool = False) -> tuple[TensorSpec, TensorSpec]:
    """A stable sort along the last dimension: contiguous values, and their int64 positions in x."""
    outs = ctx.empty(x.shape, x.dtype), ctx.empty(x.shape, torch.int64)
    rank_along(ctx, merge_sort, x, wrap_dim(-1, x.ndim), descending, outs)
    return outs


@declare("sort", aten=("sort.stable", "sort.values_stable"), heavy=False, cases=cases.sort)
def sort(
    ctx: Context, x: TensorSpec, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> tuple[TensorSpec, TensorSpec]:
    ctx.require_dtypes(ALL_DTYPES, x)
    dim, strides = wrap_dim(dim, x.ndim), preserved_strides(x)
    outs = ctx.empty_strided(x.shape, strides, x.dtype), ctx.empty_strided(x.shape, strides, torch.int64)
    rank_along(ctx, merge_sort, x, dim, descending, outs)
    if x.ndim and x.shape[dim] > tiles.LONGEST_RUN:
        ctx.weakness = "a radix sort makes fewer passes over rows this long"
    return outs


@declare("topk", aten=("topk", "topk.values"), heavy=False, cases=cases.topk)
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
