# mypy: allow-untyped-defs, allow-incomplete-defs
import triton
import triton.language as tl

from flag_gems.templates.tile_kernels import load_tile, store_tile


@triton.jit
def _over_scale(tile, scale, scale_head, head, HEADS: tl.constexpr, LARGEST: tl.constexpr):
    """What is out of range becomes the largest value, and NaN stays."""
    heads = head + tl.arange(0, tile.shape[0])[:, None]
    divisor = tl.load(scale + heads * scale_head, heads < HEADS, other=1).to(tl.float32)
    x = tl.div_rn(tile.to(tl.float32), tl.broadcast_to(divisor, tile.shape))
    return tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))


@triton.jit(do_not_specialize=["capacity", "slots_token", "k_scale_head", "v_scale_head", "first_program"])
def cache_tokens(
    key, value, key_cache, value_cache, slots, k_scale, v_scale,
    capacity, slots_token, k_scale_head, v_scale_head, first_program,
    key_token, key_head, key_feature, value_token, value_head, value_feature,
    key_cache_page, key_cache_row, key_cache_head, key_cache_feature,
    value_cache_page, value_cache_row, value_cache_head, value_cache_feature,
    HEADS: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, PAGE: tl.constexpr, LARGEST: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """cache[slot // PAGE, slot % PAGE] = token, for k and v. A program owns BLOCK_HEADS heads of a token."""
    program = first_program + tl.program_id(0)
    tiles = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token = (program // tiles).to(INDEX)
    head = program % tiles * BLOCK_HEADS
    slot = tl.load(slots + token * slots_token)
    tl.device_assert(slot < capacity, "slot_mapping has a slot past the end of the cache")
    heads = tl.where((slot >= 0) & (slot < capacity), HEADS, 0)
    page = (slot // PAGE).to(INDEX)
    row = (slot % PAGE).to(INDEX)

    key += token * key_token
    value += token * value_token
    keys = load_tile(key, head, 0, heads, DIM, key_head, key_feature, BLOCK_HEADS, BLOCK_DIM, INDEX)
    values = load_tile(value, head, 0, heads, V_DIM, value_head, value_feature, BLOCK_HEADS, BLOCK_DIM, INDEX)
    if k_scale is not None:
        keys = _over_scale(keys, k_scale, k_scale_head, head, HEADS, LARGEST)
        values = _over_scale(values, v_scale, v_scale_head, head, HEADS, LARGEST)
    key_cache += page * key_cache_page + row * key_cache_row
    value_cache += page * value_cache_page + row * value_cache_row
    store_tile(key_cache, keys, head, 0, heads, DIM, key_cache_head, key_cache_feature, INDEX)
    store_tile(value_cache, values, head, 0, heads, V_DIM, value_cache_head, value_cache_feature, INDEX)
