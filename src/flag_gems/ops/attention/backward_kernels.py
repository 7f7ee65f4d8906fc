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
    dropout_keys,
    kept,
    key_range,
    load_rows,
    locate,
    store_rows,
    weights,
)
from flag_gems.ops.tile.kernels import load_tile, store_tile


@triton.jit(do_not_specialize=["batches", "heads", "band", "threshold", "first_program"])
def attention_grad_q(
    q, k, v, mask, seed, out, grad, log_sums, peaks, deltas, grad_q, grad_mask, scale, threshold, keep_scale,
    batches, heads, group, queries, keys, band, first_program,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row,
    out_batch, out_head, out_row, grad_batch, grad_head, grad_row, grad_q_batch, grad_q_head, grad_q_row,
    mask_batch, mask_head, mask_row, mask_col,
    DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_V_DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, CAUSAL: tl.constexpr, NATURAL: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK_Q queries of one head. It also leaves their deltas for `attention_grad_kv`."""
    tiles = tl.cdiv(queries, BLOCK_Q)
    batch, head, tile = locate(first_program + tl.program_id(0), batches, heads, tiles, band)
    row = (tiles - 1 - tile) * BLOCK_Q
    rows = row + tl.arange(0, BLOCK_Q)
    kv_head = head // group
    query = load_rows(q, batch, head, row, queries, q_batch, q_head, q_row, BLOCK_Q, DIM, BLOCK_DIM, INDEX)
    upstream = load_rows(grad, batch, head, row, queries, grad_batch, grad_head, grad_row, BLOCK_Q, V_DIM, BLOCK_V_DIM, INDEX)  # fmt: skip
    result = load_rows(out, batch, head, row, queries, out_batch, out_head, out_row, BLOCK_Q, V_DIM, BLOCK_V_DIM, INDEX)  # fmt: skip
    first = (batch * heads + head).to(INDEX) * queries
    delta = tl.sum(result.to(tl.float32) * upstream.to(tl.float32), 1)
    tl.store(deltas + first + rows, delta, rows < queries)
    log_sum = tl.load(log_sums + first + rows, rows < queries, other=float("inf"))[:, None]
    peak = tl.load(peaks + first + rows, rows < queries, other=0)[:, None] if NATURAL else 0.0
    if mask is not None:
        mask += batch.to(INDEX) * mask_batch + head.to(INDEX) * mask_head
    if seed is not None:
        row_keys = dropout_keys(seed, batch * heads + head, rows)[:, None]

    acc = tl.zeros((BLOCK_Q, BLOCK_DIM), tl.float32)
    whole, end = key_range(row, keys, BLOCK_Q, BLOCK_K, CAUSAL)
    for edge in tl.static_range(2):
        for col in range(whole if edge else 0, end if edge else whole, BLOCK_K):
            cols = col + tl.arange(0, BLOCK_K)[None, :]
            key = load_rows(k, batch, kv_head, col, keys if edge else None, k_batch, k_head, k_row, BLOCK_K, DIM, BLOCK_DIM, INDEX)  # fmt: skip
            value = load_rows(v, batch, kv_head, col, keys if edge else None, v_batch, v_head, v_row, BLOCK_K, V_DIM, BLOCK_V_DIM, INDEX)  # fmt: skip
            scores = tl.dot(query, tl.trans(key), input_precision=PRECISION)
            dp = tl.dot(upstream, tl.trans(value), input_precision=PRECISION)
            if mask is None:
                scores = apply_mask(scores, None, scale, NATURAL)
            else:
                bias = load_tile(mask, row, col, queries, keys, mask_row, mask_col, BLOCK_Q, BLOCK_K, INDEX)
                scores = apply_mask(scores, bias, scale, NATURAL)
            p = weights(scores, peak, log_sum, scale, NATURAL)
            if edge:
                last = tl.minimum(rows, keys - 1)[:, None] if CAUSAL else keys - 1
                p = tl.where(cols <= last, p, 0.0)
            if seed is not None:
                dp = tl.where(kept(row_keys, cols, threshold), dp * keep_scale, 0.0)
            ds = p * (dp - delta[:, None])
            if grad_mask is not None:
                store_tile(grad_mask + first * keys, ds, row, col, queries, keys, keys, 1, INDEX)
            acc = tl.dot(ds.to(key.dtype), key, acc, input_precision=PRECISION)
    store_rows(
        grad_q, acc * scale, batch, head, row, queries, grad_q_batch, grad_q_head, grad_q_row, DIM, INDEX
    )


@triton.jit(do_not_specialize=["batches", "heads", "band", "threshold", "first_program"])
def attention_grad_kv(
    q, k, v, mask, seed, grad, log_sums, peaks, deltas, grad_k, grad_v, scale, threshold, keep_scale,
    batches, heads, group, queries, keys, band, first_program,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row, grad_batch, grad_head, grad_row,
    grad_k_batch, grad_k_head, grad_k_row, grad_v_batch, grad_v_head, grad_v_row,
    mask_batch, mask_head, mask_row, mask_col,
    DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_V_DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, CAUSAL: tl.constexpr, NATURAL: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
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
    start = col // BLOCK_Q * BLOCK_Q if CAUSAL else 0
    whole = tl.cdiv(col + BLOCK_K - 1, BLOCK_Q) * BLOCK_Q if CAUSAL else 0
    for head in range(kv_head * group, (kv_head + 1) * group):
        first = tl.cast(batch * heads + head, INDEX) * queries
        for edge in tl.static_range(2 if CAUSAL else 1):
            for row in range(
                start if edge else whole, tl.minimum(whole, queries) if edge else queries, BLOCK_Q
            ):
                rows = row + tl.arange(0, BLOCK_Q)
                query = load_rows(q, batch, head, row, queries, q_batch, q_head, q_row, BLOCK_Q, DIM, BLOCK_DIM, INDEX)  # fmt: skip
                upstream = load_rows(grad, batch, head, row, queries, grad_batch, grad_head, grad_row, BLOCK_Q, V_DIM, BLOCK_V_DIM, INDEX)  # fmt: skip
                log_sum = tl.load(log_sums + first + rows, rows < queries, other=float("inf"))[None, :]
                peak = tl.load(peaks + first + rows, rows < queries, other=0)[None, :] if NATURAL else 0.0
                delta = tl.load(deltas + first + rows, rows < queries, other=0)[None, :]
                scores = tl.dot(key, tl.trans(query), input_precision=PRECISION)
                dp = tl.dot(value, tl.trans(upstream), input_precision=PRECISION)
                if mask is None:
                    scores = apply_mask(scores, None, scale, NATURAL)
                else:
                    own = mask + batch.to(INDEX) * mask_batch + tl.cast(head, INDEX) * mask_head
                    bias = load_tile(
                        own, col, row, keys, queries, mask_col, mask_row, BLOCK_K, BLOCK_Q, INDEX
                    )
                    scores = apply_mask(scores, bias, scale, NATURAL)
                p = weights(scores, peak, log_sum, scale, NATURAL)
                if edge:
                    p = tl.where(cols <= rows[None, :], p, 0.0)
                used = p
                if seed is not None:
                    keep = kept(dropout_keys(seed, batch * heads + head, rows)[None, :], cols, threshold)
                    used = tl.where(keep, p, 0.0)
                    dp = tl.where(keep, dp * keep_scale, 0.0)
                ds = p * (dp - delta)
                acc_v = tl.dot(used.to(upstream.dtype), upstream, acc_v, input_precision=PRECISION)
                acc_k = tl.dot(ds.to(query.dtype), query, acc_k, input_precision=PRECISION)
    store_rows(
        grad_k, acc_k * scale, batch, kv_head, col, keys, grad_k_batch, grad_k_head, grad_k_row, DIM, INDEX
    )
    store_rows(grad_v, acc_v * keep_scale, batch, kv_head, col, keys, grad_v_batch, grad_v_head, grad_v_row, V_DIM, INDEX)  # fmt: skip
