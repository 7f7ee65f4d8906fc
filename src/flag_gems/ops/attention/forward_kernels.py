# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="misc"
import triton.language as tl

from flag_gems.ops.attention.kernels import (
    LOG2_E,
    STRIDE_UNIT,
    UNSPECIALISED,
    Descales,
    Dropout,
    Mask,
    Packing,
    Pages,
    Scoring,
    Segments,
    Statistics,
    TileList,
    Window,
    apply_mask,
    dropout_keys,
    edge_tile,
    hooked_scores,
    kept,
    key_range,
    locate,
    scaled_scores,
    share_of_range,
    store_statistics,
    times_prob_mod,
    visible,
)
from flag_gems.ops.attention.row_kernels import (
    Rows,
    add_weighted,
    dot_in_chunks,
    dot_rows,
    gather_rows,
    head_start,
    load_rows,
    scatter_rows,
    store_rows,
    widened,
    zero_rows,
)
from flag_gems.ops.attention.sequence_kernels import (
    count_tiles,
    find_pages,
    find_rows,
    find_sequence,
    other_side,
)
from flag_gems.ops.attention.tile_list_kernels import listed_tiles, same_segment, segment_ids
from flag_gems.runtime.triton_adapter.groups import jit_with_groups
from flag_gems.templates.tile_kernels import load_tile


@jit_with_groups(do_not_specialize=[*UNSPECIALISED, "splits", "pages_total", "pages_table_row"])
def attention(
    q: Rows, k: Rows, v: Rows, out: Rows, saved: Statistics, lse, sinks,
    mask: Mask, segments: Segments, listed: TileList, window: Window, packing: Packing, pages: Pages,
    scoring: Scoring, dropout: Dropout, descales: Descales,
    batches, heads, group, queries, keys, splits, swizzle, first_program,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, PACK: tl.constexpr, CHUNK: tl.constexpr,
    ONE_LOOP: tl.constexpr, GROWING: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """out = softmax(scale * q @ k^T + mask) @ v, on (batch, head, length, dim); `group` heads share k and v.

    A program owns BLOCK_Q rows, which interleave the queries of PACK heads, and walks the keys with a running
    maximum and sum. With `splits` it walks a share of them, and writes to that share's own batch of results.
    Packed sequences come as one batch; a paged k or v has pages where its batches would be, or is a
    descriptor of all its pages' rows. With no v, the values are the keys without their tails.
    An option that is None compiles to nothing.
    """
    if GROWING:
        # These come with each call, and in this unit the compiler can still tell that rows are aligned.
        k.batch, k.head = k.batch.to(INDEX) * STRIDE_UNIT, k.head.to(INDEX) * STRIDE_UNIT
        v.batch, v.head = v.batch.to(INDEX) * STRIDE_UNIT, v.head.to(INDEX) * STRIDE_UNIT
        keys = keys.to(tl.int32)
    program = first_program + tl.program_id(0)
    split = 0
    if splits is not None:
        split = program % splits
        program = program // splits
    tiles = count_tiles(queries * PACK, packing.sequences, BLOCK_Q)
    batch, head, tile = locate(program, batches, heads // PACK, tiles, swizzle)
    head *= PACK
    tile = tiles - 1 - tile  # The last queries see the most keys, so they start first.
    sequence = batch
    all_queries = queries
    q_first = 0
    k_first = 0
    shift = 0 if window.offset is None else tl.cast(window.offset, tl.int32)
    ahead = 0 if window.right is None else window.right
    if packing.sequences is not None:
        sequence, q_first, queries, tile = find_sequence(
            packing.q_starts, tile, packing.sequences, queries, PACK, BLOCK_Q
        )
        wanted = tile * BLOCK_Q < queries * PACK
        sequence, k_first, keys = other_side(
            packing.k_starts, pages.k_lengths, sequence, packing.sequences, keys, wanted
        )
        shift = keys - queries
        if pages.table is not None:
            pages.table += sequence.to(INDEX) * pages.table_row
    q_end = q_first + queries
    k_end = k_first + keys

    row = tile * BLOCK_Q
    rows = (row + tl.arange(0, BLOCK_Q)) // PACK
    kv_head = head // group
    if PACK == 1:
        query, query_tail = load_rows(q, batch, head, q_first + row, q_end, BLOCK_Q, True)
    else:
        head += (row + tl.arange(0, BLOCK_Q)) % PACK
        query, query_tail = gather_rows(q, batch, head, q_first + rows, rows < queries)
    if descales.k is not None:
        scoring.scale *= tl.load(descales.k + sequence * descales.k_sequence + kv_head * descales.k_head)
    if mask.base is not None:
        mask.base += batch.to(INDEX) * mask.batch + head.to(INDEX) * mask.head
    if dropout.seed is not None:
        row_keys = dropout_keys(dropout.seed, batch * heads + head, rows)[:, None]
    if scoring.slopes is not None:
        slope = tl.load(scoring.slopes + sequence * scoring.slopes_batch + head).to(tl.float32)
        if PACK > 1:
            slope = slope[:, None]

    peak = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_Q,), tl.float32)
    acc, acc_tail = zero_rows(out, BLOCK_Q)
    if sinks is not None:
        # A sink is a first key that has no value.
        sink = tl.load(sinks + head).to(tl.float32) * (1.0 if scoring.NATURAL else LOG2_E)
        peak = tl.where(split == 0, sink, peak)
        total = tl.where(peak == float("-inf"), 0.0, 1.0)

    positions = rows + shift
    if listed.base is None:
        begin, start, whole, end = key_range(
            row // PACK + shift, (row + BLOCK_Q - 1) // PACK + shift, keys, ahead, window.left,
            BLOCK_K, window.CAUSAL, ONE_LOOP, (window.offset is not None) or (packing.sequences is not None),
        )  # fmt: skip
    else:
        # The loops then run along the list, as if its tiles were adjacent.
        entries, plain, count = listed_tiles(listed, batch, head, tile, INDEX)
        begin, start, whole, end = 0, 0, 0 if ONE_LOOP else plain * BLOCK_K, count * BLOCK_K
    if segments.q is not None:
        q_ids = segment_ids(segments.q, segments.q_batch, batch, rows, queries, INDEX)[:, None]
    if splits is not None:
        begin, start, whole, end = share_of_range(begin, start, whole, end, split, splits, BLOCK_K)
    origin = begin if ONE_LOOP else 0  # A masked loop counts from zero: see `key_range`.
    # Compiled twice: only tiles at an edge (of the diagonal or the window, past the last key or under a mask)
    # compare positions.
    for edge in tl.static_range(1 if ONE_LOOP else 0, 2):
        low = whole - (start - begin) if edge else start
        for step in range(low - origin, (end if edge else whole) - origin, BLOCK_K):
            if listed.base is None:
                col = edge_tile(origin + step, start, whole, window.left if edge else None, BLOCK_K)
            else:
                col = tl.multiple_of(tl.load(entries + (origin + step) // BLOCK_K), BLOCK_K)
            cols = col + tl.arange(0, BLOCK_K)
            if pages.table is None:
                key, key_tail = load_rows(k, batch, kv_head, k_first + col, k_end, BLOCK_K, edge)
            elif k.IS_RAGGED:
                first, stop = find_rows(pages, col, keys, BLOCK_K)
                key, key_tail = load_rows(k, batch, kv_head, first, stop, BLOCK_K, edge)
            else:
                page, slot, held = find_pages(pages, cols, keys)
                if edge:
                    if window.left is not None:  # Pages behind the window may have been given to others.
                        held = held & (cols >= row // PACK + shift - window.left)
                key, key_tail = gather_rows(k, page, kv_head, slot, held)
            key = widened(key, query.dtype, pages.WIDENS_FIRST)
            key_tail = widened(key_tail, query.dtype, pages.WIDENS_FIRST)
            if CHUNK is None:
                scores = dot_rows(query, query_tail, key, key_tail, k.TAIL, PRECISION)
            else:
                scores = dot_in_chunks(
                    batch, q, head, q_first + row, q_end, k, kv_head, k_first + col, k_end,
                    BLOCK_Q, BLOCK_K, CHUNK, PRECISION,
                )  # fmt: skip
            scores, _ = scaled_scores(
                scores, scoring, None if scoring.slopes is None else slope, positions[:, None], cols[None, :]
            )
            scores = hooked_scores(scores, scoring, batch, head, positions[:, None], cols[None, :])
            if edge:
                if mask.base is not None:
                    bias = load_tile(
                        mask.base, row, col, queries, keys, mask.row, mask.col, BLOCK_Q, BLOCK_K, INDEX
                    )
                    scores = apply_mask(scores, bias)
                seen = visible(positions, col, keys, ahead, window.left, BLOCK_K, window.CAUSAL)
                if segments.q is not None:
                    k_ids = segment_ids(segments.k, segments.k_batch, batch, cols, keys, INDEX)
                    seen = seen & same_segment(q_ids, k_ids[None, :])
                scores = tl.where(seen, scores, float("-inf"))

            new_peak = tl.maximum(
                peak, tl.max(scores, 1) * (1.0 if scoring.NATURAL else scoring.scale * LOG2_E)
            )
            # A row that has seen no key yet has no maximum; 0 keeps exp2 from making NaN.
            level = tl.where(new_peak == float("-inf"), 0.0, new_peak)
            if scoring.NATURAL:
                p = tl.exp2((scores - level[:, None]) * LOG2_E)
                decay = tl.exp2((peak - level) * LOG2_E)
            else:
                p = tl.exp2(scores * (scoring.scale * LOG2_E) - level[:, None])
                decay = tl.exp2(peak - level)
            peak = new_peak
            total = total * decay + tl.sum(p, 1)
            if dropout.seed is not None:
                p = tl.where(kept(row_keys, cols[None, :], dropout.threshold), p, 0.0)
            if scoring.PROB_MOD:
                p = times_prob_mod(p, p, batch, head, positions[:, None], cols[None, :])
            if v.base is None:
                value, value_tail = key, key
            elif pages.table is None:
                value, value_tail = load_rows(v, batch, kv_head, k_first + col, k_end, BLOCK_K, edge)
            elif v.IS_RAGGED:
                value, value_tail = load_rows(v, batch, kv_head, first, stop, BLOCK_K, edge)
            else:
                value, value_tail = gather_rows(v, page, kv_head, slot, held)
            if v.base is not None:
                value = widened(value, query.dtype, pages.WIDENS_FIRST)
            acc, acc_tail = add_weighted(
                acc * decay[:, None], acc_tail * decay[:, None], p, value, value_tail, out.TAIL, PRECISION
            )

    empty = total == 0  # A fully masked row gives zeros.
    factor = tl.where(empty, 0.0, dropout.keep_scale / total)[:, None]
    if descales.v is not None:
        factor *= tl.load(descales.v + sequence * descales.v_sequence + kv_head * descales.v_head)
    batch += split * batches
    if PACK == 1:
        store_rows(out, acc * factor, acc_tail * factor, batch, head, q_first + row, q_end)
    else:
        scatter_rows(out, acc * factor, acc_tail * factor, batch, head, q_first + rows, rows < queries)
    place = (batch * heads + head).to(INDEX) * all_queries + q_first + rows
    log_sum = tl.log2(total) if scoring.NATURAL else peak + tl.log2(total)
    store_statistics(saved, lse, place, rows < queries, log_sum, peak, empty)


@jit_with_groups(do_not_specialize=["splits", "count", "heads", "queries", "first_program"])
def attention_merge(
    parts, part_saved: Statistics, out: Rows, saved: Statistics, lse,
    splits, count, heads, queries, first_program, SPLITS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Weighs the result of each share of the keys by its sum. A program owns part of one of `count` rows."""
    program = first_program + tl.program_id(0)
    BLOCKS: tl.constexpr = (out.DIM + out.BLOCK - 1) // out.BLOCK
    place, col = (program // BLOCKS).to(INDEX), program % BLOCKS * out.BLOCK
    split = tl.arange(0, SPLITS)
    at = split.to(INDEX) * count + place
    log_sum = tl.load(part_saved.log_sums + at, split < splits, other=float("inf"))
    seen = log_sum != float("inf")
    peak = 0.0
    if saved.peaks is not None:
        own = tl.where(seen, tl.load(part_saved.peaks + at, split < splits, other=0), float("-inf"))
        peak = tl.max(own, 0)
        log_sum += (own - peak) * LOG2_E
    log_sum = tl.where(seen, log_sum, float("-inf"))
    largest = tl.max(log_sum, 0)
    weight = tl.where(seen, tl.exp2(log_sum - largest), 0.0)
    total = tl.sum(weight, 0)

    step = tl.cast(count, INDEX) * out.DIM
    tile = load_tile(parts + place * out.DIM, 0, col, splits, out.DIM, step, 1, SPLITS, out.BLOCK, INDEX)
    result = tl.sum(tile * weight[:, None], 0) * tl.where(total == 0, 0.0, 1 / total)
    head = place // queries
    row = head_start(out, head // heads, head % heads) + place % queries * out.row
    features = col + tl.arange(0, out.BLOCK)
    tl.store(row + features, result.to(row.dtype.element_ty), features < out.DIM)
    store_statistics(saved, lse, place, None, largest + tl.log2(total), peak, total == 0)
