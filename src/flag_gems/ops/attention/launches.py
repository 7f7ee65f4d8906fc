"""The launches of a valid call's forward and backward passes."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from flag_gems.ops.attention import arguments, backward_kernels, forward_kernels, growth, hopper, pages, tiles
from flag_gems.ops.attention.call import Call, Gradients
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import Decline, require
from flag_gems.runtime.specs import TensorSpec, describable
from flag_gems.templates.mapping import contiguous, map_elements, with_contiguous_rows
from flag_gems.templates.sizes import SMALLEST_DOT, ceil_div, power_of_two, warps_for

_L2_BYTES = 16 * 2**20
"""How much k and v the heads that run together may hold: a share of any recent L2 cache."""
_USUAL_LONG_CACHE = 2**14
"""A plan for every length splits the keys as for this many. A share that has none ends at once."""
_MERGED_TILE = 2**13
_EDGE_KEYS, _MOST_TILES_KEPT = 128, 2 / 3


def forward(
    ctx: Context,
    call: Call,
    out: TensorSpec,
    rows: TensorSpec,
    *,
    seed: TensorSpec | None = None,
    lse: TensorSpec | None = None,
) -> None:
    call, is_decoding = _prepared(ctx, call), call.q.shape[2] == 1
    if is_decoding and not _needs_positions(call):
        kv_heads = call.k.shape[1]
        mask = call.mask and _heads_as_rows(call.mask, kv_heads)
        call, out = (
            replace(call, q=_heads_as_rows(call.q, kv_heads), mask=mask),
            _heads_as_rows(out, kv_heads),
        )
    pack = _heads_in_a_tile(ctx, call)
    # A descriptor holds a length. So decoding takes none, even at the one length that the tuner times.
    variant = _choose(ctx, call, [out], pack, is_gathered=is_decoding or bool(call.table))
    ctx.flops += _matmul_flops(call) * (call.q.shape[3] + call.v.shape[3])
    if variant.copies_pages:
        call, pack = pages.copied(ctx, call), 1
    q, k, v, sequences = call.q, call.k, call.v, call.sequences
    if variant.specialised:
        return hopper.forward(ctx, call, out, rows, lse, _heads_in_l2(call.lengths[1], k, v) * call.group)
    require(not variant.chunk or (pack == 1 and not call.table), "gathered rows are not read in chunks")

    units = q.shape[0] * q.shape[1] // pack
    programs = units * call.tiles(q.shape[2] * pack, variant.owned)
    busy = units * max(ceil_div(q.shape[2] * pack, variant.owned), sequences.count if sequences else 0)
    queries, keys = call.lengths
    keys = max(keys, _USUAL_LONG_CACHE) if ctx.sizes else keys
    splits = tiles.key_splits(busy, queries, min(keys, _width(call, keys) + queries), ctx.target)
    if not call.options and variant.chunk:
        ctx.why_slower = "fp32 without TF32 needs small tiles"

    parts, part_rows = out, rows
    if splits > 1:
        parts = ctx.empty((splits * q.shape[0], *out.shape[1:]), torch.float32)
        part_rows = ctx.empty((call.planes, *parts.shape[:3]), torch.float32)
    index = tl.int64 if ctx.sizes else ctx.index_type(q, k, v, call.mask, call.table, out, parts, part_rows)
    shared = arguments.shared_by_all(ctx, call, seed, variant, index)
    rows_of = _row_groups(ctx, call, variant, index)
    read_k, read_v = (pages.as_one_sequence(x) if variant.tma and call.table else x for x in (k, v))
    shared |= rows_of(variant.tma and variant.walked, k=read_k, v=None if call.is_latent else read_v)
    listed = arguments.list_tiles(
        ctx, call, shared, ceil_div(q.shape[2], variant.owned), variant.owned, variant.walked
    )
    ctx.launch(
        call.hooks.bind(forward_kernels.attention),
        programs * splits,
        **(growth.at_any_length(shared, growth.Sizes(*ctx.sizes)) if ctx.sizes else shared),
        listed=listed,
        ONE_LOOP=arguments.masks_every_tile(shared, listed),
        GROWING=bool(ctx.sizes),
        **rows_of(variant.tma and pack == 1 and variant.owned, q=q),
        **rows_of(out=parts),
        saved=arguments.statistics(part_rows),
        pages=arguments.pages(call, variant.widens_first),
        descales=arguments.descales(call),
        lse=lse if splits == 1 else None,
        splits=splits if splits > 1 else None,
        swizzle=_heads_in_l2(keys, k, v) * call.group // pack,
        BLOCK_Q=variant.owned,
        BLOCK_K=variant.walked,
        PACK=pack,
    )
    if splits > 1:
        count, height = rows.numel // call.planes, power_of_two(splits, least=8)
        width = power_of_two(v.shape[3], most=_MERGED_TILE // height)
        ctx.launch(
            forward_kernels.attention_merge,
            count * ceil_div(v.shape[3], width),
            warps=warps_for(height * width, 16, ctx.target.warp_size),
            parts=parts,
            part_saved=arguments.statistics(part_rows),
            saved=arguments.statistics(rows),
            out=rows_of(out=out)["out"]._replace(BLOCK=width, TAIL=0),
            lse=lse,
            splits=splits,
            count=count,
            heads=q.shape[1],
            queries=q.shape[2],
            SPLITS=height,
            INDEX=index,
        )


def backward(
    ctx: Context,
    call: Call,
    grad: TensorSpec,
    out: TensorSpec,
    rows: TensorSpec,
    grads: Gradients,
    *,
    seed: TensorSpec | None = None,
    grad_lse: TensorSpec | None = None,
) -> None:
    grad = with_contiguous_rows(ctx, grad)
    call, out = _prepared(ctx, call), with_contiguous_rows(ctx, out)
    q, k, v = call.q, call.k, call.v
    variant = _choose(ctx, call, [grads.k, grads.v], grad=grad)
    ctx.flops += _matmul_flops(call) * (3 * q.shape[3] + 2 * v.shape[3])
    if variant.specialised:
        with _in_shares(ctx, call, variant, grads) as (shares, written):
            return hopper.backward(ctx, call, grad, out, rows, written, grad_lse, shares)
    if call.sequences:  # A longer step would read the next sequence's statistics.
        variant = replace(variant, walked=min(variant.walked, variant.owned))
    side = max(variant.owned, variant.walked)
    padded = (
        call.tiles(q.shape[2], side) + 1 if call.sequences else max(ceil_div(q.shape[2], side), 1)
    ) * side
    stats = ctx.empty((q.shape[0] * q.shape[1] * (1 + call.planes), padded), torch.float32)
    # The sums of a group's shares have at most as many heads as q.
    largest_sums = TensorSpec.dense((*q.shape[:2], k.shape[2], max(k.shape[3], v.shape[3])), torch.float32)
    index = ctx.index_type(grad, q, k, v, call.mask, out, stats, largest_sums, *vars(grads).values())
    shared = arguments.shared_by_all(ctx, call, seed, variant, index)
    rows_of = _row_groups(ctx, call, variant, index)
    owned, walked = (variant.tma and height for height in (variant.owned, variant.walked))
    listed = arguments.list_tiles(ctx, call, shared, padded // variant.owned, variant.owned, variant.walked)
    # Five of these programs share a multiprocessor. Flushing takes a few more registers, and so leaves four.
    is_smallest = q.shape[3] <= 64 and variant.walked <= 32
    ctx.launch(
        call.hooks.bind(backward_kernels.attention_grad_q),
        q.shape[0] * q.shape[1] * padded // variant.owned,
        **(shared | {"flushes": False} if is_smallest else shared),
        **rows_of(owned, q=q, grad=grad),
        **rows_of(walked, k=k, v=v),
        **rows_of(out=out, grad_q=grads.q),
        saved=arguments.statistics(rows),
        grad_lse=grad_lse and contiguous(ctx, grad_lse),
        listed=listed,
        ONE_LOOP=arguments.masks_every_tile(shared, listed)
        or (call.left is not None and not ctx.target.compiles_edge_loops),
        grad_mask=grads.mask,
        grad_slopes=grads.slopes,
        grad_sinks=grads.sinks,
        stats=stats,
        stats_row=padded,
        swizzle=_heads_in_l2(call.lengths[1], k, v) * call.group,
        BLOCK_Q=variant.owned,
        BLOCK_K=variant.walked,
    )
    shared |= rows_of(walked, q=q, grad=grad) | rows_of(owned, k=k, v=v)
    with _in_shares(ctx, call, variant, grads) as (shares, written):
        _launch_by_keys(ctx, call, variant, shared, rows_of, stats, grad, written, shares)


def _launch_by_keys(
    ctx: Context,
    call: Call,
    variant: tiles.AttentionVariant,
    shared: dict[str, Any],
    rows_of: arguments.RowGroups,
    stats: TensorSpec,
    grad: TensorSpec,
    grads: Gradients,
    shares: int,
) -> None:
    (batch, kv_heads, keys, _), (queries, _) = call.k.shape, call.lengths
    key_tiles = ceil_div(keys, variant.owned)
    swizzle = ceil_div(_heads_in_l2(queries, call.q, grad), call.group // shares)
    if _is_triangle(call):
        swizzle = tiles.balanced_swizzle(swizzle, batch * kv_heads * shares, key_tiles, ctx.target)
    written = {"grad_k": grads.k, "grad_v": grads.v}
    # Each stage of a pipeline must start at a multiple of 128 bytes for TMA to fill it.
    copies_stats = variant.tma and variant.walked * stats.dtype.itemsize % 128 == 0
    listed = arguments.list_tiles(ctx, call, shared, key_tiles, variant.walked, variant.owned, by_keys=True)
    for left_out in ({"grad_k": None}, {"grad_v": None}) if variant.apart else ({},):
        ctx.launch(
            call.hooks.bind(backward_kernels.attention_grad_kv),
            batch * kv_heads * shares * call.tiles(keys, variant.owned),
            **shared,
            **rows_of(0, **written | left_out),
            listed=listed,
            stats=ctx.descriptor(stats, (1, variant.walked)) if copies_stats else stats,
            stats_row=None if copies_stats else stats.shape[1],
            shares=shares,
            swizzle=swizzle,
            BLOCK_Q=variant.walked,
            BLOCK_K=variant.owned,
        )


def _is_triangle(call: Call) -> bool:
    """A program's work falls from the first keys to the last, unless a window or packing evens it out."""
    queries, keys = call.lengths
    return call.right is not None and 2 * _width(call, call.keys) > queries and keys > call.k.shape[2] // 2


@contextlib.contextmanager
def _in_shares(
    ctx: Context, call: Call, variant: tiles.AttentionVariant, grads: Gradients
) -> Iterator[tuple[int, Gradients]]:
    """How many programs share a group's heads, and where they write. Their shares are summed at the end."""
    batch, kv_heads, keys, _ = call.k.shape
    programs = batch * kv_heads * ceil_div(keys, variant.owned)
    shares = variant.shares or tiles.group_shares(
        programs, call.group, call.lengths[0], _is_triangle(call), ctx.target
    )
    require(call.group % shares == 0, "the heads of a group do not divide into that many shares")
    if shares == 1:
        yield shares, grads
        return
    of_k, of_v = (
        ctx.empty((batch, kv_heads * shares, *x.shape[2:]), torch.float32) for x in (grads.k, grads.v)
    )
    yield shares, replace(grads, k=of_k, v=of_v)
    _sum_shares(ctx, of_k, grads.k)
    _sum_shares(ctx, of_v, grads.v)


def _sum_shares(ctx: Context, parts: TensorSpec, total: TensorSpec) -> None:
    shares = parts.shape[1] // total.shape[1]
    strides = (parts.strides[0], parts.strides[1] * shares, *parts.strides[2:])
    each = [parts.view(total.shape, strides, share * parts.strides[1]) for share in range(shares)]
    map_elements(ctx, backward_kernels.sum_of_shares(shares), [total], *each)


def _row_groups(
    ctx: Context, call: Call, variant: tiles.AttentionVariant, index: tl.dtype
) -> arguments.RowGroups:
    return arguments.RowGroups(ctx, index, _has_tails(ctx, call) and not variant.chunk, bool(call.sequences))


def _has_tails(ctx: Context, call: Call) -> bool:
    return call.is_latent or not (ctx.target.has_vector_buffer or _is_exact(ctx, call) or call.table)


def _prepared(ctx: Context, call: Call) -> Call:
    """With tensors as the kernels read them, and without the sides of a window that hide nothing."""
    q, k, v = (with_contiguous_rows(ctx, x) for x in (call.q, call.k, call.v))
    vectors = {name: getattr(call, name) for name in ("slopes", "sinks", "q_segments", "k_segments")}
    vectors = {name: x and with_contiguous_rows(ctx, x) for name, x in vectors.items()}
    queries = q.shape[2]
    first, last = (-queries, call.keys) if call.sequences else (call.offset, call.offset + queries - 1)
    left = None if call.left is None or call.left >= last else call.left
    # A causal call stays so at any length, which keeps its kernel and its entry in a tuning table.
    right = None if (call.right or call.offset) and first + (call.right or 0) >= call.keys - 1 else call.right
    left, right = (call.left, call.right) if ctx.sizes else (left, right)
    mask = call.mask and call.mask.expand((*q.shape[:3], k.shape[2]))
    return replace(call, q=q, k=k, v=v, mask=mask, left=left, right=right, **vectors)


def _needs_positions(call: Call) -> bool:
    return bool(call.right is not None or call.dropout_p or set(call.options) - {"softcap"})


def _heads_as_rows(x: TensorSpec, kv_heads: int) -> TensorSpec:
    """When decoding, the heads of a group fill one tile's rows, so their k and v are read once."""
    batch, heads, _, width = x.shape
    group = heads // kv_heads
    return x.view(
        (batch, kv_heads, group, width), (x.strides[0], x.strides[1] * group, x.strides[1], x.strides[3])
    )


def _heads_in_a_tile(ctx: Context, call: Call) -> int:
    """What `_heads_as_rows` does, where no view can. A batch with pages mixes decoding with prompts."""
    few = call.lengths[0] <= tiles.FEW_QUERIES and not (
        call.mask or call.q_segments or call.hooks.given or _is_exact(ctx, call)
    )
    return call.group if few or call.table else 1


def _is_exact(ctx: Context, call: Call) -> bool:
    return call.q.dtype == torch.float32 and ctx.dot_precision(torch.float32) == "ieee"


def _width(call: Call, keys: int) -> int:
    """The most keys that one query sees."""
    return keys if call.left is None or call.right is None else call.left + call.right + 1


def _matmul_flops(call: Call) -> int:
    """Operations for each feature of one matmul with the scores. Packed sequences count as equally long."""
    batch, heads, queries, _ = call.q.shape
    keys, offset = call.keys, call.offset
    if call.sequences:
        batch = call.sequences.count
        queries, keys = queries // batch, call.lengths[1] if call.table else keys // batch
        offset = keys - queries

    def up_to(reach: int) -> int:
        """Scores whose key is at most `reach` past the query's row."""
        ramps = (reach + queries, reach, reach + queries - keys, reach - keys)
        a, b, c, d = (max(n, 0) * (n + 1) // 2 for n in ramps)
        return a - b - c + d

    seen = queries * keys if call.right is None else up_to(offset + call.right)
    return 2 * batch * heads * (seen - (0 if call.left is None else up_to(offset - call.left - 1)))


def skips_many_tiles(call: Call) -> bool:
    """Enough to outweigh a vendor's better kernel. Each query may meet a tile's worth of hidden keys."""
    batch, heads, queries, _ = call.q.shape
    seen = _matmul_flops(call) // 2 + batch * heads * queries * _EDGE_KEYS
    return seen <= _MOST_TILES_KEPT * batch * heads * queries * call.keys


def _heads_in_l2(length: int, *walked: TensorSpec) -> int:
    head_bytes = sum(length * x.shape[3] * x.dtype.itemsize for x in walked)
    return max(1, min(_L2_BYTES // max(head_bytes, 1), walked[0].shape[0] * walked[0].shape[1]))


def _problem(
    ctx: Context,
    call: Call,
    results: list[TensorSpec],
    pack: int = 1,
    grad: TensorSpec | None = None,
    is_gathered: bool = False,
) -> tuple[tiles.Problem, str | None]:
    """Also why the Hopper form cannot take it."""
    q, v = call.q, call.v
    has_tails = _has_tails(ctx, call)
    dim, v_dim = (
        sum(tiles.block_and_tail(x.shape[3])) if has_tails else power_of_two(x.shape[3], SMALLEST_DOT)
        for x in (q, v)
    )
    loaded = [x for x in (q, call.k, v, grad) if x]
    steps = [size for x in loaded for size in (x.shape[3], *x.expand(x.shape).strides[:3])]
    not_specialised = hopper.why_not(ctx, call, [*loaded, *results], is_backward=grad is not None)
    if is_gathered:
        not_specialised = not_specialised or "decoding takes no descriptors"
    problem = tiles.Problem(
        heads=(call.sequences.count if call.sequences else q.shape[0]) * q.shape[1] // pack,
        queries=call.lengths[0] * pack,
        keys=call.lengths[1],
        dim=max(dim, v_dim),
        least_dim=min(dim, v_dim),
        itemsize=q.dtype.itemsize,
        exact=_is_exact(ctx, call),
        causal=call.right is not None,
        extras=bool(call.mask or call.dropout_p or call.changes_scores or call.hooks.given),
        vectorised=all(x.aligned for x in loaded) and all(step % 16 == 0 for step in steps),
        describable=ctx.target.descriptors and not is_gathered and all(map(describable, loaded)),
        backward=grad is not None,
        options=call.options,
        masked=call.mask is not None,
        allows_specialised=not not_specialised,
        described_page=pages.described_size(ctx, call),
    )
    return problem, not_specialised


def _choose(
    ctx: Context,
    call: Call,
    results: list[TensorSpec],
    pack: int = 1,
    grad: TensorSpec | None = None,
    is_gathered: bool = False,
) -> tiles.AttentionVariant:
    problem, not_specialised = _problem(ctx, call, results, pack, grad, is_gathered)
    if pages.may_copy(ctx, call):
        problem = replace(problem, copied=_problem(ctx, pages.copied(ctx.dry_run(), call), results)[0])
    if any(call.config):
        given = {name: value for name, value in zip(tiles.CONFIG_FIELDS, call.config, strict=True) if value}
        largest = tiles.largest_variant(problem, ctx.target)
        return _fitted(ctx, call, replace(largest, **given))  # type: ignore[arg-type]
    ctx.class_suffix += " dropout" * bool(call.dropout_p)
    if problem.allows_specialised and call.group >= tiles.TIMED_GROUP and not call.options:
        ctx.class_suffix += " grouped"
    default = tiles.default_variant(problem, ctx.target)
    if not not_specialised and _prefers_specialised(ctx, call, problem):
        default = tiles.SPECIALISED
    variant = ctx.choose(problem.shape_class, default, lambda: tiles.candidates(problem, ctx.target))
    read = problem.copied if variant.copies_pages else problem
    if read is None:
        raise Decline("these pages are not copied")
    require(read.allows_specialised or not variant.specialised, f"not the Hopper form: {not_specialised}")
    in_one_page = read.described_page and read.described_page % variant.walked == 0
    require(read.describable or in_one_page or not variant.tma, "TMA cannot address the operands")
    require(not variant.widens_first or read.itemsize == 2, "only 16-bit queries widen their cache first")
    require(not (variant.tma and variant.chunk), "chunks are not read through TMA")
    return variant


def _prefers_specialised(ctx: Context, call: Call, problem: tiles.Problem) -> bool:
    """Whoever forces a tile means the kernels that take one."""
    forced = ctx.conditions.forced
    if forced.keys() & (vars(tiles.SPECIALISED).keys() - {"shares"}):
        return bool(forced.get("specialised"))
    return tiles.specialising_pays(problem, call.group, _width(call, call.keys))


def _fitted(ctx: Context, call: Call, variant: tiles.AttentionVariant) -> tiles.AttentionVariant:
    """Refuses a caller's tile that surely does not fit. The compiler has the last word on the rest."""
    features = power_of_two(call.v.shape[3]) + (variant.chunk or power_of_two(call.q.shape[3]))
    needed = max(variant.stages - 1, 1) * variant.walked * features * call.q.dtype.itemsize
    target = ctx.target
    require(
        needed <= target.shared_memory,
        f"config's tile does not fit: it needs at least {needed} bytes of shared memory, "
        f"and {target.name} has {target.shared_memory}",
    )
    return replace(variant, tma=variant.tma and max(variant.owned, variant.walked) <= 256)
