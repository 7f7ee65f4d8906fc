# mypy: allow-untyped-defs, allow-incomplete-defs
"""Routes tokens to their experts and back."""

import triton
import triton.language as tl

from flag_gems.ops.gate.kernels import gated, gated_backward
from flag_gems.ops.gemm.kernels import find_row_tiles, locate_group_tile, store_group_rows, zero_last_rows
from flag_gems.templates.gemm_kernels import picked_rows, sum_steps
from flag_gems.templates.tile_kernels import grouped_tile, lanes, load_tile, store_tile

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


@triton.jit(do_not_specialize=["slots", "k", "mapped", "experts", "first_program"])
def place_slots(
    ids, expert_map, places, slot_at, token_at, ends, slots, k, mapped, experts, first_program,
    BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A stable counting sort. A program owns an expert: it counts earlier slots, then places its own.

    `slot_at` and `token_at` say what lies at each place, up to the last expert's end.
    """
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
        place = own * (end + tl.cumsum(own, 0)) - 1
        tl.store(places + slot, place, written)
        tl.store(slot_at + place, slot, own != 0)
        tl.store(token_at + place, slot // k, own != 0)
        end += tl.sum(own)
    tl.store(ends + expert, end)


@triton.jit(do_not_specialize=["slots", "experts", "blocks", "first_program"])
def pad_blocks(
    ids, slot_at, ends, expert_map, padded, block_experts, total, slots, experts, length, blocks,
    first_program, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, EXPERTS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Copies each expert's sorted slots to whole blocks, and fills up with `slots`. A program owns BLOCKS."""
    block = (first_program + tl.program_id(0)) * BLOCKS + tl.arange(0, BLOCKS)
    expert, first, end, count = find_row_tiles(ends, 1, block, experts, slots, BLOCK, EXPERTS)
    if expert_map is not None:
        expert = tl.load(expert_map + expert)
    expert, end = tl.where(block < count, expert, -1), tl.where(block < count, end, 0)
    tl.store(block_experts + block, expert, block < blocks)
    for col in range(0, BLOCK, COLS):
        within = col + tl.arange(0, COLS)[None, :]
        place, at = first[:, None] + within, block[:, None] * BLOCK + within
        slot = tl.load(slot_at + place, place < end[:, None], other=slots)
        tl.store(padded + at, slot, (within < BLOCK) & (at < length))
        # `padded` is at least as long as `ids`, so every id is checked.
        named = tl.load(ids + at, at < slots, other=-1)
        tl.device_assert((named >= -1) & (named < experts), "topk_ids holds an id that is no expert's")
    if first_program + tl.program_id(0) == 0:
        tl.store(total, count * BLOCK)


@triton.jit(do_not_specialize=["slots", "k", "first_program"])
def spread_tokens(
    x, rows, places, slots, k, width, x_row, first_program,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Copies each slot's token to its place, for a matmul that cannot gather."""
    slot, col = lanes(first_program, width, ROWS, COLS, INDEX)
    place = tl.load(places + slot, slot < slots, other=-1).to(INDEX)[:, None]
    moved = (place >= 0) & (col < width)
    tl.store(rows + (place * width + col), tl.load(x + ((slot // k)[:, None] * x_row + col), moved), moved)


@triton.jit(do_not_specialize=["first_program", "groups", "m", "tiles_m", "steps"])
def project_tokens(
    a, b, up, c, projected, offsets, picks, weights, slot_at, first_program, groups, m, n, k, tiles_m, steps,
    a_row, a_col, b_batch, b_row, b_col, c_row, c_col, offsets_group,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    A_ACCESS: tl.constexpr, B_ACCESS: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """c = activation(w * a @ b[g]) * (w * a @ up[g]), for each expert's tokens; w is 1 without `weights`.

    A program owns one tile. It may keep both matmuls' results, side by side, in `projected`.
    """
    group, row, col, end, steps = locate_group_tile(
        offsets, offsets_group, first_program + tl.program_id(0), groups, m, n, tiles_m, steps,
        BLOCK_M, BLOCK_N, GROUP,
    )  # fmt: skip
    gates, ups = sum_steps(
        a if picks is None else picked_rows(a, picks, row, end, a_row, BLOCK_M, INDEX), b, up,
        group, row, col, 0, steps, end, n, k, 0, a_row if picks is None else 0, a_col, b_batch, b_row, b_col,
        None, None, None, None, None, None, None, None,
        BLOCK_M, BLOCK_N, BLOCK_K, A_ACCESS, B_ACCESS, PRECISION, INDEX,
    )  # fmt: skip
    # Rounded, as backward will read them.
    gates, ups = gates.to(c.dtype.element_ty), ups.to(c.dtype.element_ty)
    if projected is not None:
        store_tile(projected, gates, row, col, end, n, 2 * n, 1, INDEX)
        store_tile(projected + n, ups, row, col, end, n, 2 * n, 1, INDEX)
    gates, ups = gates.to(tl.float32), ups.to(tl.float32)
    if weights is not None:
        places = row + tl.arange(0, BLOCK_M)
        owned = (places < end) & (group < groups)
        weight = tl.load(weights + tl.load(slot_at + places, owned, other=0), owned, other=0).to(tl.float32)
        gates, ups = gates * weight[:, None], ups * weight[:, None]
    store_tile(c, gated(gates, ups, ACTIVATION), row, col, end, n, c_row, c_col, INDEX)


@triton.jit(do_not_specialize=["groups", "m", "steps"])
def project_listed_tiles(
    a, pairs, c_rows, projected, gate_rows, up_rows, offsets, table, groups, m, n, steps, offsets_group,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """As `project_tokens` with no weights, on sorted tokens and `gemm_listed_tiles`' schedule.

    `pairs` is (experts, 2, n, k), so one load stacks the gate's rows on the up projection's, and one matmul
    gives both. With two matmuls in a flattened loop, ptxas would wait after every matrix instruction.
    """
    tiles_m = tl.load(table)
    tiles_n = tl.cdiv(n, BLOCK_N)
    getattr(tl, "assume")(steps > 0)  # noqa: B009
    for unit in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
        tile_m, tile_n = grouped_tile(unit, tiles_m, tiles_n, GROUP)
        entry = table + 1 + 3 * tile_m
        group, row, col = tl.load(entry), tl.load(entry + 1), tile_n * BLOCK_N
        both = tl.zeros((BLOCK_M, 2 * BLOCK_N), tl.float32)
        for step in range(steps):
            x = a.load([0, row, step * BLOCK_K]).reshape(BLOCK_M, BLOCK_K)
            y = pairs.load([group, 0, col, step * BLOCK_K]).reshape(2 * BLOCK_N, BLOCK_K)
            both = tl.dot(x, tl.trans(y), both)
        gates, ups = tl.split(both.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1))
        end = tl.load(entry + 2)
        if projected is not None:
            store_group_rows(gate_rows, gates, row, col, end)
            store_group_rows(up_rows, ups, row, col, end)
        store_group_rows(c_rows, gated(gates, ups, ACTIVATION), row, col, end)
    if projected is not None:
        zero_last_rows(
            projected, offsets, offsets_group, groups, m, 2 * n, 2 * tiles_n, 2 * n, BLOCK_N, INDEX
        )


@triton.jit(do_not_specialize=["slots", "first_program"])
def gate_slots_backward(
    hidden, projected, places, weights, grad_projected, grad_weights, slots, width, first_program,
    ROWS: tl.constexpr, COLS: tl.constexpr, ACTIVATION: tl.constexpr, WEIGH_INPUT: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """From the gradient of each slot's hidden row, to those of its projections and its weight.

    A program owns ROWS slots. `hidden` holds that gradient, and then what met the second matrix.
    """
    slot = (first_program + tl.program_id(0)).to(INDEX) * ROWS + tl.arange(0, ROWS)
    place = tl.load(places + slot, slot < slots, other=-1).to(INDEX)[:, None]
    weight = tl.load(weights + slot, slot < slots).to(tl.float32)[:, None]
    terms = tl.zeros((ROWS, COLS), tl.float32)
    for first in range(0, width, COLS):
        col = first + tl.arange(0, COLS)[None, :]
        inside = (place >= 0) & (col < width)
        at, pair = place * width + col, place * (2 * width) + col
        grad = tl.load(hidden + at, inside, other=0).to(tl.float32)
        gate = tl.load(projected + pair, inside, other=0).to(tl.float32)
        up = tl.load(projected + (pair + width), inside, other=0).to(tl.float32)
        if WEIGH_INPUT:
            opened = gated(gate * weight, up * weight, ACTIVATION)
            grad_gate, grad_up = gated_backward(grad, gate * weight, up * weight, ACTIVATION)
            terms += tl.where(inside, grad_gate * gate + grad_up * up, 0.0)
        else:
            opened = gated(gate, up, ACTIVATION)
            grad_gate, grad_up = gated_backward(grad, gate, up, ACTIVATION)
            terms += grad * opened
            opened *= weight
        tl.store(hidden + at, opened.to(hidden.dtype.element_ty), inside)
        tl.store(grad_projected + pair, (grad_gate * weight).to(hidden.dtype.element_ty), inside)
        tl.store(grad_projected + (pair + width), (grad_up * weight).to(hidden.dtype.element_ty), inside)
    tl.store(grad_weights + slot, tl.sum(terms, 1).to(grad_weights.dtype.element_ty), slot < slots)


@triton.jit(do_not_specialize=["tokens", "k", "first_program"])
def collect_tokens(
    out, rows, places, weights, tokens, k, width, out_row, out_col, first_program,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Sums the rows of each token's slots, in order: at their `places`, times their `weights`, if given."""
    token, col = lanes(first_program, width, ROWS, COLS, INDEX)
    exists = token < tokens
    total = tl.zeros((ROWS, COLS), tl.float32)
    for choice in range(k):
        if places is None:
            place = tl.where(exists, token * k + choice, -1)[:, None]
        else:
            place = tl.load(places + (token * k + choice), exists, other=-1).to(INDEX)[:, None]
        term = tl.load(rows + (place * width + col), (place >= 0) & (col < width), other=0).to(tl.float32)
        if weights is not None:
            weight = tl.load(weights + (token * k + choice), exists).to(tl.float32)[:, None]
            term *= tl.where(place >= 0, weight, 0)
        total += term
    destination = out + (token[:, None] * out_row + col * out_col)
    tl.store(destination, total.to(out.dtype.element_ty), exists[:, None] & (col < width))


@triton.jit(do_not_specialize=["first_program"])
def sum_places(
    sums, rows, ends, width, first_program, ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr
):
    """Sums the rows at each expert's places. A program owns COLS columns of one expert."""
    program, blocks = (first_program + tl.program_id(0)).to(INDEX), (width + (COLS - 1)) // COLS
    expert, col = program // blocks, program % blocks * COLS + tl.arange(0, COLS)
    start, end = tl.load(ends + (expert - 1), expert > 0, other=0), tl.load(ends + expert)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for first in range(start, end, ROWS):
        place = (first + tl.arange(0, ROWS)).to(INDEX)[:, None]
        inside = (place < end) & (col[None, :] < width)
        total += tl.load(rows + (place * width + col[None, :]), inside, other=0).to(tl.float32)
    tl.store(sums + (expert * width + col), tl.sum(total, 0).to(sums.dtype.element_ty), col < width)
