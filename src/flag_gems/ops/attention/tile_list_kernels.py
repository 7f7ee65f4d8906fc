# mypy: allow-untyped-defs, allow-incomplete-defs
"""Skipping the tiles that a mask or segments empty.

A row of a TileList has two counts and then the tiles' first positions: those that hide nothing run down
from its middle, and the others up from there.
"""

import triton
import triton.language as tl

from flag_gems.ops.attention.kernels import (
    SEARCHED,
    UNSPECIALISED,
    Mask,
    Segments,
    TileList,
    Window,
    visible,
)
from flag_gems.runtime.triton_adapter.groups import jit_with_groups
from flag_gems.templates.tile_kernels import load_tile


@triton.jit
def segment_ids(ids, ids_batch, batch, places, length, INDEX: tl.constexpr):
    return tl.load(ids + tl.cast(batch, INDEX) * ids_batch + places, places < length, other=-1)


@jit_with_groups
def listed_tiles(listed: TileList, batch, head, tile, INDEX: tl.constexpr):
    """Where the positions start, how many of those tiles hide nothing, and how many there are."""
    row = listed.base + tl.cast(batch, INDEX) * listed.batch + tl.cast(head, INDEX) * listed.head
    row += tl.cast(tile, INDEX) * listed.tile
    whole = tl.load(row)
    return row + (listed.tile // 2 + 1 - whole), whole, whole + tl.load(row + 1)


@triton.jit
def _span_of_segments(own, others, others_batch, batch, begin, end, INDEX: tl.constexpr):
    """Narrows a range to the positions whose segment lies between the least and the largest of `own`."""
    least, most = tl.min(tl.where(own < 0, 2**30, own)), tl.max(own)
    first = end
    last = begin
    for searched in range(begin, end, SEARCHED * 4):
        places = searched + tl.arange(0, SEARCHED * 4)
        ids = segment_ids(others, others_batch, batch, places, end, INDEX)
        near = (ids >= least) & (ids <= most)
        first = tl.minimum(first, tl.min(tl.where(near, places, end)))
        last = tl.maximum(last, tl.max(tl.where(near, places + 1, 0)))
    return first, last


@jit_with_groups(do_not_specialize=[*UNSPECIALISED, "tiles", "group"])
def list_tiles(
    listed: TileList, mask: Mask, segments: Segments, window: Window,
    heads, group, tiles, queries, keys, first_program,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BY_KEYS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program lists what one tile of queries, or BY_KEYS of keys, sees in any of `group` heads."""
    program = first_program + tl.program_id(0)
    batch, head, tile = program // tiles // heads, program // tiles % heads, program % tiles
    OWNED: tl.constexpr = BLOCK_K if BY_KEYS else BLOCK_Q
    WALKED: tl.constexpr = BLOCK_Q if BY_KEYS else BLOCK_K
    own = tile * OWNED
    shift = 0 if window.offset is None else window.offset
    ahead = 0 if window.right is None else window.right
    begin = tl.cast(0, tl.int32)
    end = tl.cast(queries if BY_KEYS else keys, tl.int32)
    if window.CAUSAL:
        if BY_KEYS:
            begin = tl.maximum(own - shift - ahead, 0)
        else:
            end = tl.minimum(own + OWNED + shift + ahead, end)
    if window.left is not None:
        if BY_KEYS:
            end = tl.minimum(own + OWNED - shift + window.left, end)
        else:
            begin = tl.maximum(own + shift - window.left, 0)
    if segments.q is not None:
        if BY_KEYS:
            ids = segment_ids(segments.k, segments.k_batch, batch, own + tl.arange(0, OWNED), keys, INDEX)
            begin, end = _span_of_segments(ids, segments.q, segments.q_batch, batch, begin, end, INDEX)
        else:
            ids = segment_ids(segments.q, segments.q_batch, batch, own + tl.arange(0, OWNED), queries, INDEX)
            begin, end = _span_of_segments(ids, segments.k, segments.k_batch, batch, begin, end, INDEX)

    counts = listed.base + program.to(INDEX) * listed.tile
    middle = counts + (listed.tile // 2 + 1)
    whole = 0
    edges = 0
    for at in range(begin // WALKED * WALKED, end, WALKED):
        row, col = at if BY_KEYS else own, own if BY_KEYS else at
        rows = row + tl.arange(0, BLOCK_Q)
        inside = (rows < queries)[:, None]
        seen = visible(rows + shift, col, keys, ahead, window.left, BLOCK_K, window.CAUSAL) & inside
        if segments.q is not None:
            q_ids = segment_ids(segments.q, segments.q_batch, batch, rows, queries, INDEX)
            k_ids = segment_ids(segments.k, segments.k_batch, batch, col + tl.arange(0, BLOCK_K), keys, INDEX)
            seen = seen & same_segment(q_ids[:, None], k_ids[None, :])
        count = 0
        for member in range(group):
            allowed = seen
            if mask.base is not None:
                start = (
                    mask.base + batch.to(INDEX) * mask.batch + (head * group + member).to(INDEX) * mask.head
                )
                bits = load_tile(start, row, col, queries, keys, mask.row, mask.col, BLOCK_Q, BLOCK_K, INDEX)
                allowed = seen & (bits != 0)
            count += tl.sum(allowed.to(tl.int32))
        is_whole = count == group * tl.minimum(queries - row, BLOCK_Q) * BLOCK_K
        tl.store(middle + tl.where(is_whole, -1 - whole, edges), at, count > 0)
        whole += ((count > 0) & is_whole).to(tl.int32)
        edges += ((count > 0) & (is_whole == 0)).to(tl.int32)
    tl.store(middle + edges, 0)  # For a loop that must take one step.
    tl.store(counts, whole)
    tl.store(counts + 1, edges)


@triton.jit
def same_segment(q_ids, k_ids):
    return (q_ids == k_ids) & (q_ids >= 0)
