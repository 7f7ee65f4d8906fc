# mypy: allow-untyped-defs, allow-incomplete-defs
import triton
import triton.language as tl

from flag_gems.templates.tile_kernels import load_tile, store_tile


@triton.jit(do_not_specialize=["capacity", "slots_token", "first_program"])
def cache_tokens(
    key, value, key_cache, value_cache, slots, capacity, slots_token, first_program,
    key_token, key_head, key_feature, value_token, value_head, value_feature,
    key_cache_page, key_cache_row, key_cache_head, key_cache_feature,
    value_cache_page, value_cache_row, value_cache_head, value_cache_feature,
    HEADS: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, PAGE: tl.constexpr,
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
    key_cache += page * key_cache_page + row * key_cache_row
    value_cache += page * value_cache_page + row * value_cache_row
    store_tile(key_cache, keys, head, 0, heads, DIM, key_cache_head, key_cache_feature, INDEX)
    store_tile(value_cache, values, head, 0, heads, V_DIM, value_cache_head, value_cache_feature, INDEX)
