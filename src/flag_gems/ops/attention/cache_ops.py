"""Writing tokens to a paged cache, with vLLM's arguments. An FP8 cache holds each value over its scale."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from flag_gems.ops.attention import cache_kernels, workloads
from flag_gems.ops.attention.call import FP8
from flag_gems.runtime.calls import leave_to_pytorch
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tracing import is_traced, needs_grad, obstacle
from flag_gems.templates.sizes import FLOATS, ceil_div, gather_cost, power_of_two, warps_for

_TILE = 2048
# vLLM's spellings have an underscore, and FlagGems' have none.
_FORMATS = {
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8e4m3"), torch.float8_e4m3fn),
    **dict.fromkeys(("fp8_e5m2", "fp8e5m2"), torch.float8_e5m2),
}


def reshape_and_cache_reference(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    if not slots.numel():
        return
    # Selecting the kept tokens would wait for the device, so a skipped one repeats a kept one's write.
    kept = slots >= 0
    tokens = torch.where(kept, torch.arange(slots.shape[0], device=slots.device), kept.int().argmax())
    slots = slots[tokens].clamp(min=0)
    for new, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        if scale is not None:
            new, cache = quantized(new, scale, cache.dtype).view(torch.uint8), cache.view(torch.uint8)
        place = (slots // cache.shape[1], slots % cache.shape[1])
        cache[place] = torch.where(kept[tokens, None, None], new[tokens], cache[place])


def quantized(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return (x.float() / scale.float()[:, None]).clamp(-largest, largest).to(dtype)


@declare(
    "reshape_and_cache",
    aliases=("concat_and_cache_mla",),
    reference=reshape_and_cache_reference,
    writes=("key_cache", "value_cache"),
    cases=workloads.reshape_and_cache,
    custom_op=True,
)
def reshape_and_cache_op(
    ctx: Context,
    key: TensorSpec,
    value: TensorSpec,
    key_cache: TensorSpec,
    value_cache: TensorSpec,
    slots: TensorSpec,
    k_scale: TensorSpec | None = None,
    v_scale: TensorSpec | None = None,
) -> None:
    """Token i of (tokens, heads, dim) goes to row `slots[i]` of (pages, rows, heads, dim), or nowhere.

    An FP8 cache has scales, of (heads,).
    """
    ctx.require_dtypes(FLOATS, key, k_scale, v_scale)
    ctx.require_dtypes(FP8 if k_scale else [key.dtype], key_cache)
    require(key.dtype == value.dtype and key_cache.dtype == value_cache.dtype, "dtypes differ")
    require(
        slots.ndim == 1 and slots.dtype in (torch.int32, torch.int64), "slots are not a vector of indices"
    )
    for new, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        fits = new.ndim == 3 and new.shape[0] >= slots.numel and new.shape[1:] == cache.shape[2:]
        require(fits and cache.shape[:3] == key_cache.shape[:3], "shapes differ")
        require(
            not (k_scale or v_scale) or (scale and scale.shape == new.shape[1:2]), "the scales do not fit"
        )
        ctx.require_writable(cache, key, value, slots, k_scale, v_scale)
    pages, page, heads, dim = key_cache.shape
    require(page > 0, "pages have no rows")

    width = power_of_two(max(dim, value.shape[2]))
    adjacent = all(x.strides[-1] == 1 for x in (key, value, key_cache, value_cache))
    tile = _TILE if adjacent else _TILE // gather_cost(ctx.target)
    height = power_of_two(heads, most=max(tile // width, 1))
    ctx.launch(
        cache_kernels.cache_tokens,
        slots.numel * ceil_div(heads, height),
        warps=warps_for(height * width, 16 // key_cache.dtype.itemsize, ctx.target.warp_size),
        checks_indices=True,
        **strided("key", key, "token", "head", "feature"),
        **strided("value", value, "token", "head", "feature"),
        **strided("key_cache", key_cache, "page", "row", "head", "feature"),
        **strided("value_cache", value_cache, "page", "row", "head", "feature"),
        **strided("slots", slots, "token"),
        **strided("k_scale", k_scale, "head"),
        **strided("v_scale", v_scale, "head"),
        capacity=pages * page,
        HEADS=heads,
        DIM=dim,
        V_DIM=value.shape[2],
        PAGE=page,
        LARGEST=torch.finfo(key_cache.dtype).max if k_scale else None,
        BLOCK_HEADS=height,
        BLOCK_DIM=width,
        INDEX=ctx.index_type(key, value, key_cache, value_cache, slots),
    )


@reshape_and_cache_op.public
def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Writes token i of `key` and `value` to row `slot_mapping[i]` of the caches; a negative slot is skipped.

    The caches are (blocks, block_size, heads, dim). The scales apply only to FP8 ones.
    """
    key_cache, value_cache = (_as_named(cache, kv_cache_dtype) for cache in (key_cache, value_cache))
    if slot_mapping.ndim != 1 or slot_mapping.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"slot_mapping must be a vector of int32 or int64; found {_described(slot_mapping)}")
    is_fp8 = key_cache.dtype in FP8
    for name, new, cache in (("key", key, key_cache), ("value", value, value_cache)):
        fits = new.ndim == 3 and new.shape[0] >= slot_mapping.shape[0] and new.shape[1:] == cache.shape[2:]
        alike = (new.dtype, cache.dtype) == (key.dtype, key_cache.dtype if is_fp8 else key.dtype)
        if not (fits and alike and cache.shape[:3] == key_cache.shape[:3]):
            raise ValueError(
                f"{name} must be (tokens, heads, dim) with a token for each slot, and {name}_cache (blocks, "
                "block_size, heads, dim) of that dtype or FP8; "
                f"found {_described(new)} and {_described(cache)}"
            )
    scales = [expanded_scale("a scale", x, key.shape[1:2], key) for x in (k_scale, v_scale)] if is_fp8 else []
    args = (key.detach(), value.detach(), key_cache, value_cache, slot_mapping, *scales)
    if needs_grad(args):
        raise NotImplementedError("writing to a cache has no gradient, and this cache requires one")
    if is_traced(key) and not obstacle(args):
        torch.ops.flag_gems.reshape_and_cache(*args)
    elif not reshape_and_cache_op.attempt_in_place((key_cache, value_cache), *args):
        leave_to_pytorch(
            reshape_and_cache_op, obstacle(args) or "no kernel for this dtype, device or overlap"
        )
        reshape_and_cache_op.reference(*args)


@reshape_and_cache_op.public
def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    scale: Tensor | float | None = None,
) -> None:
    """Writes each token's latent and its rotated key side by side to (blocks, block_size, features)."""
    if not (
        kv_c.ndim == k_pe.ndim == kv_cache.ndim - 1 == 2
        and kv_c.shape[1] + k_pe.shape[1] == kv_cache.shape[2]
    ):
        raise ValueError(
            "kv_c and k_pe must be (tokens, features), and kv_cache (blocks, block_size, features of both); "
            f"found {_described(kv_c)}, {_described(k_pe)} and {_described(kv_cache)}"
        )
    cache, rank = kv_cache[:, :, None], kv_c.shape[1]
    halves = cache[..., :rank], cache[..., rank:]
    reshape_and_cache_flash(kv_c[:, None], k_pe[:, None], *halves, slot_mapping, kv_cache_dtype, scale, scale)


def _as_named(cache: Tensor, name: str) -> Tensor:
    """vLLM allocates an FP8 cache as bytes."""
    if name in _FORMATS and cache.dtype in (torch.uint8, _FORMATS[name]):
        return cache.view(_FORMATS[name]) if cache.dtype == torch.uint8 else cache
    if name not in ("auto", str(cache.dtype).removeprefix("torch.")):
        raise ValueError(
            f"kv_cache_dtype is {name!r} and the cache is {cache.dtype}. It must be 'auto', or for a cache "
            f"of bytes or of that FP8 type one of {', '.join(_FORMATS)}"
        )
    return cache


def expanded_scale(name: str, scale: Tensor | float | None, shape: Sequence[int], like: Tensor) -> Tensor:
    """None stands for 1."""
    if not isinstance(scale, Tensor):
        if scale is not None and not 0 < scale < math.inf:
            raise ValueError(f"{name} must be positive and finite; found {scale}")
        scale = like.new_full((), 1.0 if scale is None else scale, dtype=torch.float32)
    sizes = zip(reversed(scale.shape), reversed(shape), strict=False)
    if scale.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"{name} has shape {tuple(scale.shape)}; it must broadcast to {tuple(shape)}")
    return scale.detach().to(like.device).expand(shape)


def _described(x: Tensor) -> str:
    return f"{tuple(x.shape)} of {x.dtype}"
