"""Gathers along one dimension."""

from flag_gems.ops.index import cases
from flag_gems.ops.index.reading import read
from flag_gems.ops.index.selection import elements_along, require_on_device, slices_along
from flag_gems.ops.tile.dims import wrap_dim
from flag_gems.ops.tile.sizes import ALL_DTYPES
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec


@declare("gather", aten=("gather", "gather.out"), heavy=False, cases=cases.gather)
def gather(
    ctx: Context, x: TensorSpec, dim: int, index: TensorSpec, *, sparse_grad: bool = False
) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, x)
    require_on_device(x, index)
    dim = wrap_dim(dim, x.ndim)
    out = ctx.empty(index.shape, x.dtype)
    # ATen checks neither the shape nor the dtype of an empty index.
    return read(ctx, elements_along(x, dim, index), out) if index.numel else out


@declare(
    "index_select",
    aten=("index_select", "index_select.out"),
    aliases=("embedding",),
    heavy=False,
    cases=cases.index_select,
)
def index_select(ctx: Context, x: TensorSpec, dim: int, index: TensorSpec) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, x)
    require_on_device(x, index)
    require(x.ndim or index.numel == 1, "a 0-dim tensor takes one index")
    selection = slices_along(x, wrap_dim(dim, x.ndim), index)
    return read(ctx, selection, ctx.empty(selection.shape if x.ndim else (), x.dtype))
