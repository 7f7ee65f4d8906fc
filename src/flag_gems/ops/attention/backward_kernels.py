# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="misc"
"""Attention's gradients, with p the softmax and delta = sum(out * grad) - grad_lse along each row:

    grad_v = p^T @ grad        ds = p * (grad @ v^T - delta)
    grad_q = scale * ds @ k    grad_k = scale * ds^T @ q

Each kernel recomputes p and owns all that it writes, so every run gives the same bits.
"""

from typing import Any

import triton
import triton.language as tl

from flag_gems.ops.attention.kernels import (
    LOG2_E,
    UNSPECIALISED,
    Dropout,
    Mask,
    Packing,
    Scoring,
    Segments,
    Statistics,
    TileList,
    Window,
    apply_mask,
    clamp,
    distance,
    dropout_keys,
    edge_tile,
    hooked_scores,
    kept,
    key_range,
    locate,
    scaled_scores,
    times_prob_mod,
    times_score_mod_grad,
    visible,
    weights,
)
from flag_gems.ops.attention.row_kernels import (
    Rows,
    add_weighted,
    dot_in_chunks,
    dot_rows,
    load_rows,
    store_rows,
    zero_rows,
)
from flag_gems.ops.attention.sequence_kernels import count_tiles, find_sequence, other_side
from flag_gems.ops.attention.tile_list_kernels import listed_tiles, same_segment, segment_ids
from flag_gems.runtime.triton_adapter.groups import jit_with_groups
from flag_gems.runtime.triton_adapter.source import kernel_from_source
from flag_gems.templates.tile_kernels import load_tile, store_tile


@jit_with_groups(do_not_specialize=UNSPECIALISED)
def attention_grad_q(
    q: Rows, k: Rows, v: Rows, out: Rows, grad: Rows, grad_q: Rows, saved: Statistics,
    sinks, grad_lse, grad_mask, grad_slopes, grad_sinks, stats, stats_row,
    mask: Mask, segments: Segments, listed: TileList, window: Window, packing: Packing,
    scoring: Scoring, dropout: Dropout,
    batches, heads, group, queries, keys, swizzle, first_program,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, ONE_LOOP: tl.constexpr, CHUNK: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_Q queries of one head.

    It also leaves `stats` for `attention_grad_kv`: rows of log-sums, deltas and peaks for each head, padded
    to whole tiles with values that give zero weights. The gradients of slopes and sinks are left as a term
    for each query.
    """
    tiles = stats_row // BLOCK_Q
    batch, head, tile = locate(first_program + tl.program_id(0), batches, heads, tiles, swizzle)
    tile = tiles - 1 - tile
    stats += (batch * heads + head).to(INDEX) * (3 if scoring.NATURAL else 2) * stats_row
    stats += tile * BLOCK_Q + tl.arange(0, BLOCK_Q)
    sequence = batch
    all_queries = queries
    q_first = 0
    k_first = 0
    shift = 0 if window.offset is None else window.offset
    ahead = 0 if window.right is None else window.right
    if packing.sequences is not None:
        sequence, q_first, queries, tile = find_sequence(
            packing.q_starts, tile, packing.sequences, queries, 1, BLOCK_Q
        )
        sequence, k_first, keys = other_side(
            packing.k_starts, None, sequence, packing.sequences, keys, tile * BLOCK_Q < queries
        )
        shift = keys - queries
    q_end = q_first + queries
    k_end = k_first + keys

    row = tile * BLOCK_Q
    rows = row + tl.arange(0, BLOCK_Q)
    kv_head = head // group
    query, query_tail = load_rows(q, batch, head, q_first + row, q_end, BLOCK_Q, True)
    upstream, upstream_tail = load_rows(grad, batch, head, q_first + row, q_end, BLOCK_Q, True)
    result, result_tail = load_rows(out, batch, head, q_first + row, q_end, BLOCK_Q, True)
    first = (batch * heads + head).to(INDEX) * all_queries + q_first
    delta = tl.sum(result.to(tl.float32) * upstream.to(tl.float32), 1)
    if out.TAIL:
        delta += tl.sum(result_tail.to(tl.float32) * upstream_tail.to(tl.float32), 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + first + rows, rows < queries, other=0)
    log_sum = tl.load(saved.log_sums + first + rows, rows < queries, other=float("inf"))
    tl.store(stats, log_sum)
    tl.store(stats + stats_row, delta)
    peak = 0.0
    if scoring.NATURAL:
        peak = tl.load(saved.peaks + first + rows, rows < queries, other=0)
        tl.store(stats + 2 * stats_row, peak)
    if sinks is not None:
        sunk = tl.exp2((tl.load(sinks + head).to(tl.float32) - peak) * LOG2_E - log_sum)
        tl.store(grad_sinks + first + rows, -sunk * delta, rows < queries)
    if scoring.NATURAL:
        peak = tl.expand_dims(peak, 1)
    if scoring.slopes is not None:
        slope = tl.load(scoring.slopes + sequence * scoring.slopes_batch + head).to(tl.float32)
    if mask.base is not None:
        mask.base += batch.to(INDEX) * mask.batch + head.to(INDEX) * mask.head
    if dropout.seed is not None:
        row_keys = dropout_keys(dropout.seed, batch * heads + head, rows)[:, None]

    acc, acc_tail = zero_rows(q, BLOCK_Q)
    slope_terms = tl.zeros((BLOCK_Q,), tl.float32)
    positions = (rows + shift)[:, None]
    if listed.base is None:
        begin, start, whole, end = key_range(
            row + shift, row + BLOCK_Q - 1 + shift, keys, ahead, window.left,
            BLOCK_K, window.CAUSAL, ONE_LOOP, (window.offset is not None) or (packing.sequences is not None),
        )  # fmt: skip
    else:
        # The loops then run along the list, as if its tiles were adjacent.
        entries, plain, count = listed_tiles(listed, batch, head, tile, INDEX)
        begin, start, whole, end = 0, 0, 0 if ONE_LOOP else plain * BLOCK_K, count * BLOCK_K
    if segments.q is not None:
        q_ids = segment_ids(segments.q, segments.q_batch, batch, rows, queries, INDEX)[:, None]
    origin = begin if ONE_LOOP else 0
    for edge in tl.static_range(1 if ONE_LOOP else 0, 2):
        low = whole - (start - begin) if edge else start
        for step in range(low - origin, (end if edge else whole) - origin, BLOCK_K):
            if listed.base is None:
                col = edge_tile(origin + step, start, whole, window.left if edge else None, BLOCK_K)
            else:
                col = tl.multiple_of(tl.load(entries + (origin + step) // BLOCK_K), BLOCK_K)
            cols = col + tl.arange(0, BLOCK_K)[None, :]
            key, key_tail = load_rows(k, batch, kv_head, k_first + col, k_end, BLOCK_K, edge)
            value, value_tail = load_rows(v, batch, kv_head, k_first + col, k_end, BLOCK_K, edge)
            if CHUNK is None:
                scores = dot_rows(query, query_tail, key, key_tail, k.TAIL, PRECISION)
                dp = dot_rows(upstream, upstream_tail, value, value_tail, v.TAIL, PRECISION)
            else:
                scores = dot_in_chunks(
                    batch, q, head, q_first + row, q_end, k, kv_head, k_first + col, k_end,
                    BLOCK_Q, BLOCK_K, CHUNK, PRECISION,
                )  # fmt: skip
                dp = dot_in_chunks(
                    batch, grad, head, q_first + row, q_end, v, kv_head, k_first + col, k_end,
                    BLOCK_Q, BLOCK_K, CHUNK, PRECISION,
                )  # fmt: skip
            scaled, through_cap = scaled_scores(
                scores, scoring, None if scoring.slopes is None else slope, positions, cols
            )
            scores = hooked_scores(scaled, scoring, batch, head, positions, cols)
            if edge:
                if mask.base is not None:
                    bias = load_tile(
                        mask.base, row, col, queries, keys, mask.row, mask.col, BLOCK_Q, BLOCK_K, INDEX
                    )
                    scores = apply_mask(scores, bias)
            p = weights(scores, peak, log_sum[:, None], scoring)
            if edge:
                seen = visible(rows + shift, col, keys, ahead, window.left, BLOCK_K, window.CAUSAL)
                if segments.q is not None:
                    k_ids = segment_ids(segments.k, segments.k_batch, batch, cols, keys, INDEX)
                    seen = seen & same_segment(q_ids, k_ids)
                p = tl.where(seen, p, 0.0)
            if dropout.seed is not None:
                dp = tl.where(kept(row_keys, cols, dropout.threshold), dp * dropout.keep_scale, 0.0)
            if scoring.PROB_MOD:
                dp = times_prob_mod(dp, p, batch, head, positions, cols)
            ds = p * (dp - delta[:, None])
            if grad_mask is not None:
                store_tile(grad_mask + first * keys, ds, row, col, queries, keys, keys, 1, INDEX)
            if scoring.SCORE_MOD:
                ds = times_score_mod_grad(ds, scaled, batch, head, positions, cols)
            if grad_slopes is not None:
                slope_terms -= tl.sum(ds * distance(positions, cols), 1)
            if scoring.softcap is not None:
                ds *= through_cap
            acc, acc_tail = add_weighted(acc, acc_tail, ds, key, key_tail, k.TAIL, PRECISION)
    if grad_slopes is not None:
        tl.store(grad_slopes + first + rows, slope_terms, rows < queries)
    store_rows(grad_q, acc * scoring.scale, acc_tail * scoring.scale, batch, head, q_first + row, q_end)


@triton.jit
def _load_stat(stats, stats_row, plane, row, ROWS: tl.constexpr, INDEX: tl.constexpr):
    if stats_row is None:
        values = stats.load([plane, row]).reshape(ROWS)
    else:
        values = tl.load(stats + plane.to(INDEX) * stats_row + row + tl.arange(0, ROWS))
    return values[None, :]


@jit_with_groups(do_not_specialize=UNSPECIALISED)
def attention_grad_kv(
    q: Rows, k: Rows, v: Rows, grad: Rows, grad_k: Rows, grad_v: Rows, stats, stats_row,
    mask: Mask, segments: Segments, listed: TileList, window: Window, packing: Packing,
    scoring: Scoring, dropout: Dropout,
    batches, heads, group, shares, queries, keys, swizzle, first_program,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_K keys, and sums over the queries of the heads that read them, or of one of
    `shares` of those heads. The results have a head for each share. Either of them may be left out.

    Its tiles are transposed, keys by queries, so that they feed the next matmul straight from registers.
    Rows past the last key hold garbage that reaches no other row and is not stored.
    """
    tiles = count_tiles(keys, packing.sequences, BLOCK_K)
    own_heads = group // shares
    batch, share, tile = locate(first_program + tl.program_id(0), batches, heads // own_heads, tiles, swizzle)
    kv_head = share // shares
    sequence = batch
    q_first = 0
    k_first = 0
    stats_first = 0
    shift = 0 if window.offset is None else window.offset
    if packing.sequences is not None:
        sequence, k_first, keys, tile = find_sequence(
            packing.k_starts, tile, packing.sequences, keys, 1, BLOCK_K
        )
        wanted = tile * BLOCK_K < keys
        all_queries = queries
        sequence, q_first, queries = other_side(
            packing.q_starts, None, sequence, packing.sequences, queries, wanted
        )
        shift = keys - queries
        # The other kernel's tiles have BLOCK_K queries. Its last is a spare one, which is all padding.
        spare = count_tiles(all_queries, packing.sequences, BLOCK_K)
        stats_first = tl.where(queries > 0, q_first // BLOCK_K + sequence + 1, spare) * BLOCK_K
    q_end = q_first + queries
    # From a query's row to the last key that it sees.
    reach = shift if window.right is None else shift + window.right

    col = tile * BLOCK_K
    cols = col + tl.arange(0, BLOCK_K)[:, None]
    # Keys in no sequence may hold anything, and must get zeros.
    read = k_first + (keys if packing.sequences is None else tl.where(queries > 0, keys, 0))
    key, key_tail = load_rows(k, batch, kv_head, k_first + col, read, BLOCK_K, True)
    value, value_tail = load_rows(v, batch, kv_head, k_first + col, read, BLOCK_K, True)

    acc_k, acc_k_tail = zero_rows(k, BLOCK_K)
    acc_v, acc_v_tail = zero_rows(v, BLOCK_K)
    if listed.base is None:
        stop = queries if window.left is None else clamp(col + BLOCK_K + window.left - shift, 0, queries)
        # Every head takes at least one step, even if it hides all its scores: see `key_range`.
        row_tiles = tl.maximum(tl.cdiv(stop, BLOCK_Q), 1)
        if ((window.offset is None) and (window.right is None)) and (packing.sequences is None):
            hidden = col
        else:
            hidden = tl.maximum(col - reach, 0)
        skipped = tl.minimum(hidden // BLOCK_Q, row_tiles - 1) if window.CAUSAL else 0
    else:
        # The loop then runs along the list, as if its tiles were adjacent.
        entries, plain, row_tiles = listed_tiles(listed, batch, kv_head, tile, INDEX)
        skipped, stop = 0, row_tiles * BLOCK_Q
    if segments.q is not None:
        k_ids = segment_ids(segments.k, segments.k_batch, batch, cols, keys, INDEX)
    start = tl.cast(skipped * BLOCK_Q, tl.int32)
    head = share * own_heads
    step = start
    # One loop over heads and rows together, so that the loads stay ahead from one head to the next.
    for _ in range(tl.maximum((row_tiles - skipped) * own_heads, 1)):
        row = tl.multiple_of(step if listed.base is None else tl.load(entries + step // BLOCK_Q), BLOCK_Q)
        query, query_tail = load_rows(q, batch, head, q_first + row, q_end, BLOCK_Q, True)
        upstream, upstream_tail = load_rows(grad, batch, head, q_first + row, q_end, BLOCK_Q, True)
        if CHUNK is None:
            scores = dot_rows(key, key_tail, query, query_tail, k.TAIL, PRECISION)
            dp = dot_rows(value, value_tail, upstream, upstream_tail, v.TAIL, PRECISION)
        else:
            # In the forward pass's order: three TF32 matmuls round otherwise when their operands swap.
            scores = tl.trans(
                dot_in_chunks(
                    batch, q, head, q_first + row, q_end, k, kv_head, k_first + col, read,
                    BLOCK_Q, BLOCK_K, CHUNK, PRECISION,
                )
            )  # fmt: skip
            dp = dot_in_chunks(
                batch, v, kv_head, k_first + col, read, grad, head, q_first + row, q_end,
                BLOCK_K, BLOCK_Q, CHUNK, PRECISION,
            )  # fmt: skip
        rows = row + tl.arange(0, BLOCK_Q)[None, :]
        if scoring.slopes is not None:
            slope = tl.load(scoring.slopes + sequence * scoring.slopes_batch + head).to(tl.float32)
        scaled, through_cap = scaled_scores(
            scores, scoring, None if scoring.slopes is None else slope, rows + shift, cols
        )
        scores = hooked_scores(scaled, scoring, batch, head, rows + shift, cols)
        if scoring.SCORE_MOD:
            scores = tl.where(rows < queries, scores, float("-inf"))
        if mask.base is not None:
            own = mask.base + batch.to(INDEX) * mask.batch + head.to(INDEX) * mask.head
            bias = load_tile(own, col, row, keys, queries, mask.col, mask.row, BLOCK_K, BLOCK_Q, INDEX)
            scores = apply_mask(scores, bias)
        # Loaded only now, and delta later still: at head size 128 no register is to spare.
        plane = (batch * heads + head) * (3 if scoring.NATURAL else 2)
        log_sum = _load_stat(stats, stats_row, plane, stats_first + row, BLOCK_Q, INDEX)
        peak = 0.0
        if scoring.NATURAL:
            peak = _load_stat(stats, stats_row, plane + 2, stats_first + row, BLOCK_Q, INDEX)
        p = weights(scores, peak, log_sum, scoring)
        # Branches, where the other kernels have a second loop: that would not fit in the registers.
        # They act on p because Ascend's compiler cannot pass a matmul's own result through a branch.
        if window.CAUSAL:
            if row + reach < col + BLOCK_K - 1:
                p = tl.where(cols <= rows + reach, p, 0.0)
        if window.left is not None:
            if row + BLOCK_Q - 1 + shift - window.left > col:
                p = tl.where(cols >= rows + (shift - window.left), p, 0.0)
        if segments.q is not None:
            if True if listed.base is None else step >= plain * BLOCK_Q:
                q_ids = segment_ids(segments.q, segments.q_batch, batch, rows, queries, INDEX)
                p = tl.where(same_segment(q_ids, k_ids), p, 0.0)
        used = p
        if dropout.seed is not None:
            keep = kept(dropout_keys(dropout.seed, batch * heads + head, rows), cols, dropout.threshold)
            used = tl.where(keep, p, 0.0)
            dp = tl.where(keep, dp * dropout.keep_scale, 0.0)
        if scoring.PROB_MOD:
            used = times_prob_mod(used, p, batch, head, rows + shift, cols)
            dp = times_prob_mod(dp, p, batch, head, rows + shift, cols)
        delta = _load_stat(stats, stats_row, plane + 1, stats_first + row, BLOCK_Q, INDEX)
        ds = p * (dp - delta)
        if scoring.SCORE_MOD:
            ds = times_score_mod_grad(ds, scaled, batch, head, rows + shift, cols)
        if scoring.softcap is not None:
            ds *= through_cap
        if grad_v.base is not None:
            acc_v, acc_v_tail = add_weighted(
                acc_v, acc_v_tail, used, upstream, upstream_tail, v.TAIL, PRECISION
            )
        if grad_k.base is not None:
            acc_k, acc_k_tail = add_weighted(acc_k, acc_k_tail, ds, query, query_tail, k.TAIL, PRECISION)
        finished = step + BLOCK_Q >= stop
        head += finished.to(tl.int32)
        step = tl.where(finished, start, step + BLOCK_Q)
    if grad_k.base is not None:
        scale = scoring.scale
        store_rows(grad_k, acc_k * scale, acc_k_tail * scale, batch, share, k_first + col, k_first + keys)
    if grad_v.base is not None:
        undrop = dropout.keep_scale
        store_rows(grad_v, acc_v * undrop, acc_v_tail * undrop, batch, share, k_first + col, k_first + keys)


def sum_of_shares(shares: int) -> Any:
    """For `map_elements`."""
    names = [f"share{place}" for place in range(shares)]
    return kernel_from_source(f"def add_shares({', '.join(names)}):\n    return {' + '.join(names)}\n")
