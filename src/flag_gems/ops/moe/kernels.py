# mypy: allow-untyped-defs, allow-incomplete-defs
"""Moves tokens to their experts and back.

A slot is one of a token's k choices. Its place is its row among all slots sorted by expert, or -1 if it names
no expert here.
"""

import triton
import triton.language as tl

from flag_gems.ops.index.run_kernels import lanes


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
