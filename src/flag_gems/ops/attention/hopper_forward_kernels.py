# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""The Hopper form's forward pass: one warp loads, and two warpgroups take turns on the tensor cores."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from flag_gems.ops.attention.hopper_kernels import (
    HALF,
    OWNED,
    UNSPECIALISED,
    Sizes,
    Span,
    Tables,
    Walk,
    advance,
    arrive,
    as_left_operand,
    end_basic_block,
    exp2,
    find_span,
    keep_columns,
    keep_own_segments,
    listed_walk,
    locate,
    new_barriers,
    row_numbers,
    segments_of,
    start_load,
    start_matmul,
    start_store,
    sums_layout,
    swizzled,
    tile_start,
)
from flag_gems.runtime.triton_adapter.gluon_builtins import named_barrier

WALKED = gl.constexpr(128)
Q_STAGES = gl.constexpr(2)
TURN = gl.constexpr(8)
"""This named barrier and the next say whose turn it is to issue matmuls."""
LN_2 = gl.constexpr(0.6931471805599453)
LARGEST_FUSED = gl.constexpr(2.0**26)


class Ring(NamedTuple):
    tiles: Any
    full: Any
    empty: Any


class Work(NamedTuple):
    batch: Any
    head: Any
    span: Span
    walk: Walk


@gluon.jit
def _find_work(item, sizes, tables):
    unit, rank = locate(item, sizes)
    batch, tile = unit // sizes.heads, sizes.tiles - 1 - rank  # The last queries see the most keys.
    span = find_span(tile, sizes, tables, False)
    if tables.listed is None:
        end = gl.minimum(gl.minimum(span.start + OWNED, span.queries) + span.shift + sizes.right, span.keys)
        last = gl.maximum(end - 1, 0) // WALKED
        first = 0
        if sizes.left is not None:
            first = gl.minimum(gl.maximum(span.start + span.shift - sizes.left, 0) // WALKED, last)
        walk = Walk(first, last - first + 1, 0)
    else:
        walk = listed_walk(tables, batch, tile)
    # Queries that see no key still walk one tile, all of it hidden.
    return Work(batch, unit % sizes.heads, span, Walk(walk.first, gl.maximum(walk.count, 1), walk.plain))


@gluon.jit
def _draw_item(counter):
    return gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")


@gluon.jit
def _is_spare(item, sizes, tables):
    _, rank = locate(gl.minimum(item, sizes.units * sizes.tiles - 1), sizes)
    span = find_span(sizes.tiles - 1 - rank, sizes, tables, False)
    return (item < sizes.units * sizes.tiles) & (span.start >= span.queries)


@gluon.jit
def _skip_spare_tiles(item, counter, sizes, tables):
    if tables.spans is not None:
        while _is_spare(item, sizes, tables):
            item = _draw_item(counter)
    return item


@gluon.jit
def _post(item, mail, qs, slot, phase):
    """An item's number travels with its queries, under the same barriers."""
    mbarrier.wait(qs.empty.index(slot), phase ^ 1)
    mail.index(slot).store(gl.full([1], item, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    gl.thread_barrier()


@gluon.jit
def _receive(mail, qs, slot, phase):
    mbarrier.wait(qs.full.index(slot), phase)
    return gl.max(mail.index(slot).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _fill(ring, slot, phase, x, batch, head, row, end):
    mbarrier.wait(ring.empty.index(slot), phase ^ 1)  # On the first lap it passes at once.
    mbarrier.expect(ring.full.index(slot), x.block_type.nbytes)
    start_load(x, batch, head, row, end, ring.full.index(slot), ring.tiles.index(slot))


@gluon.jit
def _load_tiles(q, k, v, counter, qs, ks, vs, mail, sizes, tables):
    STAGES: gl.constexpr = ks.tiles.shape[0]
    slot, phase, q_slot, q_phase = 0, 0, 0, 0
    item = _skip_spare_tiles(gl.program_id(0), counter, sizes, tables)
    while item < sizes.units * sizes.tiles:
        batch, head, span, walk = _find_work(item, sizes, tables)
        _post(item, mail, qs, q_slot, q_phase)
        mbarrier.expect(qs.full.index(q_slot), 2 * q.block_type.nbytes)
        for half in gl.static_range(2):
            start_load(
                q, batch, head, span.q_first + span.start + half * HALF, span.q_first + span.queries,
                qs.full.index(q_slot), qs.tiles.index(2 * q_slot + half),
            )  # fmt: skip
        q_slot, q_phase = advance(q_slot, q_phase, Q_STAGES)
        # k runs one tile ahead of v, which is the order in which their slots come free.
        kv_head, end = head // sizes.group, span.k_first + span.keys
        row = span.k_first + tile_start(walk, walk.count - 1, tables, WALKED)
        _fill(ks, slot, phase, k, batch, kv_head, row, end)
        for step in range(walk.count - 1):
            next_row = span.k_first + tile_start(walk, walk.count - 2 - step, tables, WALKED)
            next_slot, next_phase = advance(slot, phase, STAGES)
            _fill(ks, next_slot, next_phase, k, batch, kv_head, next_row, end)
            _fill(vs, slot, phase, v, batch, kv_head, row, end)
            row, slot, phase = next_row, next_slot, next_phase
        _fill(vs, slot, phase, v, batch, kv_head, row, end)
        slot, phase = advance(slot, phase, STAGES)
        item = _skip_spare_tiles(_draw_item(counter), counter, sizes, tables)
    _post(item, mail, qs, q_slot, q_phase)  # It is past the last, which ends the others' loops.
    mbarrier.arrive(qs.full.index(q_slot))


@gluon.jit
def _hide(scores, row, index, work, sizes, tables):
    span, col = work.span, tile_start(work.walk, index, tables, WALKED)
    positions = row + span.shift + row_numbers(scores)
    first = None if sizes.left is None else positions - sizes.left - col
    scores = keep_columns(scores, first, gl.minimum(positions + sizes.right, span.keys - 1) - col)
    if tables.listed is not None:
        q_ids, k_ids = segments_of(tables, work.batch)
        scores = keep_own_segments(scores, q_ids, row, span.queries, k_ids, col, span.keys)
    return scores


@gluon.jit
def _is_edge(row, index, work, sizes, tables):
    """Of a tile that is not the walk's last, so that all its keys exist."""
    if tables.listed is None:
        col, position = tile_start(work.walk, index, tables, WALKED), row + work.span.shift
        is_edge = col + WALKED - 1 > position + sizes.right
        if sizes.left is not None:
            is_edge |= col < position + HALF - 1 - sizes.left
    else:
        is_edge = index >= work.walk.plain
    return is_edge


@gluon.jit
def _finite(peak):
    """A row that has seen no key yet has no maximum; 0 keeps exp2 from making NaN."""
    return gl.where(peak == float("-inf"), 0.0, peak)


@gluon.jit
def _exponentials(scores, peak, scale):
    """2^(scale * (scores - peak)), and each row's sums as [rows, 4]: one for each thread that shares it.

    The fused multiply-add leaves the rounding of scale * peak in the exponent, where a huge peak's would
    overflow. Such a row is all zeros but for its peaks, so it takes a power of two, whose product is exact.
    """
    power_of_two = ((scale.to(gl.int32, bitcast=True) >> 23) + 1 << 23).to(gl.float32, bitcast=True)
    factor = gl.where(gl.abs(peak * scale) < LARGEST_FUSED, scale, power_of_two)
    p = exp2(gl.fma(scores, factor[:, None], (0.0 - peak * factor)[:, None]))
    return p, gl.sum(gl.sum(p.reshape([HALF, WALKED // 8, 4, 2]), 3), 1)


@gluon.jit
def _per_row(factor, x):
    return gl.convert_layout(factor, gl.SliceLayout(1, x.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _finish(acc, peak, totals, row, work, results, staging, scale, sizes):
    out, log_sums, lse = results
    batch, head, span, _ = work
    total = gl.convert_layout(gl.sum(totals, 1), peak.type.layout, assert_trivial=True)
    empty = total == 0
    acc *= _per_row(gl.where(empty, 0.0, 1.0 / total), acc)
    start_store(out, batch, head, span.q_first + row, span.q_first + span.queries, staging, acc)
    rows = row + gl.arange(0, HALF, peak.type.layout)
    places = (batch * sizes.heads + head).to(gl.int64) * sizes.queries + span.q_first + rows
    log_sum = peak * scale + gl.log2(total)
    gl.store(log_sums + places, gl.where(empty, float("inf"), log_sum), rows < span.queries)
    if lse is not None:
        gl.store(lse + places, log_sum * LN_2, rows < span.queries)


@gluon.jit
def _attend(results, scale, qs, ks, vs, staging, mail, sizes, tables, OWN: gl.constexpr, EDGES: gl.constexpr):
    """A warpgroup's half of the queries. A step issues q @ k^T of one tile and p @ v of the tile before, and
    takes the softmax while the second runs. `slot` holds the tile whose p is in registers."""
    STAGES: gl.constexpr = ks.tiles.shape[0]
    DIM: gl.constexpr = ks.tiles.shape[2]
    DTYPE: gl.constexpr = ks.tiles.dtype
    if OWN == 1:
        named_barrier("arrive", TURN, 256)
    slot, phase, q_slot, q_phase = 0, 0, 0, 0
    item = _receive(mail, qs, q_slot, q_phase)
    while item < sizes.units * sizes.tiles:
        work = _find_work(item, sizes, tables)
        row, last = work.span.start + OWN * HALF, work.walk.count - 1
        q = qs.tiles.index(2 * q_slot + OWN)
        mbarrier.wait(ks.full.index(slot), phase)
        scores = warpgroup_mma_wait(0, [start_matmul(q, ks.tiles.index(slot).permute([1, 0]))])
        arrive(ks.empty.index(slot))
        scores = _hide(scores, row, last, work, sizes, tables)
        peak = gl.max(scores, 1)
        weights, totals = _exponentials(scores, _finite(peak), scale)
        p = as_left_operand(weights, DTYPE, DIM)
        acc = gl.zeros([HALF, DIM], gl.float32, sums_layout(DIM))
        for step in range(last):
            next_slot, next_phase = advance(slot, phase, STAGES)
            mbarrier.wait(ks.full.index(next_slot), next_phase)
            named_barrier("sync", TURN + OWN, 256)
            coming_scores = start_matmul(q, ks.tiles.index(next_slot).permute([1, 0]))
            mbarrier.wait(vs.full.index(slot), phase)
            coming_acc = warpgroup_mma(p, vs.tiles.index(slot), acc, is_async=True)
            named_barrier("arrive", TURN + 1 - OWN, 256)
            scores = warpgroup_mma_wait(1, [coming_scores])
            arrive(ks.empty.index(next_slot))
            if EDGES:
                if _is_edge(row, last - 1 - step, work, sizes, tables):
                    scores = _hide(scores, row, last - 1 - step, work, sizes, tables)
            new_peak = gl.maximum(peak, gl.max(scores, 1))
            decay = exp2(peak * scale - _finite(new_peak) * scale)
            weights, sums = _exponentials(scores, _finite(new_peak), scale)
            peak, totals = new_peak, gl.fma(totals, _per_row(decay, totals), sums)
            end_basic_block(next_slot)
            # A wait must name the operands in registers too, or they are reused under the matmul.
            acc, p = warpgroup_mma_wait(0, [coming_acc, p])
            arrive(vs.empty.index(slot))
            p = as_left_operand(weights, DTYPE, DIM)
            acc *= _per_row(decay, acc)
            slot, phase = next_slot, next_phase
        arrive(qs.empty.index(q_slot))
        q_slot, q_phase = advance(q_slot, q_phase, Q_STAGES)
        mbarrier.wait(vs.full.index(slot), phase)
        acc = warpgroup_mma(p, vs.tiles.index(slot), acc)
        arrive(vs.empty.index(slot))
        slot, phase = advance(slot, phase, STAGES)
        _finish(acc, peak, totals, row, work, results, staging.index(OWN), scale, sizes)
        item = _receive(mail, qs, q_slot, q_phase)
    if OWN == 0:
        named_barrier("sync", TURN, 256)  # Takes the last turn, so that no arrival is left pending.
    tma.store_wait(0)


@gluon.jit
def _new_ring(x, STAGES: gl.constexpr, TILES_A_STAGE: gl.constexpr):
    ROWS: gl.constexpr = x.block_shape[-2]
    DIM: gl.constexpr = x.block_shape[-1]
    tiles = gl.allocate_shared_memory(x.dtype, [STAGES * TILES_A_STAGE, ROWS, DIM], swizzled(16))
    return Ring(tiles, new_barriers(STAGES, 1), new_barriers(STAGES, 2))


@gluon.jit(do_not_specialize=UNSPECIALISED)
def hopper_attention(
    q, k, v, out, log_sums, lse, counter, scale,
    heads, group, queries, keys, offset, right, left, units, tiles, swizzle,
    spans, listed, listed_batch, listed_tile, segments_q, segments_q_batch, segments_k, segments_k_batch,
    STAGES: gl.constexpr, EDGES: gl.constexpr,
):  # fmt: skip
    """out = softmax(q @ k^T) @ v, where `scale` takes scores to base 2, on (batch, head, length, dim).

    An item is 128 queries of one head. A program starts with its own number's, and draws more from `counter`,
    which must start at 0. It walks the keys from the last tile down. Without EDGES only that one is masked.
    """
    DIM: gl.constexpr = q.block_shape[-1]
    qs, ks, vs = _new_ring(q, Q_STAGES, 2), _new_ring(k, STAGES, 1), _new_ring(v, STAGES, 1)
    staging = gl.allocate_shared_memory(q.dtype, [2, HALF, DIM], swizzled(16))
    mail = gl.allocate_shared_memory(gl.int32, [Q_STAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    fence_async_shared()
    sizes = Sizes(heads, group, queries, keys, offset, right, left, units, tiles, swizzle)
    tables = Tables(
        spans, listed, listed_batch, listed_tile, segments_q, segments_q_batch, segments_k, segments_k_batch
    )
    # Three warpgroups' worth of threads share 504 registers each. The first partition gets what is left.
    gl.warp_specialize(
        [
            (_attend, ((out, log_sums, lse), scale, qs, ks, vs, staging, mail, sizes, tables, 0, EDGES)),
            (_attend, ((out, log_sums, lse), scale, qs, ks, vs, staging, mail, sizes, tables, 1, EDGES)),
            (_load_tiles, (q, k, v, counter, qs, ks, vs, mail, sizes, tables)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )
