"""The launches of a valid call's forward and backward passes."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton.language as tl

from flag_gems.ops.attention import backward_kernels, forward_kernels, kernels, tile_list_kernels, tiles
from flag_gems.ops.attention.call import Call
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec, describable
from flag_gems.templates.mapping import contiguous, with_contiguous_rows
from flag_gems.templates.sizes import SMALLEST_DOT, ceil_div, power_of_two

_BAND_BYTES = 16 * 2**20
"""How much k and v the heads that run together may hold: a share of any recent L2 cache."""
_FEW_QUERIES = 16
_EDGE_KEYS, _MOST_TILES_KEPT = 128, 2 / 3
_LARGEST_QUICK_CAP = 128
"""The quick tanh is off by a few steps of fp32 at 1, and the cap multiplies that."""


@dataclass(frozen=True)
class Gradients:
    """Where backward writes. The last three are not summed: a term for each score, or for each query."""

    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    mask: TensorSpec | None = None
    slopes: TensorSpec | None = None
    sinks: TensorSpec | None = None


def forward(
    ctx: Context,
    call: Call,
    out: TensorSpec,
    rows: TensorSpec,
    *,
    seed: TensorSpec | None = None,
    lse: TensorSpec | None = None,
) -> None:
    call = _prepared(ctx, call)
    if call.q.shape[2] == 1 and not _needs_positions(call):
        kv_heads = call.k.shape[1]
        mask = call.mask and _heads_as_rows(call.mask, kv_heads)
        call, out = (
            replace(call, q=_heads_as_rows(call.q, kv_heads), mask=mask),
            _heads_as_rows(out, kv_heads),
        )
    q, k, v, sequences = call.q, call.k, call.v, call.sequences
    pack = _heads_in_a_tile(ctx, call)
    variant = _choose(ctx, call, pack=pack)
    require(not variant.chunk or (pack == 1 and not call.table), "gathered rows are not read in chunks")

    units = q.shape[0] * q.shape[1] // pack
    programs = units * _tiles(call, q.shape[2] * pack, variant.owned)
    busy = units * max(ceil_div(q.shape[2] * pack, variant.owned), sequences.count if sequences else 0)
    queries, keys = call.lengths
    splits = tiles.key_splits(busy, queries, min(keys, _width(call) + queries), ctx.target)
    if not call.options and busy * splits < ctx.target.processors // 2 and keys > 4 * queries:
        ctx.why_slower = "few queries on many keys leave most of the chip idle"
    if not call.options and variant.chunk:
        ctx.why_slower = "fp32 without TF32 needs small tiles"
    ctx.flops += _products(call) * (q.shape[3] + v.shape[3])

    parts, part_rows = out, rows
    if splits > 1:
        parts = ctx.empty((splits * q.shape[0], *out.shape[1:]), torch.float32)
        part_rows = ctx.empty((call.planes, *parts.shape[:3]), torch.float32)
    index = ctx.index_type(q, k, v, call.mask, call.table, out, parts, part_rows)
    shared = _shared(ctx, call, seed, variant, index)
    listed = _list_tiles(
        ctx, call, shared, ceil_div(q.shape[2], variant.owned), variant.owned, variant.walked
    )
    ctx.launch(
        call.hooks.bind(forward_kernels.attention),
        programs * splits,
        **shared,
        listed=listed,
        ONE_LOOP=_masks_every_tile(shared, listed),
        **_rows(ctx, index, variant.tma and pack == 1 and variant.owned, q=q),
        **_rows(ctx, index, variant.tma and variant.walked, k=k, v=v),
        **_rows(ctx, index, out=parts),
        saved=_statistics(part_rows),
        pages=_pages(call),
        lse=lse if splits == 1 else None,
        splits=splits if splits > 1 else None,
        band=_band(keys, k, v) * call.group // pack,
        BLOCK_Q=variant.owned,
        BLOCK_K=variant.walked,
        PACK=pack,
    )
    if splits > 1:
        count = rows.numel // call.planes
        ctx.launch(
            forward_kernels.attention_merge,
            count,
            parts=parts,
            part_saved=_statistics(part_rows),
            saved=_statistics(rows),
            out=_rows(ctx, index, out=out)["out"]._replace(BLOCK_DIM=power_of_two(v.shape[3])),
            lse=lse,
            splits=splits,
            count=count,
            heads=q.shape[1],
            queries=q.shape[2],
            SPLITS=power_of_two(splits, least=8),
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
    variant = _choose(ctx, call, grad=grad)
    ctx.flops += _products(call) * (3 * q.shape[3] + 2 * v.shape[3])
    side = max(variant.owned, variant.walked)
    padded = max(ceil_div(q.shape[2], side), 1) * side
    stats = ctx.empty((q.shape[0] * q.shape[1] * (1 + call.planes), padded), torch.float32)
    index = ctx.index_type(grad, q, k, v, call.mask, out, stats, *vars(grads).values())
    shared = _shared(ctx, call, seed, variant, index)
    owned, walked = (variant.tma and height for height in (variant.owned, variant.walked))
    queries, keys = call.lengths
    listed = _list_tiles(ctx, call, shared, padded // variant.owned, variant.owned, variant.walked)
    ctx.launch(
        call.hooks.bind(backward_kernels.attention_grad_q),
        q.shape[0] * q.shape[1] * _tiles(call, q.shape[2] if call.sequences else padded, variant.owned),
        **shared,
        **_rows(ctx, index, owned, q=q, grad=grad),
        **_rows(ctx, index, walked, k=k, v=v),
        **_rows(ctx, index, out=out, grad_q=grads.q),
        saved=_statistics(rows),
        grad_lse=grad_lse and contiguous(ctx, grad_lse),
        listed=listed,
        ONE_LOOP=_masks_every_tile(shared, listed)
        or (call.left is not None and not ctx.target.compiles_edge_loops),
        grad_mask=grads.mask,
        grad_slopes=grads.slopes,
        grad_sinks=grads.sinks,
        stats=stats,
        stats_row=padded,
        band=_band(keys, k, v) * call.group,
        BLOCK_Q=variant.owned,
        BLOCK_K=variant.walked,
    )
    # Each stage of a pipeline must start at a multiple of 128 bytes for TMA to fill it.
    copies_stats = variant.tma and variant.walked * stats.dtype.itemsize % 128 == 0
    key_tiles = ceil_div(k.shape[2], variant.owned)
    listed = _list_tiles(ctx, call, shared, key_tiles, variant.walked, variant.owned, by_keys=True)
    ctx.launch(
        call.hooks.bind(backward_kernels.attention_grad_kv),
        k.shape[0] * k.shape[1] * _tiles(call, k.shape[2], variant.owned),
        **shared,
        **_rows(ctx, index, walked, q=q, grad=grad),
        **_rows(ctx, index, owned, k=k, v=v),
        **_rows(ctx, index, grad_k=grads.k, grad_v=grads.v),
        listed=listed,
        stats=ctx.descriptor(stats, (1, variant.walked)) if copies_stats else stats,
        stats_row=None if copies_stats else padded,
        band=ceil_div(_band(queries, q, grad), call.group),
        BLOCK_Q=variant.walked,
        BLOCK_K=variant.owned,
    )


def _list_tiles(
    ctx: Context,
    call: Call,
    shared: dict[str, Any],
    tiles: int,
    block_q: int,
    block_k: int,
    by_keys: bool = False,
) -> Any:
    """Launches what finds the tiles that a boolean mask or segments leave, unless that would not pay."""
    mask, (batch, heads, queries, _) = shared["mask"], call.q.shape
    mask = mask if mask.base and mask.base.dtype == torch.bool else kernels.Mask()
    is_small = queries <= _FEW_QUERIES or (queries <= block_q and call.keys <= block_k)
    # An additive mask must be read in every tile, and Ascend's compiler takes no address from a loaded value.
    if (
        mask != shared["mask"]
        or not (mask.base or call.q_segments)
        or is_small
        or ctx.target.has_vector_buffer
    ):
        return kernels.TileList()
    group = call.group if by_keys and mask.head else 1
    walked = ceil_div(queries, block_q) if by_keys else ceil_div(call.keys, block_k)
    shape = (
        batch if mask.batch or call.q_segments else 1,
        heads // group if mask.head else 1,
        tiles,
        2 * walked + 4,
    )
    table = ctx.empty(shape, torch.int32)
    of_batch, of_head, _, _ = table.expand(shape).strides
    listed = kernels.TileList(table, of_batch, of_head, shape[3])
    ctx.launch(
        tile_list_kernels.list_tiles,
        math.prod(shape[:3]),
        **{name: shared[name] for name in ("mask", "segments", "window", "queries", "keys")},
        warps=8,
        listed=listed,
        heads=shape[1],
        group=group,
        tiles=tiles,
        BLOCK_Q=block_q,
        BLOCK_K=block_k,
        BY_KEYS=by_keys,
        INDEX=ctx.index_type(table, mask.base, call.q_segments, call.k_segments),
    )
    return listed


def _masks_every_tile(shared: dict[str, Any], listed: Any) -> bool:
    return bool(shared["mask"].base or shared["segments"].q) and not listed.base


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
    few = call.lengths[0] <= _FEW_QUERIES and not (
        call.mask or call.q_segments or call.hooks.given or _is_exact(ctx, call)
    )
    return call.group if few or call.table else 1


def _is_exact(ctx: Context, call: Call) -> bool:
    return call.q.dtype == torch.float32 and ctx.dot_precision(torch.float32) == "ieee"


def _tiles(call: Call, rows: int, block: int) -> int:
    """As `kernels.count_tiles`."""
    return rows // block + call.sequences.count + 2 if call.sequences else ceil_div(rows, block)


def _width(call: Call) -> int:
    """The most keys that one query sees."""
    return call.keys if call.left is None or call.right is None else call.left + call.right + 1


def _products(call: Call) -> int:
    """Operations for each feature of one product with the scores. Packed sequences count as equally long."""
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
    seen = _products(call) // 2 + batch * heads * queries * _EDGE_KEYS
    return seen <= _MOST_TILES_KEPT * batch * heads * queries * call.keys


def _band(length: int, *walked: TensorSpec) -> int:
    head_bytes = sum(length * x.shape[3] * x.dtype.itemsize for x in walked)
    return max(1, min(_BAND_BYTES // max(head_bytes, 1), walked[0].shape[0] * walked[0].shape[1]))


def _choose(
    ctx: Context, call: Call, pack: int = 1, grad: TensorSpec | None = None
) -> tiles.AttentionVariant:
    q, v = call.q, call.v
    loaded = [x for x in (q, call.k, v, grad) if x]
    steps = [size for x in loaded for size in (x.shape[3], *x.expand(x.shape).strides[:3])]
    problem = tiles.Problem(
        heads=(call.sequences.count if call.sequences else q.shape[0]) * q.shape[1] // pack,
        queries=call.lengths[0] * pack,
        keys=call.lengths[1],
        dim=power_of_two(max(q.shape[3], v.shape[3]), SMALLEST_DOT),
        itemsize=q.dtype.itemsize,
        exact=_is_exact(ctx, call),
        causal=call.right is not None,
        extras=bool(call.mask or call.dropout_p or call.changes_scores or call.hooks.given),
        vectorised=all(x.aligned for x in loaded) and all(step % 16 == 0 for step in steps),
        # TMA would read on into the next sequence, whose values may not be finite.
        describable=ctx.target.descriptors and not call.sequences and all(map(describable, loaded)),
        backward=grad is not None,
        options=call.options,
    )
    default = tiles.default_variant(problem, ctx.target)
    if any(call.config):
        given = {name: value for name, value in zip(tiles.CONFIG_FIELDS, call.config, strict=True) if value}
        return _fitted(ctx, call, replace(default, **given))  # type: ignore[arg-type]
    variant = ctx.choose(problem.shape_class, default, lambda: tiles.candidates(problem, ctx.target))
    require(problem.describable or not variant.tma, "TMA cannot address the operands")
    require(not (variant.tma and variant.chunk), "chunks are not read through TMA")
    return variant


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


def _rows(ctx: Context, index: tl.dtype, tma_height: int = 0, **tensors: TensorSpec) -> dict[str, Any]:
    """With a height, as descriptors of tiles that tall."""

    def group(x: TensorSpec) -> Any:
        block = power_of_two(x.shape[3], SMALLEST_DOT)
        if tma_height:
            return kernels.Rows(
                ctx.descriptor(x, (1, 1, tma_height, block)), None, None, None, x.shape[3], block, index
            )
        batch, head, row, _ = x.expand(x.shape).strides
        return kernels.Rows(x, batch, head, row, x.shape[3], block, index)

    return {name: group(x) for name, x in tensors.items()}


def _statistics(rows: TensorSpec) -> Any:
    count = rows.numel // rows.shape[0]
    peaks = rows.view((count,), (1,), count) if rows.shape[0] > 1 else None
    return kernels.Statistics(rows.view((count,), (1,)), peaks)


def _pages(call: Call) -> Any:
    if not (call.sequences and (table := call.table)):
        return kernels.Pages()
    total, _, size, _ = call.k.shape
    return kernels.Pages(table, table.expand(table.shape).strides[0], call.sequences.k_lengths, total, size)


def _shared(
    ctx: Context, call: Call, seed: TensorSpec | None, variant: tiles.AttentionVariant, index: tl.dtype
) -> dict[str, Any]:
    """The arguments that all three kernels take."""
    q, mask, hooks, packed = call.q, call.mask, call.hooks, call.sequences
    ids: list[Any] = [
        y for x in (call.q_segments, call.k_segments) if x for y in (x, x.expand(x.shape).strides[0])
    ]
    slopes = call.slopes and call.slopes.expand((1, *call.slopes.shape)[-2:])
    return {
        "warps": variant.warps,
        "stages": variant.stages,
        # Contracted, a large score less its own rounded value is not 0, and its exponential may overflow.
        "contracts": False,
        "sinks": call.sinks,
        "mask": kernels.Mask(mask, *mask.expand(mask.shape).strides)
        if mask and mask.numel
        else kernels.Mask(),
        "segments": kernels.Segments(*ids),
        "scoring": kernels.Scoring(
            scale=float(call.scale),
            softcap=call.softcap and float(call.softcap),
            slopes=slopes,
            slopes_batch=slopes.strides[0] if slopes else None,
            NATURAL=call.planes > 1,
            QUICK_CAP=q.dtype != torch.float32 and (call.softcap or 0) <= _LARGEST_QUICK_CAP,
            SCORE_MOD=hooks.score_mod is not None,
            MASK_MOD=hooks.mask_mod is not None,
            PROB_MOD=hooks.prob_mod is not None,
        ),
        "dropout": kernels.Dropout(seed if call.dropout_p else None, call.dropout_threshold, call.keep_scale),
        "window": kernels.Window(call.offset or None, call.right or None, call.left, call.right is not None),
        "packing": kernels.Packing(packed.q_starts, packed.k_starts, packed.count)
        if packed
        else kernels.Packing(),
        "batches": q.shape[0],
        "heads": q.shape[1],
        "group": call.group,
        "queries": q.shape[2],
        "keys": call.keys,
        "CHUNK": variant.chunk or None,
        # Three TF32 products are as exact as one in fp32, and are what PyTorch's own fused kernel uses.
        "PRECISION": ctx.dot_precision(q.dtype, exact="tf32x3"),
        "INDEX": index,
    }
