# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="misc"
"""Copies a paged cache's keys and values into packed sequences."""

import triton.language as tl

from flag_gems.ops.attention.kernels import SEARCHED, Pages, clamp
from flag_gems.ops.attention.row_kernels import Rows, gather_rows, store_rows
from flag_gems.ops.attention.sequence_kernels import find_pages
from flag_gems.runtime.triton_adapter.groups import jit_with_groups


@jit_with_groups(do_not_specialize=["heads", "keys", "first_program", "pages_total", "pages_table_row"])
def copy_pages(
    k: Rows, v: Rows, packed_k: Rows, packed_v: Rows, starts, pages: Pages, heads, keys, first_program,
    ROWS: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows of one head of a sequence, which has at most `keys`. It fills `starts`."""
    program, tiles = first_program + tl.program_id(0), tl.cdiv(keys, ROWS)
    sequence, col, head = program // heads // tiles, program // heads % tiles * ROWS, program % heads
    first = 0
    for searched in range(0, sequence, SEARCHED):
        earlier = searched + tl.arange(0, SEARCHED)
        lengths = tl.load(pages.k_lengths + earlier, earlier < sequence, other=0)
        first += tl.sum(clamp(lengths, 0, keys).to(tl.int32))
    length = clamp(tl.load(pages.k_lengths + sequence), 0, keys).to(tl.int32)
    if program % (heads * tiles) == 0:
        tl.store(starts, 0, sequence == 0)
        tl.store(starts + sequence + 1, first + length)
    pages.table += sequence.to(tl.int64) * pages.table_row
    page, slot, held = find_pages(pages, col + tl.arange(0, ROWS), length)
    key, _ = gather_rows(k, page, head, slot, held)
    value, _ = gather_rows(v, page, head, slot, held)
    store_rows(packed_k, key, None, 0, head, first + col, first + length)
    store_rows(packed_v, value, None, 0, head, first + col, first + length)
