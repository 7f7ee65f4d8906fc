# mypy: allow-untyped-defs, allow-incomplete-defs
"""Each token's k likeliest experts."""

import triton
import triton.language as tl

from flag_gems.ops.tile.kernels import load_tile, store_tile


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
