import torch

from flag_gems.ops.cache import cases, kernels, reference
from flag_gems.ops.tile.sizes import FLOATS, ceil_div, gather_cost, power_of_two, warps_for
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec

_TILE = 2048


@declare(
    "reshape_and_cache",
    reference=reference.reshape_and_cache,
    writes=("key_cache", "value_cache"),
    cases=cases.reshape_and_cache,
)
def reshape_and_cache(
    ctx: Context,
    key: TensorSpec,
    value: TensorSpec,
    key_cache: TensorSpec,
    value_cache: TensorSpec,
    slots: TensorSpec,
) -> None:
    """Token i of (tokens, heads, dim) goes to row `slots[i]` of (pages, rows, heads, dim), or nowhere."""
    ctx.require_dtypes(FLOATS, key)
    require(key.dtype == value.dtype == key_cache.dtype == value_cache.dtype, "dtypes differ")
    require(
        slots.ndim == 1 and slots.dtype in (torch.int32, torch.int64), "slots are not a vector of indices"
    )
    for new, cache in ((key, key_cache), (value, value_cache)):
        fits = new.ndim == 3 and new.shape[0] >= slots.numel and new.shape[1:] == cache.shape[2:]
        require(fits and cache.shape[:3] == key_cache.shape[:3], "shapes differ")
        ctx.require_writable(cache, key, value, slots)
    pages, page, heads, dim = key_cache.shape
    require(page > 0, "pages have no rows")

    width = power_of_two(max(dim, value.shape[2]))
    adjacent = all(x.strides[-1] == 1 for x in (key, value, key_cache, value_cache))
    tile = _TILE if adjacent else _TILE // gather_cost(ctx.target)
    height = power_of_two(heads, most=max(tile // width, 1))
    ctx.launch(
        kernels.cache_tokens,
        slots.numel * ceil_div(heads, height),
        warps=warps_for(height * width, 16 // key.dtype.itemsize, ctx.target.warp_size),
        checks_indices=True,
        **strided("key", key, "token", "head", "feature"),
        **strided("value", value, "token", "head", "feature"),
        **strided("key_cache", key_cache, "page", "row", "head", "feature"),
        **strided("value_cache", value_cache, "page", "row", "head", "feature"),
        **strided("slots", slots, "token"),
        capacity=pages * page,
        HEADS=heads,
        DIM=dim,
        V_DIM=value.shape[2],
        PAGE=page,
        BLOCK_HEADS=height,
        BLOCK_DIM=width,
        INDEX=ctx.index_type(key, value, key_cache, value_cache, slots),
    )
