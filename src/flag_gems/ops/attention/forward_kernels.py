# mypy: allow-untyped-defs, allow-incomplete-defs
import triton
import triton.language as tl

from flag_gems.ops.attention.tile_kernels import (
    LOG2_E,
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
)
from flag_gems.ops.tile.kernels import load_tile


@triton.jit(do_not_specialize=["batches", "heads", "band", "threshold", "first_program"])
def attention(
    q, k, v, mask, seed, out, log_sums, peaks, scale, threshold, keep_scale,
    batches, heads, group, queries, keys, band, first_program,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row,
    out_batch, out_head, out_row, mask_batch, mask_head, mask_row, mask_col,
    DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_V_DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, CAUSAL: tl.constexpr, NATURAL: tl.constexpr,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """out = softmax(scale * q @ k^T + mask) @ v, on (batch, head, length, dim); `group` heads share k and v.

    A program owns BLOCK_Q queries of one head and walks the keys with a running maximum and sum.
    """
    tiles = tl.cdiv(queries, BLOCK_Q)
    batch, head, tile = locate(first_program + tl.program_id(0), batches, heads, tiles, band)
    row = (tiles - 1 - tile) * BLOCK_Q  # The last queries see the most keys, so they start first.
    rows = row + tl.arange(0, BLOCK_Q)
    kv_head = head // group
    query = load_rows(q, batch, head, row, queries, q_batch, q_head, q_row, BLOCK_Q, DIM, BLOCK_DIM, INDEX)
    if mask is not None:
        mask += batch.to(INDEX) * mask_batch + head.to(INDEX) * mask_head
    if seed is not None:
        row_keys = dropout_keys(seed, batch * heads + head, rows)[:, None]

    peak = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_Q,), tl.float32)
    acc = tl.zeros((BLOCK_Q, BLOCK_V_DIM), tl.float32)
    whole, end = key_range(row, keys, BLOCK_Q, BLOCK_K, CAUSAL, mask is not None)
    # Compiled twice: only tiles at the edge (on the diagonal, past the last key or under a mask) compare
    # positions.
    for edge in tl.static_range(0 if mask is None else 1, 2):
        for col in range(whole if edge else 0, end if edge else whole, BLOCK_K):
            key = load_rows(
                k, batch, kv_head, col, keys if edge else None, k_batch, k_head, k_row, BLOCK_K, DIM,
                BLOCK_DIM, INDEX,
            )  # fmt: skip
            if CHUNK is None:
                scores = tl.dot(query, tl.trans(key), input_precision=PRECISION)
            else:
                scores = chunked_product(
                    head_start(q, batch, head, q_batch, q_head, INDEX), row, queries, q_row,
                    head_start(k, batch, kv_head, k_batch, k_head, INDEX), col, keys, k_row,
                    BLOCK_Q, BLOCK_K, DIM, CHUNK, PRECISION, INDEX,
                )  # fmt: skip
            if mask is None:
                scores = apply_mask(scores, None, scale, NATURAL)
            else:
                bias = load_tile(mask, row, col, queries, keys, mask_row, mask_col, BLOCK_Q, BLOCK_K, INDEX)
                scores = apply_mask(scores, bias, scale, NATURAL)
            if edge:
                scores = tl.where(visible(rows, col, keys, BLOCK_K, CAUSAL), scores, float("-inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1) * (1.0 if NATURAL else scale * LOG2_E))
            # A row that has seen no key yet has no maximum; 0 keeps exp2 from making NaN.
            shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
            if NATURAL:
                p = tl.exp2((scores - shift[:, None]) * LOG2_E)
                decay = tl.exp2((peak - shift) * LOG2_E)
            else:
                p = tl.exp2(scores * (scale * LOG2_E) - shift[:, None])
                decay = tl.exp2(peak - shift)
            peak = new_peak
            total = total * decay + tl.sum(p, 1)
            if seed is not None:
                p = tl.where(kept(row_keys, col + tl.arange(0, BLOCK_K)[None, :], threshold), p, 0.0)
            value = load_rows(
                v, batch, kv_head, col, keys if edge else None, v_batch, v_head, v_row, BLOCK_K, V_DIM,
                BLOCK_V_DIM, INDEX,
            )  # fmt: skip
            acc = tl.dot(p.to(value.dtype), value, acc * decay[:, None], input_precision=PRECISION)

    # A fully masked row gives zeros, and an infinite log-sum gives it zero weights in backward.
    empty = total == 0
    result = acc * tl.where(empty, 0.0, keep_scale / total)[:, None]
    store_rows(out, result, batch, head, row, queries, out_batch, out_head, out_row, V_DIM, INDEX)
    place = (batch * heads + head).to(INDEX) * queries + rows
    log_sum = tl.log2(total) if NATURAL else peak + tl.log2(total)
    tl.store(log_sums + place, tl.where(empty, float("inf"), log_sum), rows < queries)
    if NATURAL:
        tl.store(peaks + place, tl.where(empty, 0.0, peak), rows < queries)
