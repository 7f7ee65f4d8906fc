# mypy: allow-untyped-defs, allow-incomplete-defs
"""Finding a packed sequence's rows, and a paged one's blocks. No value in a table causes a stray access.

The rows before the first sequence count as sequence -1, and those after the last as one more. Neither meets
any row of the other side, so their results and gradients are zeros.
"""

import triton
import triton.language as tl

from flag_gems.ops.attention.kernels import (
    SEARCHED,
    Pages,
    clamp,
)
from flag_gems.runtime.triton_adapter.groups import jit_with_groups
from flag_gems.templates.tile_kernels import checked_span

SPAN_FIELDS = tl.constexpr(6)


@triton.jit
def count_tiles(rows, sequences, BLOCK: tl.constexpr):
    """Packed sequences get a spare tile each, so that the count does not depend on their lengths."""
    return tl.cdiv(rows, BLOCK) if sequences is None else rows // BLOCK + sequences + 2


@triton.jit
def _span(starts, sequence, sequences, total):
    first = clamp(tl.load(starts + tl.maximum(sequence, 0)), 0, total).to(tl.int32)
    end = clamp(tl.load(starts + tl.minimum(sequence + 1, sequences)), 0, total).to(tl.int32)
    first = tl.where(sequence < 0, 0, first)
    return first, tl.maximum(tl.where(sequence < sequences, end, total) - first, 0)


@triton.jit
def find_sequence(starts, tile, sequences, total, PACK: tl.constexpr, BLOCK: tl.constexpr):
    """The sequence that a tile belongs to, its first row and its length, and the tile's place in it."""
    sequence = -1
    for searched in range(0, sequences + 1, SEARCHED):
        index = searched + tl.arange(0, SEARCHED)
        firsts = clamp(tl.load(starts + index, index <= sequences, other=0), 0, total).to(tl.int32)
        sequence += tl.sum(((firsts * PACK // BLOCK + index < tile) & (index <= sequences)).to(tl.int32))
    first, length = _span(starts, sequence, sequences, total)
    return sequence, first, length, tl.maximum(tile - (first * PACK // BLOCK + sequence + 1), 0)


@triton.jit
def other_side(starts, lengths, sequence, sequences, total, wanted):
    """The first row and the count of the rows that a sequence's tile meets; none unless it is `wanted`."""
    real = clamp(sequence, 0, sequences - 1)
    if starts is None:
        first = 0
        length = clamp(tl.load(lengths + real), 0, total).to(tl.int32)
    else:
        first, length = _span(starts, real, sequences, total)
    return real, first, tl.where(wanted & (real == sequence), length, 0)


@triton.jit(do_not_specialize=["total", "other_total", "sequences"])
def list_spans(spans, starts, total, other_starts, other_total, sequences, BLOCK: tl.constexpr):
    """For kernels whose warps cannot search together. A program writes, of one tile: its first row within its
    sequence, that sequence, and the first row and the length of the tile's own side and then of the other."""
    sequence, first, length, tile = find_sequence(starts, tl.program_id(0), sequences, total, 1, BLOCK)
    wanted = tile * BLOCK < length
    sequence, other_first, others = other_side(other_starts, None, sequence, sequences, other_total, wanted)
    spans += tl.program_id(0) * SPAN_FIELDS
    tl.store(spans, tile * BLOCK)
    tl.store(spans + 1, sequence)
    tl.store(spans + 2, first)
    tl.store(spans + 3, length)
    tl.store(spans + 4, other_first)
    tl.store(spans + 5, others)


@triton.jit(do_not_specialize=["sequences", "queries", "keys", "pages", "left", "first_program"])
def check_sequences(
    q_starts, k_starts, k_lengths, table, sequences, queries, keys, pages, left, width, table_row,
    first_program, PAGE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Reports what the attention kernels clamp. An assertion there would serialise their matmuls.

    A program owns ROWS sequences and, if there is a table, COLS of its columns.
    """
    program = first_program + tl.program_id(0)
    row_tiles = tl.cdiv(sequences, ROWS)
    sequence = program % row_tiles * ROWS + tl.arange(0, ROWS)
    live = sequence < sequences
    query_count, rises = checked_span(q_starts + sequence, live, queries)
    tl.device_assert(rises, "cu_seqlens_q must rise from 0 to at most the number of queries")
    if table is None:
        _, rises = checked_span(k_starts + sequence, live, keys)
        tl.device_assert(rises, "cu_seqlens_k must rise from 0 to at most the number of keys")
    else:
        length = tl.load(k_lengths + sequence, live & (query_count > 0), other=0)
        tl.device_assert((length >= 0) & (length <= keys), "a sequence's keys do not fit its block_table")
        column = program // row_tiles * COLS + tl.arange(0, COLS)[None, :]
        read = column * PAGE < clamp(length, 0, keys)[:, None]
        if left is not None:  # Pages behind the window may have been given up.
            read = read & ((column + 1) * PAGE > (length - query_count - left)[:, None])
        # In runs of 16, which the compiler can load whole.
        runs = (column // 16 * 16 * PAGE < length[:, None]) & (column < width)
        page = tl.load(table + sequence.to(tl.int64)[:, None] * table_row + column, runs, other=0)
        held = (page >= 0) & (page < pages)
        tl.device_assert(held | (read == 0), "block_table names a block outside the cache")


@jit_with_groups
def find_pages(pages: Pages, cols, keys):
    """The page that holds each key, its place there, and whether there is such a key and such a page."""
    page = tl.load(pages.table + cols // pages.SIZE, cols < keys, other=0)
    return page, cols % pages.SIZE, (cols < keys) & ((page >= 0) & (page < pages.total))


@jit_with_groups
def find_rows(pages: Pages, col, keys, ROWS: tl.constexpr):
    """Where a tile that lies in one page starts and ends, counting the rows of all pages. It may be empty."""
    page, slot, held = find_pages(pages, col, keys)
    first = tl.where(held, page, 0).to(tl.int32) * pages.SIZE + slot
    return first, first + tl.where(held, tl.minimum(keys - col, ROWS), 0)
