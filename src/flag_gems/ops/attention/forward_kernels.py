# mypy: allow-untyped-defs, allow-incomplete-defs
import triton
import triton.language as tl

from flag_gems.ops.attention.hook_kernels import hooked_scores, times_prob_mod
from flag_gems.ops.attention.range_kernels import edge_tile, key_range, share_of_range, visible
from flag_gems.ops.attention.sequence_kernels import count_tiles, find_pages, find_sequence, other_side
from flag_gems.ops.attention.tile_kernels import (
    LOG2_E,
    UNSPECIALISED,
    apply_mask,
    chunked_product,
    dropout_keys,
    gather_rows,
    head_start,
    kept,
    load_rows,
    locate,
    scaled_scores,
    scatter_rows,
    store_rows,
    store_statistics,
)
from flag_gems.ops.gemm.product_kernels import dot
from flag_gems.ops.tile.kernels import load_tile


@triton.jit(do_not_specialize=[*UNSPECIALISED, "splits", "pages", "table_row"])
def attention(
    q, k, v, mask, seed, slopes, sinks, q_starts, k_starts, k_lengths, table, out, log_sums, peaks, lse,
    scale, softcap, threshold, keep_scale, offset, right, left,
    batches, heads, group, queries, keys, sequences, pages, splits, band, first_program,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row,
    out_batch, out_head, out_row, mask_batch, mask_head, mask_row, mask_col, slopes_batch, table_row,
    DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_V_DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, PACK: tl.constexpr, PAGE: tl.constexpr,
    CAUSAL: tl.constexpr, NATURAL: tl.constexpr, QUICK_CAP: tl.constexpr,
    SCORE_MOD: tl.constexpr, MASK_MOD: tl.constexpr, PROB_MOD: tl.constexpr,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """out = softmax(scale * q @ k^T + mask) @ v, on (batch, head, length, dim); `group` heads share k and v.

    A program owns BLOCK_Q rows, which interleave the queries of PACK heads, and walks the keys with a running
    maximum and sum. With `splits` it walks a share of them, and writes to that share's own batch of results.
    Packed sequences come as one batch; a paged k or v has pages of PAGE rows where its batches would be.
    An option that is None compiles to nothing.
    """
    program = first_program + tl.program_id(0)
    split = 0
    if splits is not None:
        split = program % splits
        program = program // splits
    tiles = count_tiles(queries * PACK, sequences, BLOCK_Q)
    batch, head, tile = locate(program, batches, heads // PACK, tiles, band)
    head *= PACK
    tile = tiles - 1 - tile  # The last queries see the most keys, so they start first.
    sequence = batch
    all_queries = queries
    q_first = 0
    shift = 0 if offset is None else offset
    ahead = 0 if right is None else right
    if sequences is not None:
        sequence, q_first, queries, tile = find_sequence(q_starts, tile, sequences, queries, PACK, BLOCK_Q)
        wanted = tile * BLOCK_Q < queries * PACK
        sequence, k_first, keys = other_side(k_starts, k_lengths, sequence, sequences, keys, wanted)
        shift = keys - queries
        q += q_first.to(INDEX) * q_row
        out += q_first.to(INDEX) * out_row
        if table is None:
            k += k_first.to(INDEX) * k_row
            v += k_first.to(INDEX) * v_row
        else:
            table += sequence.to(INDEX) * table_row

    row = tile * BLOCK_Q
    rows = (row + tl.arange(0, BLOCK_Q)) // PACK
    kv_head = head // group
    if PACK == 1:
        query = load_rows(
            q, batch, head, row, queries, q_batch, q_head, q_row, BLOCK_Q, DIM, BLOCK_DIM, INDEX
        )
    else:
        head += (row + tl.arange(0, BLOCK_Q)) % PACK
        query = gather_rows(
            q, batch, head, rows, rows < queries, q_batch, q_head, q_row, DIM, BLOCK_DIM, INDEX
        )
    if mask is not None:
        mask += batch.to(INDEX) * mask_batch + head.to(INDEX) * mask_head
    if seed is not None:
        row_keys = dropout_keys(seed, batch * heads + head, rows)[:, None]
    if slopes is not None:
        slope = tl.load(slopes + sequence * slopes_batch + head).to(tl.float32)
        if PACK > 1:
            slope = slope[:, None]

    peak = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_Q,), tl.float32)
    acc = tl.zeros((BLOCK_Q, BLOCK_V_DIM), tl.float32)
    if sinks is not None:
        # A sink is a first key that has no value.
        sink = tl.load(sinks + head).to(tl.float32) * (1.0 if NATURAL else LOG2_E)
        peak = tl.where(split == 0, sink, peak)
        total = tl.where(peak == float("-inf"), 0.0, 1.0)

    positions = rows + shift
    begin, start, whole, end = key_range(
        row // PACK + shift, (row + BLOCK_Q - 1) // PACK + shift, keys, ahead, left,
        BLOCK_K, CAUSAL, mask is not None, (offset is not None) or (sequences is not None),
    )  # fmt: skip
    if splits is not None:
        begin, start, whole, end = share_of_range(begin, start, whole, end, split, splits, BLOCK_K)
    origin = 0 if mask is None else begin  # A masked loop counts from zero: see `key_range`.
    # Compiled twice: only tiles at an edge (of the diagonal or the window, past the last key or under a mask)
    # compare positions.
    for edge in tl.static_range(0 if mask is None else 1, 2):
        low = whole - (start - begin) if edge else start
        for step in range(low - origin, (end if edge else whole) - origin, BLOCK_K):
            col = edge_tile(origin + step, start, whole, left if edge else None, BLOCK_K)
            cols = col + tl.arange(0, BLOCK_K)
            if table is None:
                key = load_rows(
                    k, batch, kv_head, col, keys if edge else None, k_batch, k_head, k_row, BLOCK_K, DIM,
                    BLOCK_DIM, INDEX,
                )  # fmt: skip
            else:
                page, slot, held = find_pages(table, cols, keys, pages, PAGE)
                if edge:
                    if left is not None:  # Pages behind the window may have been given to others.
                        held = held & (cols >= row // PACK + shift - left)
                key = gather_rows(k, page, kv_head, slot, held, k_batch, k_head, k_row, DIM, BLOCK_DIM, INDEX)
            if CHUNK is None:
                scores = dot(query, tl.trans(key), None, PRECISION)
            else:
                scores = chunked_product(
                    head_start(q, batch, head, q_batch, q_head, INDEX), row, queries, q_row,
                    head_start(k, batch, kv_head, k_batch, k_head, INDEX), col, keys, k_row,
                    BLOCK_Q, BLOCK_K, DIM, CHUNK, PRECISION, INDEX,
                )  # fmt: skip
            scores, _ = scaled_scores(
                scores, scale, softcap, None if slopes is None else slope, positions[:, None], cols[None, :],
                NATURAL, QUICK_CAP,
            )  # fmt: skip
            scores = hooked_scores(
                scores, batch, head, positions[:, None], cols[None, :], SCORE_MOD, MASK_MOD
            )
            if mask is not None:
                bias = load_tile(mask, row, col, queries, keys, mask_row, mask_col, BLOCK_Q, BLOCK_K, INDEX)
                scores = apply_mask(scores, bias)
            if edge:
                seen = visible(positions, col, keys, ahead, left, BLOCK_K, CAUSAL)
                scores = tl.where(seen, scores, float("-inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1) * (1.0 if NATURAL else scale * LOG2_E))
            # A row that has seen no key yet has no maximum; 0 keeps exp2 from making NaN.
            level = tl.where(new_peak == float("-inf"), 0.0, new_peak)
            if NATURAL:
                p = tl.exp2((scores - level[:, None]) * LOG2_E)
                decay = tl.exp2((peak - level) * LOG2_E)
            else:
                p = tl.exp2(scores * (scale * LOG2_E) - level[:, None])
                decay = tl.exp2(peak - level)
            peak = new_peak
            total = total * decay + tl.sum(p, 1)
            if seed is not None:
                p = tl.where(kept(row_keys, cols[None, :], threshold), p, 0.0)
            if PROB_MOD:
                p = times_prob_mod(p, p, batch, head, positions[:, None], cols[None, :])
            if table is None:
                value = load_rows(
                    v, batch, kv_head, col, keys if edge else None, v_batch, v_head, v_row, BLOCK_K, V_DIM,
                    BLOCK_V_DIM, INDEX,
                )  # fmt: skip
            else:
                value = gather_rows(
                    v, page, kv_head, slot, held, v_batch, v_head, v_row, V_DIM, BLOCK_V_DIM, INDEX
                )
            acc = dot(p.to(value.dtype), value, acc * decay[:, None], PRECISION)

    empty = total == 0  # A fully masked row gives zeros.
    result = acc * tl.where(empty, 0.0, keep_scale / total)[:, None]
    batch += split * batches
    if PACK == 1:
        store_rows(out, result, batch, head, row, queries, out_batch, out_head, out_row, V_DIM, INDEX)
    else:
        scatter_rows(
            out, result, batch, head, rows, rows < queries, out_batch, out_head, out_row, V_DIM, INDEX
        )
    place = (batch * heads + head).to(INDEX) * all_queries + q_first + rows
    log_sum = tl.log2(total) if NATURAL else peak + tl.log2(total)
    store_statistics(log_sums, peaks, lse, place, rows < queries, log_sum, peak, empty)
