# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""The Hopper form's backward pass, in five matmuls. `backward_kernels` has the math.

Two warpgroups each own 64 keys and their gradients. Their tiles are keys by queries, so that p and ds feed
the next matmuls from registers. A third loads, multiplies their ds by k, and adds that into grad_q's sums.
"""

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
    stage,
    start_load,
    start_matmul,
    start_store,
    sums_layout,
    swizzled,
    tile_start,
)
from flag_gems.runtime.triton_adapter.gluon_builtins import reinterpret, tma_add

STAGES = gl.constexpr(3)


class Shared(NamedTuple):
    """The tiles in shared memory, and their barriers.

    q, grad and stats are one ring. It needs no `empty` barriers: a step's ds says that both warpgroups have
    left the step before. ds has two buffers, each with a half for each warpgroup.
    """

    k: Any
    v: Any
    q: Any
    grad: Any
    stats: Any
    ds: Any
    staging: Any
    kv_full: Any
    full: Any
    ds_full: Any
    ds_empty: Any


class Work(NamedTuple):
    """A program walks tiles of queries from the last down, and at each the `members` heads of its share."""

    batch: Any
    share: Any
    members: Any
    span: Span
    walk: Walk


@gluon.jit
def _find_work(members, sizes, tables, WALKED: gl.constexpr):
    unit, tile = locate(gl.program_id(0), sizes)
    batch, share = unit // (sizes.heads // members), unit % (sizes.heads // members)
    span = find_span(tile, sizes, tables, True)
    if tables.listed is None:
        first = gl.maximum(span.start - span.shift - sizes.right, 0) // WALKED
        end = span.queries
        if sizes.left is not None:
            end = gl.minimum(gl.maximum(span.start + OWNED - span.shift + sizes.left, 0), end)
        walk = Walk(first, gl.maximum(gl.cdiv(end, WALKED) - first, 0), 0)
    else:
        walk = listed_walk(tables, batch, tile)
    return Work(batch, share, members, span, walk)


@gluon.jit
def _next_step(index, member, work):
    wraps = member == work.members - 1
    return index - wraps.to(gl.int32), gl.where(wraps, 0, member + 1)


@gluon.jit
def _block_number(row, member, work, blocks, sizes, WALKED: gl.constexpr):
    """Of the statistics and the sums of a tile of queries, as `prepare_gradients` counts them."""
    head = work.batch * sizes.heads + work.share * work.members + member
    return head * blocks + work.span.q_first // WALKED + work.span.sequence + 1 + row // WALKED


@gluon.jit
def _hide(scores, col, index, work, sizes, tables):
    """`col` is the first of this warpgroup's keys."""
    WALKED: gl.constexpr = scores.shape[1]
    span, row = work.span, tile_start(work.walk, index, tables, WALKED)
    position = row + span.shift
    if tables.listed is None:
        is_edge = (col + HALF > span.keys) | (col + HALF - 1 > position + sizes.right)
        if sizes.left is not None:
            is_edge |= col < position + WALKED - 1 - sizes.left
    else:
        is_edge = index >= work.walk.plain
    if is_edge:
        cols = col + row_numbers(scores)
        first = gl.where(cols < span.keys, cols - position - sizes.right, WALKED)
        scores = keep_columns(scores, first, None if sizes.left is None else cols - position + sizes.left)
        if tables.listed is not None:
            q_ids, k_ids = segments_of(tables, work.batch)
            scores = keep_own_segments(scores, k_ids, col, span.keys, q_ids, row, span.queries)
    return scores


@gluon.jit
def _store_gradient(x, values, col, work, staging, sizes, IN_SHARES: gl.constexpr):
    span = work.span
    if IN_SHARES:
        head = work.batch * (sizes.heads // work.members) + work.share
        cols = (col + row_numbers(values))[:, None]
        rows = head.to(gl.int64) * sizes.keys + span.k_first + cols
        features = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
        gl.store(x + rows * values.shape[1] + features, values, cols < span.keys)
    else:
        start_store(x, work.batch, work.share, span.k_first + col, span.k_first + span.keys, staging, values)


@gluon.jit
def _sum_over_queries(
    grads, scales, members, shared, sizes, tables, OWN: gl.constexpr, IN_SHARES: gl.constexpr
):
    """A warpgroup's half of the keys."""
    grad_k, grad_v = grads
    scale, base_2_scale = scales
    WALKED: gl.constexpr = shared.q.shape[1]
    DIM: gl.constexpr = shared.q.shape[2]
    DTYPE: gl.constexpr = shared.q.dtype
    BY_QUERY: gl.constexpr = gl.SliceLayout(0, sums_layout(WALKED))
    work = _find_work(members, sizes, tables, WALKED)
    index, member, slot, phase = work.walk.count - 1, 0, 0, 0
    acc_k = gl.zeros([HALF, DIM], gl.float32, sums_layout(DIM))
    acc_v = gl.zeros([HALF, DIM], gl.float32, sums_layout(DIM))
    mbarrier.wait(shared.kv_full.index(0), 0)
    for step in range(work.walk.count * members):
        q, grad, buffer = shared.q.index(slot), shared.grad.index(slot), step & 1
        mbarrier.wait(shared.full.index(slot), phase)
        # LLVM cannot tell that this is OWN. If it could, it would hoist dozens of wgmma descriptors.
        own = OWN + (index >> 30)
        # The registers do not hold these two matmuls in flight together.
        scores = warpgroup_mma_wait(0, [start_matmul(shared.k.index(own), q.permute([1, 0]))])
        scores = _hide(scores, work.span.start + own * HALF, index, work, sizes, tables)
        p = exp2(scores * base_2_scale - shared.stats.index(2 * slot).load(BY_QUERY)[None, :])
        end_basic_block(slot)
        dp = warpgroup_mma_wait(0, [start_matmul(shared.v.index(own), grad.permute([1, 0]))])
        ds = (p * (dp - shared.stats.index(2 * slot + 1).load(BY_QUERY)[None, :])).to(DTYPE)
        ds_operand, p_operand = as_left_operand(ds, DTYPE, DIM), as_left_operand(p, DTYPE, DIM)
        coming_v = warpgroup_mma(p_operand, grad, acc_v, is_async=True)
        coming_k = warpgroup_mma(ds_operand, q, acc_k, is_async=True)
        mbarrier.wait(shared.ds_empty.index(buffer), (step >> 1 & 1) ^ 1)
        shared.ds.index(2 * buffer + OWN).store(ds)
        fence_async_shared()
        arrive(shared.ds_full.index(buffer))
        acc_v, acc_k, p_operand, ds_operand = warpgroup_mma_wait(
            0, [coming_v, coming_k, p_operand, ds_operand]
        )
        slot, phase = advance(slot, phase, STAGES)
        index, member = _next_step(index, member, work)
    col = work.span.start + OWN * HALF
    # The third warpgroup may still be reading k, so both results leave through v's tile.
    _store_gradient(grad_v, acc_v, col, work, shared.v.index(OWN), sizes, IN_SHARES)
    _store_gradient(grad_k, acc_k * scale, col, work, shared.v.index(OWN), sizes, IN_SHARES)
    tma.store_wait(0)


@gluon.jit
def _load_step(walked, blocks, shared, slot, index, member, work, sizes, tables):
    """Loads nothing once the walk has ended."""
    q, grad, stats = walked
    WALKED: gl.constexpr = shared.q.shape[1]
    span, barrier, wanted = work.span, shared.full.index(slot), index >= 0
    row = tile_start(work.walk, index, tables, WALKED)
    head, end = work.share * work.members + member, span.q_first + span.queries
    mbarrier.expect(barrier, 2 * (q.block_type.nbytes + stats.block_type.nbytes), wanted)
    start_load(q, work.batch, head, span.q_first + row, end, barrier, shared.q.index(slot), wanted)
    start_load(grad, work.batch, head, span.q_first + row, end, barrier, shared.grad.index(slot), wanted)
    first = _block_number(row, member, work, blocks, sizes, WALKED) * 2 * WALKED
    for plane in gl.static_range(2):
        tile = shared.stats.index(2 * slot + plane)
        tma.async_copy_global_to_shared(stats, [first + plane * WALKED], barrier, tile, wanted)


@gluon.jit
def _start_piece(shared, buffer, zero, PIECE: gl.constexpr):
    """Starts a 64 x 64 half of ds^T @ k: of its columns for heads of 128, and of its rows for heads of 64."""
    Q_PIECES: gl.constexpr = shared.ds.shape[2] // 64
    K_PIECES: gl.constexpr = shared.k.shape[2] // 64
    # A swizzled tile of 64 x 128 lies in memory as two of 64 x 64.
    ds, k = reinterpret(shared.ds, [4 * Q_PIECES, 64, 64]), reinterpret(shared.k, [2 * K_PIECES, 64, 64])
    of_ds, of_k = 2 * buffer * Q_PIECES + PIECE % Q_PIECES, zero + PIECE % K_PIECES
    piece = start_matmul(ds.index(of_ds).permute([1, 0]), k.index(of_k))
    second_ds = ds.index(of_ds + Q_PIECES).permute([1, 0])
    return warpgroup_mma(second_ds, k.index(of_k + K_PIECES), piece, is_async=True)


@gluon.jit
def _add_piece(sums, number, piece, staging, SLOT: gl.constexpr):
    """In the registers' order, so that each thread stores runs of 16 bytes. `finish_grad_q` undoes it."""
    SLOTS: gl.constexpr = staging.shape[0]
    runs = piece.reshape([4, 2, 8, 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([128, 32])
    stage(staging.index(SLOT % SLOTS), runs, SLOTS - 1)
    tma_add(sums, [number * 128, 0], staging.index(SLOT % SLOTS))


@gluon.jit
def _load_and_add_to_grad_q(k, v, walked, sums, blocks, members, shared, sizes, tables):
    WALKED: gl.constexpr = shared.q.shape[1]
    work = _find_work(members, sizes, tables, WALKED)
    span, kv_full = work.span, shared.kv_full.index(0)
    kv_head, end = work.share * members // sizes.group, span.k_first + span.keys
    mbarrier.expect(kv_full, 4 * k.block_type.nbytes)
    for half in gl.static_range(2):
        col = span.k_first + span.start + half * HALF
        start_load(k, work.batch, kv_head, col, end, kv_full, shared.k.index(half))
        start_load(v, work.batch, kv_head, col, end, kv_full, shared.v.index(half))
    index, member = work.walk.count - 1, 0
    ahead_index, ahead_member = index, member
    for early in gl.static_range(STAGES - 1):
        _load_step(walked, blocks, shared, early, ahead_index, ahead_member, work, sizes, tables)
        ahead_index, ahead_member = _next_step(ahead_index, ahead_member, work)
    slot = STAGES - 1
    mbarrier.wait(kv_full, 0)
    for step in range(work.walk.count * members):
        buffer, zero = step & 1, index >> 30
        block = _block_number(
            tile_start(work.walk, index, tables, WALKED), member, work, blocks, sizes, WALKED
        )
        mbarrier.wait(shared.ds_full.index(buffer), step >> 1 & 1)
        coming = _start_piece(shared, buffer, zero, 0)
        _load_step(walked, blocks, shared, slot, ahead_index, ahead_member, work, sizes, tables)
        _add_piece(sums, 2 * block, warpgroup_mma_wait(0, [coming]), shared.staging, 0)
        piece = warpgroup_mma_wait(0, [_start_piece(shared, buffer, zero, 1)])
        arrive(shared.ds_empty.index(buffer))
        _add_piece(sums, 2 * block + 1, piece, shared.staging, 1)
        slot = gl.where(slot == STAGES - 1, 0, slot + 1)
        index, member = _next_step(index, member, work)
        ahead_index, ahead_member = _next_step(ahead_index, ahead_member, work)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=[*UNSPECIALISED, "blocks", "members"])
def hopper_attention_backward(
    q, k, v, grad, stats, sums, grad_k, grad_v, scale, base_2_scale, blocks, members,
    heads, group, queries, keys, offset, right, left, units, tiles, swizzle,
    spans, listed, listed_batch, listed_tile, segments_q, segments_q_batch, segments_k, segments_k_batch,
    IN_SHARES: gl.constexpr,
):  # fmt: skip
    """A program owns 128 keys, for `members` of the heads that read them. IN_SHARES those are not all, and
    grad_k and grad_v are contiguous fp32 with a head for each share.

    `stats` and `sums` have `blocks` tiles of queries for each head. Programs add into `sums` in any order.
    """
    WALKED: gl.constexpr = q.block_shape[-2]
    DIM: gl.constexpr = q.block_shape[-1]
    shared = Shared(
        gl.allocate_shared_memory(q.dtype, [2, HALF, DIM], swizzled(16)),
        gl.allocate_shared_memory(q.dtype, [2, HALF, DIM], swizzled(16)),
        gl.allocate_shared_memory(q.dtype, [STAGES, WALKED, DIM], swizzled(16)),
        gl.allocate_shared_memory(q.dtype, [STAGES, WALKED, DIM], swizzled(16)),
        gl.allocate_shared_memory(gl.float32, [2 * STAGES, WALKED], stats.layout),
        gl.allocate_shared_memory(q.dtype, [4, HALF, WALKED], swizzled(16)),
        # Heads of 64 leave room for only one.
        gl.allocate_shared_memory(gl.float32, [DIM // 64, 128, 32], swizzled(32)),
        new_barriers(1, 1),
        new_barriers(STAGES, 1),
        new_barriers(2, 2),
        new_barriers(2, 1),
    )
    fence_async_shared()
    sizes = Sizes(heads, group, queries, keys, offset, right, left, units, tiles, swizzle)
    tables = Tables(
        spans, listed, listed_batch, listed_tile, segments_q, segments_q_batch, segments_k, segments_k_batch
    )
    grads, scales = (grad_k, grad_v), (scale, base_2_scale)
    # With fewer registers for either, ptxas serialises the matmuls or ignores the split.
    gl.warp_specialize(
        [
            (_sum_over_queries, (grads, scales, members, shared, sizes, tables, 0, IN_SHARES)),
            (_sum_over_queries, (grads, scales, members, shared, sizes, tables, 1, IN_SHARES)),
            (_load_and_add_to_grad_q, (k, v, (q, grad, stats), sums, blocks, members, shared, sizes, tables)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[216, 72],
    )
