# mypy: allow-untyped-defs, allow-incomplete-defs
"""Routes tokens to their experts and back."""

import triton
import triton.language as tl

from flag_gems.templates.tile_kernels import lanes, load_tile, store_tile

# Each token's k likeliest experts.


@triton.jit(do_not_specialize=["tokens", "k", "first_program"])
def pick_experts(
    logits, weights, ids, sources, tokens, experts, k, first_program,
    logits_row, logits_col, weights_row, weights_col, ids_row, ids_col, sources_row, sources_col,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr, EXPERTS: tl.constexpr, K: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS tokens. Ties go to the lower id and NaN comes first, so a token's ids differ."""
    row = (first_program + tl.program_id(0)).to(INDEX) * ROWS
    expert = tl.arange(0, EXPERTS)[None, :]
    rank = tl.arange(0, K)[None, :]
    x = load_tile(logits, row, 0, tokens, experts, logits_row, logits_col, ROWS, EXPERTS, INDEX).to(
        tl.float32
    )
    key = tl.where(expert < experts, tl.where(x != x, float("inf"), x), float("-inf"))
    top = tl.max(key, 1)[:, None]
    shares = tl.exp(key - top)

    # A taken expert gets an id that loses every tie, since a logit may be -inf too.
    free = expert + tl.zeros((ROWS, EXPERTS), tl.int32)
    best = tl.full((ROWS, K), float("-inf"), tl.float32)
    picked = tl.zeros((ROWS, K), tl.int32)
    for turn in range(k):
        largest = tl.max(key, 1)[:, None]
        winner = tl.min(tl.where(key == largest, free, EXPERTS), 1)[:, None]
        best = tl.where(rank == turn, largest, best)
        picked = tl.where(rank == turn, winner, picked)
        key = tl.where(expert == winner, float("-inf"), key)
        free = tl.where(expert == winner, EXPERTS, free)

    kept = tl.exp(best - top)
    if RENORMALIZE:
        shares = kept
    store_tile(weights, kept / tl.sum(shares, 1)[:, None], row, 0, tokens, k, weights_row, weights_col, INDEX)
    store_tile(ids, picked, row, 0, tokens, k, ids_row, ids_col, INDEX)
    source = rank * tokens + (row + tl.arange(0, ROWS))[:, None]
    store_tile(sources, source, row, 0, tokens, k, sources_row, sources_col, INDEX)


# Moves tokens to their experts and back.
#
# A slot is one of a token's k choices. Its place is its row among all slots sorted by expert, or -1 if it
# names no expert here.


@triton.jit
def _expert_of(slot, ids, expert_map, slots, mapped, experts):
    """-1 for none."""
    named = tl.load(ids + slot, slot < slots, other=-1)
    if expert_map is not None:
        named = tl.load(expert_map + named, (named >= 0) & (named < mapped), other=-1)
    return tl.where((named >= 0) & (named < experts), named, -1).to(tl.int32)


@triton.jit(do_not_specialize=["slots", "mapped", "experts", "first_program"])
def place_slots(
    ids, expert_map, places, ends, slots, mapped, experts, first_program,
    BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A stable counting sort. A program owns an expert: it counts earlier slots, then places its own."""
    expert = first_program + tl.program_id(0)
    lane = tl.arange(0, BLOCK).to(INDEX)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, slots, BLOCK):
        named = _expert_of(first + lane, ids, expert_map, slots, mapped, experts)
        earlier += ((named >= 0) & (named < expert)).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, slots, BLOCK):
        slot = first + lane
        named = _expert_of(slot, ids, expert_map, slots, mapped, experts)
        own = (named == expert).to(tl.int32)
        # The first program also marks the slots that nobody owns.
        written = (tl.maximum(named, 0) == expert) & (slot < slots)
        tl.store(places + slot, own * (end + tl.cumsum(own, 0)) - 1, written)
        end += tl.sum(own)
    tl.store(ends + expert, end)


@triton.jit(do_not_specialize=["slots", "k", "first_program"])
def spread_tokens(
    x, rows, places, weights, slots, k, width, x_row, first_program,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Copies each slot's token to its place, times its weight if there are `weights`."""
    slot, col = lanes(first_program, width, ROWS, COLS, INDEX)
    place = tl.load(places + slot, slot < slots, other=-1).to(INDEX)[:, None]
    moved = (place >= 0) & (col < width)
    tile = tl.load(x + ((slot // k)[:, None] * x_row + col), moved)
    if weights is not None:
        tile = tile.to(tl.float32) * tl.load(weights + slot, slot < slots).to(tl.float32)[:, None]
    tl.store(rows + (place * width + col), tile.to(rows.dtype.element_ty), moved)


@triton.jit(do_not_specialize=["tokens", "k", "first_program"])
def collect_tokens(
    out, rows, places, weights, tokens, k, width, out_row, out_col, first_program,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Sums the rows at the places of each token's slots, in order, times their `weights` if there are any."""
    token, col = lanes(first_program, width, ROWS, COLS, INDEX)
    exists = token < tokens
    total = tl.zeros((ROWS, COLS), tl.float32)
    for choice in range(k):
        place = tl.load(places + (token * k + choice), exists, other=-1).to(INDEX)[:, None]
        term = tl.load(rows + (place * width + col), (place >= 0) & (col < width), other=0).to(tl.float32)
        if weights is not None:
            weight = tl.load(weights + (token * k + choice), exists).to(tl.float32)[:, None]
            term *= tl.where(place >= 0, weight, 0)
        total += term
    destination = out + (token[:, None] * out_row + col * out_col)
    tl.store(destination, total.to(out.dtype.element_ty), exists[:, None] & (col < width))
