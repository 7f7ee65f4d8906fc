# mypy: allow-untyped-defs, allow-incomplete-defs
"""Attention's gradients, with p the softmax and delta = sum(out * grad) along each row:

    grad_v = p^T @ grad        ds = p * (grad @ v^T - delta)
    grad_q = scale * ds @ k    grad_k = scale * ds^T @ q

Each kernel recomputes p and owns all that it writes. With no atomics, every run gives the same bits.
"""

import triton
import triton.language as tl

from flag_gems.ops.attention.tile_kernels import (
    apply_mask,
    chunked_product,
    dropout_keys,
    head_start,
    kept,
    key_range,
    load_rows,
    locate,
    store_rows,
    visible,
    weights,
)
from flag_gems.ops.tile.kernels import load_tile, store_tile


@triton.jit(do_not_specialize=["batches", "heads", "band", "threshold", "first_program"])
def attention_grad_q(
    q, k, v, mask, seed, out, grad, log_sums, peaks, notes, grad_q, grad_mask, scale, threshold, keep_scale,
    batches, heads, group, queries, keys, band, notes_row, first_program,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row,
    out_batch, out_head, out_row, grad_batch, grad_head, grad_row, grad_q_batch, grad_q_head, grad_q_row,
    mask_batch, mask_head, mask_row, mask_col,
    DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_V_DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, CAUSAL: tl.constexpr, NATURAL: tl.constexpr,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_Q queries of one head.

    It also leaves `notes` for `attention_grad_kv`: rows of log-sums, deltas and peaks for each head, padded
    to whole tiles with values that give zero weights.
    """
    tiles = notes_row // BLOCK_Q
    batch, head, tile = locate(first_program + tl.program_id(0), batches, heads, tiles, band)
    row = (tiles - 1 - tile) * BLOCK_Q
    rows = row + tl.arange(0, BLOCK_Q)
    kv_head = head // group
    query = load_rows(q, batch, head, row, queries, q_batch, q_head, q_row, BLOCK_Q, DIM, BLOCK_DIM, INDEX)
    upstream = load_rows(
        grad, batch, head, row, queries, grad_batch, grad_head, grad_row, BLOCK_Q, V_DIM, BLOCK_V_DIM, INDEX,
    )  # fmt: skip
    result = load_rows(
        out, batch, head, row, queries, out_batch, out_head, out_row, BLOCK_Q, V_DIM, BLOCK_V_DIM, INDEX,
    )  # fmt: skip
    first = (batch * heads + head).to(INDEX) * queries
    delta = tl.sum(result.to(tl.float32) * upstream.to(tl.float32), 1)
    log_sum = tl.load(log_sums + first + rows, rows < queries, other=float("inf"))
    notes += (batch * heads + head).to(INDEX) * (3 if NATURAL else 2) * notes_row + rows
    tl.store(notes, log_sum)
    tl.store(notes + notes_row, delta)
    peak = 0.0
    if NATURAL:
        peak = tl.load(peaks + first + rows, rows < queries, other=0)
        tl.store(notes + 2 * notes_row, peak)
        peak = peak[:, None]
    if mask is not None:
        mask += batch.to(INDEX) * mask_batch + head.to(INDEX) * mask_head
    if seed is not None:
        row_keys = dropout_keys(seed, batch * heads + head, rows)[:, None]

    acc = tl.zeros((BLOCK_Q, BLOCK_DIM), tl.float32)
    whole, end = key_range(row, keys, BLOCK_Q, BLOCK_K, CAUSAL, mask is not None)
    for edge in tl.static_range(0 if mask is None else 1, 2):
        for col in range(whole if edge else 0, end if edge else whole, BLOCK_K):
            key = load_rows(
                k, batch, kv_head, col, keys if edge else None, k_batch, k_head, k_row, BLOCK_K, DIM,
                BLOCK_DIM, INDEX,
            )  # fmt: skip
            value = load_rows(
                v, batch, kv_head, col, keys if edge else None, v_batch, v_head, v_row, BLOCK_K, V_DIM,
                BLOCK_V_DIM, INDEX,
            )  # fmt: skip
            if CHUNK is None:
                scores = tl.dot(query, tl.trans(key), input_precision=PRECISION)
                dp = tl.dot(upstream, tl.trans(value), input_precision=PRECISION)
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
            if mask is None:
                scores = apply_mask(scores, None, scale, NATURAL)
            else:
                bias = load_tile(mask, row, col, queries, keys, mask_row, mask_col, BLOCK_Q, BLOCK_K, INDEX)
                scores = apply_mask(scores, bias, scale, NATURAL)
            p = weights(scores, peak, log_sum[:, None], scale, NATURAL)
            if edge:
                p = tl.where(visible(rows, col, keys, BLOCK_K, CAUSAL), p, 0.0)
            if seed is not None:
                dp = tl.where(
                    kept(row_keys, col + tl.arange(0, BLOCK_K)[None, :], threshold), dp * keep_scale, 0.0
                )
            ds = p * (dp - delta[:, None])
            if grad_mask is not None:
                store_tile(grad_mask + first * keys, ds, row, col, queries, keys, keys, 1, INDEX)
            acc = tl.dot(ds.to(key.dtype), key, acc, input_precision=PRECISION)
    store_rows(
        grad_q, acc * scale, batch, head, row, queries, grad_q_batch, grad_q_head, grad_q_row, DIM, INDEX
    )


@triton.jit
def _load_note(notes, note, row, notes_row, ROWS: tl.constexpr, INDEX: tl.constexpr):
    if notes_row is None:
        values = notes.load([note, row]).reshape(ROWS)
    else:
        values = tl.load(notes + note.to(INDEX) * notes_row + row + tl.arange(0, ROWS))
    return values[None, :]


@triton.jit(do_not_specialize=["batches", "heads", "band", "threshold", "first_program"])
def attention_grad_kv(
    q, k, v, mask, seed, grad, notes, grad_k, grad_v, scale, threshold, keep_scale,
    batches, heads, group, queries, keys, band, notes_row, first_program,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row, grad_batch, grad_head, grad_row,
    grad_k_batch, grad_k_head, grad_k_row, grad_v_batch, grad_v_head, grad_v_row,
    mask_batch, mask_head, mask_row, mask_col,
    DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_V_DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, CAUSAL: tl.constexpr, NATURAL: tl.constexpr,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_K keys, and sums over the queries of every head that shares them.

    Its tiles are transposed, keys by queries, so that they feed the next product straight from registers.
    Rows past the last key hold garbage that reaches no other row and is not stored.
    """
    tiles = tl.cdiv(keys, BLOCK_K)
    batch, kv_head, tile = locate(first_program + tl.program_id(0), batches, heads // group, tiles, band)
    col = tile * BLOCK_K
    cols = col + tl.arange(0, BLOCK_K)[:, None]
    key = load_rows(k, batch, kv_head, col, keys, k_batch, k_head, k_row, BLOCK_K, DIM, BLOCK_DIM, INDEX)
    value = load_rows(
        v, batch, kv_head, col, keys, v_batch, v_head, v_row, BLOCK_K, V_DIM, BLOCK_V_DIM, INDEX
    )

    acc_k = tl.zeros((BLOCK_K, BLOCK_DIM), tl.float32)
    acc_v = tl.zeros((BLOCK_K, BLOCK_V_DIM), tl.float32)
    # Every head takes at least one step, even if it hides all its scores: see `key_range`.
    row_tiles = tl.maximum(tl.cdiv(queries, BLOCK_Q), 1)
    skipped = tl.minimum(col // BLOCK_Q, row_tiles - 1) if CAUSAL else 0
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
            scores = tl.dot(key, tl.trans(query), input_precision=PRECISION)
            dp = tl.dot(value, tl.trans(upstream), input_precision=PRECISION)
        else:
            scores = chunked_product(
                head_start(k, batch, kv_head, k_batch, k_head, INDEX), col, keys, k_row,
                head_start(q, batch, head, q_batch, q_head, INDEX), row, queries, q_row,
                BLOCK_K, BLOCK_Q, DIM, CHUNK, PRECISION, INDEX,
            )  # fmt: skip
            dp = chunked_product(
                head_start(v, batch, kv_head, v_batch, v_head, INDEX), col, keys, v_row,
                head_start(grad, batch, head, grad_batch, grad_head, INDEX), row, queries, grad_row,
                BLOCK_K, BLOCK_Q, V_DIM, CHUNK, PRECISION, INDEX,
            )  # fmt: skip
        if mask is None:
            scores = apply_mask(scores, None, scale, NATURAL)
        else:
            own = mask + batch.to(INDEX) * mask_batch + head.to(INDEX) * mask_head
            bias = load_tile(own, col, row, keys, queries, mask_col, mask_row, BLOCK_K, BLOCK_Q, INDEX)
            scores = apply_mask(scores, bias, scale, NATURAL)
        # Loaded only now, and delta later still: at head size 128 no register is to spare.
        note = (batch * heads + head) * (3 if NATURAL else 2)
        log_sum = _load_note(notes, note, row, notes_row, BLOCK_Q, INDEX)
        peak = _load_note(notes, note + 2, row, notes_row, BLOCK_Q, INDEX) if NATURAL else 0.0
        p = weights(scores, peak, log_sum, scale, NATURAL)
        if CAUSAL:
            # A branch, where the other kernels have a second loop: that would not fit in the registers.
            # It acts on p because Ascend's compiler cannot pass a product's own result through a branch.
            if row < col + BLOCK_K - 1:
                p = tl.where(cols <= row + tl.arange(0, BLOCK_Q)[None, :], p, 0.0)
        used = p
        if seed is not None:
            row_keys = dropout_keys(seed, batch * heads + head, row + tl.arange(0, BLOCK_Q))
            keep = kept(row_keys[None, :], cols, threshold)
            used = tl.where(keep, p, 0.0)
            dp = tl.where(keep, dp * keep_scale, 0.0)
        ds = p * (dp - _load_note(notes, note + 1, row, notes_row, BLOCK_Q, INDEX))
        acc_v = tl.dot(used.to(upstream.dtype), upstream, acc_v, input_precision=PRECISION)
        acc_k = tl.dot(ds.to(query.dtype), query, acc_k, input_precision=PRECISION)
        finished = row + BLOCK_Q >= queries
        head += finished.to(tl.int32)
        row = tl.where(finished, start, row + BLOCK_Q)
    store_rows(
        grad_k, acc_k * scale, batch, kv_head, col, keys, grad_k_batch, grad_k_head, grad_k_row, DIM, INDEX
    )
    store_rows(
        grad_v, acc_v * keep_scale, batch, kv_head, col, keys, grad_v_batch, grad_v_head, grad_v_row,
        V_DIM, INDEX,
    )  # fmt: skip
