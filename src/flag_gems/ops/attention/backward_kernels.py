# mypy: allow-untyped-defs, allow-incomplete-defs
"""Attention's gradients, with p the softmax and delta = sum(out * grad) - grad_lse along each row:

    grad_v = p^T @ grad        ds = p * (grad @ v^T - delta)
    grad_q = scale * ds @ k    grad_k = scale * ds^T @ q

Each kernel recomputes p and owns all that it writes. With no atomics, every run gives the same bits.
"""

import triton
import triton.language as tl

from flag_gems.ops.attention.hook_kernels import hooked_scores, times_prob_mod, times_score_mod_grad
from flag_gems.ops.attention.range_kernels import clamp, edge_tile, key_range, visible
from flag_gems.ops.attention.sequence_kernels import count_tiles, find_sequence, other_side
from flag_gems.ops.attention.tile_kernels import (
    LOG2_E,
    UNSPECIALISED,
    apply_mask,
    chunked_product,
    distance,
    dropout_keys,
    head_start,
    kept,
    load_rows,
    locate,
    scaled_scores,
    store_rows,
    weights,
)
from flag_gems.ops.gemm.product_kernels import dot
from flag_gems.ops.tile.kernels import load_tile, store_tile


@triton.jit(do_not_specialize=UNSPECIALISED)
def attention_grad_q(
    q, k, v, mask, seed, slopes, sinks, q_starts, k_starts, out, grad, grad_lse, log_sums, peaks,
    notes, grad_q, grad_mask, grad_slopes, grad_sinks,
    scale, softcap, threshold, keep_scale, offset, right, left,
    batches, heads, group, queries, keys, sequences, band, notes_row, first_program,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row,
    out_batch, out_head, out_row, grad_batch, grad_head, grad_row, grad_q_batch, grad_q_head, grad_q_row,
    mask_batch, mask_head, mask_row, mask_col, slopes_batch,
    DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_V_DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, CAUSAL: tl.constexpr, NATURAL: tl.constexpr,
    QUICK_CAP: tl.constexpr, SCORE_MOD: tl.constexpr, MASK_MOD: tl.constexpr, PROB_MOD: tl.constexpr,
    ONE_LOOP: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_Q queries of one head.

    It also leaves `notes` for `attention_grad_kv`: rows of log-sums, deltas and peaks for each head. Unless
    sequences are packed, they are padded to whole tiles with values that give zero weights. The gradients of
    slopes and sinks are left as a term for each query.
    """
    tiles = notes_row // BLOCK_Q if sequences is None else count_tiles(queries, sequences, BLOCK_Q)
    batch, head, tile = locate(first_program + tl.program_id(0), batches, heads, tiles, band)
    tile = tiles - 1 - tile
    sequence = batch
    all_queries = queries
    q_first = 0
    shift = 0 if offset is None else offset
    ahead = 0 if right is None else right
    if sequences is not None:
        sequence, q_first, queries, tile = find_sequence(q_starts, tile, sequences, queries, 1, BLOCK_Q)
        sequence, k_first, keys = other_side(
            k_starts, None, sequence, sequences, keys, tile * BLOCK_Q < queries
        )
        shift = keys - queries
        q += q_first.to(INDEX) * q_row
        out += q_first.to(INDEX) * out_row
        grad += q_first.to(INDEX) * grad_row
        grad_q += q_first.to(INDEX) * grad_q_row
        k += k_first.to(INDEX) * k_row
        v += k_first.to(INDEX) * v_row

    row = tile * BLOCK_Q
    rows = row + tl.arange(0, BLOCK_Q)
    kv_head = head // group
    query = load_rows(q, batch, head, row, queries, q_batch, q_head, q_row, BLOCK_Q, DIM, BLOCK_DIM, INDEX)
    upstream = load_rows(
        grad, batch, head, row, queries, grad_batch, grad_head, grad_row, BLOCK_Q, V_DIM, BLOCK_V_DIM, INDEX,
    )  # fmt: skip
    result = load_rows(
        out, batch, head, row, queries, out_batch, out_head, out_row, BLOCK_Q, V_DIM, BLOCK_V_DIM, INDEX,
    )  # fmt: skip
    first = (batch * heads + head).to(INDEX) * all_queries + q_first
    delta = tl.sum(result.to(tl.float32) * upstream.to(tl.float32), 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + first + rows, rows < queries, other=0)
    log_sum = tl.load(log_sums + first + rows, rows < queries, other=float("inf"))
    notes += (batch * heads + head).to(INDEX) * (3 if NATURAL else 2) * notes_row + q_first + rows
    tl.store(notes, log_sum, None if sequences is None else rows < queries)
    tl.store(notes + notes_row, delta, None if sequences is None else rows < queries)
    peak = 0.0
    if NATURAL:
        peak = tl.load(peaks + first + rows, rows < queries, other=0)
        tl.store(notes + 2 * notes_row, peak, None if sequences is None else rows < queries)
    if sinks is not None:
        sunk = tl.exp2((tl.load(sinks + head).to(tl.float32) - peak) * LOG2_E - log_sum)
        tl.store(grad_sinks + first + rows, -sunk * delta, rows < queries)
    if NATURAL:
        peak = tl.expand_dims(peak, 1)
    if slopes is not None:
        slope = tl.load(slopes + sequence * slopes_batch + head).to(tl.float32)
    if mask is not None:
        mask += batch.to(INDEX) * mask_batch + head.to(INDEX) * mask_head
    if seed is not None:
        row_keys = dropout_keys(seed, batch * heads + head, rows)[:, None]

    acc = tl.zeros((BLOCK_Q, BLOCK_DIM), tl.float32)
    slope_terms = tl.zeros((BLOCK_Q,), tl.float32)
    positions = (rows + shift)[:, None]
    begin, start, whole, end = key_range(
        row + shift, row + BLOCK_Q - 1 + shift, keys, ahead, left,
        BLOCK_K, CAUSAL, ONE_LOOP, (offset is not None) or (sequences is not None),
    )  # fmt: skip
    origin = begin if ONE_LOOP else 0
    for edge in tl.static_range(1 if ONE_LOOP else 0, 2):
        low = whole - (start - begin) if edge else start
        for step in range(low - origin, (end if edge else whole) - origin, BLOCK_K):
            col = edge_tile(origin + step, start, whole, left if edge else None, BLOCK_K)
            cols = col + tl.arange(0, BLOCK_K)[None, :]
            key = load_rows(
                k, batch, kv_head, col, keys if edge else None, k_batch, k_head, k_row, BLOCK_K, DIM,
                BLOCK_DIM, INDEX,
            )  # fmt: skip
            value = load_rows(
                v, batch, kv_head, col, keys if edge else None, v_batch, v_head, v_row, BLOCK_K, V_DIM,
                BLOCK_V_DIM, INDEX,
            )  # fmt: skip
            if CHUNK is None:
                scores = dot(query, tl.trans(key), None, PRECISION)
                dp = dot(upstream, tl.trans(value), None, PRECISION)
            else:
                scores = chunked_product(
                    head_start(q, batch, head, q_batch, q_head, INDEX), row, queries, q_row,
                    head_start(k, batch, kv_head, k_batch, k_head, INDEX), col, keys, k_row,
                    BLOCK_Q, BLOCK_K, DIM, CHUNK, PRECISION, INDEX,
                )  # fmt: skip
                dp = chunked_product(
                    head_start(grad, batch, head, grad_batch, grad_head, INDEX), row, queries, grad_row,
                    head_start(v, batch, kv_head, v_batch, v_head, INDEX), col, keys, v_row,
                    BLOCK_Q, BLOCK_K, V_DIM, CHUNK, PRECISION, INDEX,
                )  # fmt: skip
            scaled, through_cap = scaled_scores(
                scores, scale, softcap, None if slopes is None else slope, positions, cols, NATURAL, QUICK_CAP
            )
            scores = hooked_scores(scaled, batch, head, positions, cols, SCORE_MOD, MASK_MOD)
            if mask is not None:
                bias = load_tile(mask, row, col, queries, keys, mask_row, mask_col, BLOCK_Q, BLOCK_K, INDEX)
                scores = apply_mask(scores, bias)
            p = weights(scores, peak, log_sum[:, None], scale, NATURAL)
            if edge:
                p = tl.where(visible(rows + shift, col, keys, ahead, left, BLOCK_K, CAUSAL), p, 0.0)
            if seed is not None:
                dp = tl.where(kept(row_keys, cols, threshold), dp * keep_scale, 0.0)
            if PROB_MOD:
                dp = times_prob_mod(dp, p, batch, head, positions, cols)
            ds = p * (dp - delta[:, None])
            if grad_mask is not None:
                store_tile(grad_mask + first * keys, ds, row, col, queries, keys, keys, 1, INDEX)
            if SCORE_MOD:
                ds = times_score_mod_grad(ds, scaled, batch, head, positions, cols)
            if grad_slopes is not None:
                slope_terms -= tl.sum(ds * distance(positions, cols), 1)
            if softcap is not None:
                ds *= through_cap
            acc = dot(ds.to(key.dtype), key, acc, PRECISION)
    if grad_slopes is not None:
        tl.store(grad_slopes + first + rows, slope_terms, rows < queries)
    store_rows(
        grad_q, acc * scale, batch, head, row, queries, grad_q_batch, grad_q_head, grad_q_row, DIM, INDEX
    )


@triton.jit
def _load_note(
    notes, note, row, length, notes_row, OTHER: tl.constexpr, ROWS: tl.constexpr, INDEX: tl.constexpr
):
    """Notes that are not padded have a `length`, and OTHER past it."""
    if notes_row is None:
        values = notes.load([note, row]).reshape(ROWS)
    else:
        pointers = notes + note.to(INDEX) * notes_row + row + tl.arange(0, ROWS)
        if length is None:
            values = tl.load(pointers)
        else:
            values = tl.load(pointers, row + tl.arange(0, ROWS) < length, other=OTHER)
    return values[None, :]


@triton.jit(do_not_specialize=UNSPECIALISED)
def attention_grad_kv(
    q, k, v, mask, seed, slopes, q_starts, k_starts, grad, notes, grad_k, grad_v,
    scale, softcap, threshold, keep_scale, offset, right, left,
    batches, heads, group, queries, keys, sequences, band, notes_row, first_program,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row, grad_batch, grad_head, grad_row,
    grad_k_batch, grad_k_head, grad_k_row, grad_v_batch, grad_v_head, grad_v_row,
    mask_batch, mask_head, mask_row, mask_col, slopes_batch,
    DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_V_DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, CAUSAL: tl.constexpr, NATURAL: tl.constexpr,
    QUICK_CAP: tl.constexpr, SCORE_MOD: tl.constexpr, MASK_MOD: tl.constexpr, PROB_MOD: tl.constexpr,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_K keys, and sums over the queries of every head that shares them.

    Its tiles are transposed, keys by queries, so that they feed the next product straight from registers.
    Rows past the last key hold garbage that reaches no other row and is not stored.
    """
    tiles = count_tiles(keys, sequences, BLOCK_K)
    batch, kv_head, tile = locate(first_program + tl.program_id(0), batches, heads // group, tiles, band)
    sequence = batch
    shift = 0 if offset is None else offset
    if sequences is not None:
        sequence, k_first, keys, tile = find_sequence(k_starts, tile, sequences, keys, 1, BLOCK_K)
        wanted = tile * BLOCK_K < keys
        sequence, q_first, queries = other_side(q_starts, None, sequence, sequences, queries, wanted)
        shift = keys - queries
        q += q_first.to(INDEX) * q_row
        grad += q_first.to(INDEX) * grad_row
        notes += q_first
        k += k_first.to(INDEX) * k_row
        v += k_first.to(INDEX) * v_row
        grad_k += k_first.to(INDEX) * grad_k_row
        grad_v += k_first.to(INDEX) * grad_v_row
    reach = shift if right is None else shift + right  # From a query's row to the last key that it sees.

    col = tile * BLOCK_K
    cols = col + tl.arange(0, BLOCK_K)[:, None]
    # Keys in no sequence may hold anything, and must get zeros.
    read = keys if sequences is None else tl.where(queries > 0, keys, 0)
    key = load_rows(k, batch, kv_head, col, read, k_batch, k_head, k_row, BLOCK_K, DIM, BLOCK_DIM, INDEX)
    value = load_rows(
        v, batch, kv_head, col, read, v_batch, v_head, v_row, BLOCK_K, V_DIM, BLOCK_V_DIM, INDEX
    )

    acc_k = tl.zeros((BLOCK_K, BLOCK_DIM), tl.float32)
    acc_v = tl.zeros((BLOCK_K, BLOCK_V_DIM), tl.float32)
    stop = queries if left is None else clamp(col + BLOCK_K + left - shift, 0, queries)
    # Every head takes at least one step, even if it hides all its scores: see `key_range`.
    row_tiles = tl.maximum(tl.cdiv(stop, BLOCK_Q), 1)
    hidden = (
        col if ((offset is None) and (right is None)) and (sequences is None) else tl.maximum(col - reach, 0)
    )
    skipped = tl.minimum(hidden // BLOCK_Q, row_tiles - 1) if CAUSAL else 0
    start = tl.cast(skipped * BLOCK_Q, tl.int32)
    head = kv_head * group
    row = start
    # One loop over heads and rows together, so that the loads stay ahead from one head to the next.
    for _ in range(tl.maximum((row_tiles - skipped) * group, 1)):
        row = tl.multiple_of(row, BLOCK_Q)
        query = load_rows(
            q, batch, head, row, queries, q_batch, q_head, q_row, BLOCK_Q, DIM, BLOCK_DIM, INDEX
        )
        upstream = load_rows(
            grad, batch, head, row, queries, grad_batch, grad_head, grad_row,
            BLOCK_Q, V_DIM, BLOCK_V_DIM, INDEX,
        )  # fmt: skip
        if CHUNK is None:
            scores = dot(key, tl.trans(query), None, PRECISION)
            dp = dot(value, tl.trans(upstream), None, PRECISION)
        else:
            # In the forward pass's order: three TF32 products round otherwise when their operands swap.
            scores = tl.trans(chunked_product(
                head_start(q, batch, head, q_batch, q_head, INDEX), row, queries, q_row,
                head_start(k, batch, kv_head, k_batch, k_head, INDEX), col, read, k_row,
                BLOCK_Q, BLOCK_K, DIM, CHUNK, PRECISION, INDEX,
            ))  # fmt: skip
            dp = chunked_product(
                head_start(v, batch, kv_head, v_batch, v_head, INDEX), col, read, v_row,
                head_start(grad, batch, head, grad_batch, grad_head, INDEX), row, queries, grad_row,
                BLOCK_K, BLOCK_Q, V_DIM, CHUNK, PRECISION, INDEX,
            )  # fmt: skip
        rows = row + tl.arange(0, BLOCK_Q)[None, :]
        if slopes is not None:
            slope = tl.load(slopes + sequence * slopes_batch + head).to(tl.float32)
        scaled, through_cap = scaled_scores(
            scores, scale, softcap, None if slopes is None else slope, rows + shift, cols, NATURAL, QUICK_CAP
        )
        scores = hooked_scores(scaled, batch, head, rows + shift, cols, SCORE_MOD, MASK_MOD)
        if SCORE_MOD:
            scores = tl.where(rows < queries, scores, float("-inf"))
        if mask is not None:
            own = mask + batch.to(INDEX) * mask_batch + head.to(INDEX) * mask_head
            bias = load_tile(own, col, row, keys, queries, mask_col, mask_row, BLOCK_K, BLOCK_Q, INDEX)
            scores = apply_mask(scores, bias)
        # Loaded only now, and delta later still: at head size 128 no register is to spare.
        note = (batch * heads + head) * (3 if NATURAL else 2)
        log_sum = _load_note(
            notes, note, row, None if sequences is None else queries, notes_row, float("inf"), BLOCK_Q, INDEX
        )
        peak = 0.0
        if NATURAL:
            peak = _load_note(
                notes, note + 2, row, None if sequences is None else queries, notes_row, 0.0, BLOCK_Q, INDEX
            )
        p = weights(scores, peak, log_sum, scale, NATURAL)
        # Branches, where the other kernels have a second loop: that would not fit in the registers.
        # They act on p because Ascend's compiler cannot pass a product's own result through a branch.
        if CAUSAL:
            if row + reach < col + BLOCK_K - 1:
                p = tl.where(cols <= rows + reach, p, 0.0)
        if left is not None:
            if row + BLOCK_Q - 1 + shift - left > col:
                p = tl.where(cols >= rows + (shift - left), p, 0.0)
        used = p
        if seed is not None:
            keep = kept(dropout_keys(seed, batch * heads + head, rows), cols, threshold)
            used = tl.where(keep, p, 0.0)
            dp = tl.where(keep, dp * keep_scale, 0.0)
        if PROB_MOD:
            used = times_prob_mod(used, p, batch, head, rows + shift, cols)
            dp = times_prob_mod(dp, p, batch, head, rows + shift, cols)
        delta = _load_note(
            notes, note + 1, row, None if sequences is None else queries, notes_row, 0.0, BLOCK_Q, INDEX
        )
        ds = p * (dp - delta)
        if SCORE_MOD:
            ds = times_score_mod_grad(ds, scaled, batch, head, rows + shift, cols)
        if softcap is not None:
            ds *= through_cap
        acc_v = dot(used.to(upstream.dtype), upstream, acc_v, PRECISION)
        acc_k = dot(ds.to(query.dtype), query, acc_k, PRECISION)
        finished = row + BLOCK_Q >= stop
        head += finished.to(tl.int32)
        row = tl.where(finished, start, row + BLOCK_Q)
    store_rows(
        grad_k, acc_k * scale, batch, kv_head, col, keys, grad_k_batch, grad_k_head, grad_k_row, DIM, INDEX
    )
    store_rows(
        grad_v, acc_v * keep_scale, batch, kv_head, col, keys, grad_v_batch, grad_v_head, grad_v_row,
        V_DIM, INDEX,
    )  # fmt: skip
