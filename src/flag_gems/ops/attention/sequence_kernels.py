# mypy: allow-untyped-defs, allow-incomplete-defs
"""Finding a packed sequence's rows, and a paged one's blocks. No value in a table causes a stray access.

The rows before the first sequence count as sequence -1, and those after the last as one more. Neither meets
any row of the other side, so their results and gradients are zeros.
"""

import triton
import triton.language as tl

from flag_gems.ops.attention.range_kernels import clamp

_SEARCHED = tl.constexpr(256)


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
    for searched in range(0, sequences + 1, _SEARCHED):
        index = searched + tl.arange(0, _SEARCHED)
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


@triton.jit
def find_pages(table, cols, keys, pages, PAGE: tl.constexpr):
    """The page that holds each key, its place there, and whether there is such a key and such a page."""
    page = tl.load(table + cols // PAGE, cols < keys, other=0)
    return page, cols % PAGE, (cols < keys) & ((page >= 0) & (page < pages))
