# mypy: allow-untyped-defs, allow-incomplete-defs
"""Moving and multiplying the rows of a head.

A block's sides are powers of two. So that a head of 96 costs no more than 96 features, its rows are a pair of
tiles: a block of 64 and a *tail* of 32. With no tail the second tile is never read, and compiles to nothing.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flag_gems.runtime.triton_adapter.groups import jit_with_groups
from flag_gems.templates.gemm_kernels import dot
from flag_gems.templates.tile_kernels import RAGGED, load_tile, store_tile


class Rows(NamedTuple):
    """A tensor of (batch, head, row, DIM) and its strides, or TMA descriptors of its block and its tail."""

    base: Any
    tail: Any
    batch: Any
    head: Any
    row: int | None
    DIM: tl.constexpr
    BLOCK: tl.constexpr
    TAIL: tl.constexpr
    IS_RAGGED: tl.constexpr
    INDEX: tl.constexpr


@jit_with_groups
def head_start(x: Rows, batch, head):
    return x.base + tl.cast(batch, x.INDEX) * x.batch + tl.cast(head, x.INDEX) * x.head


@jit_with_groups
def _load(
    x: Rows, descriptor, batch, head, row, end,
    ROWS: tl.constexpr, FIRST: tl.constexpr, COLS: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    if x.IS_RAGGED:
        tile = descriptor.load([RAGGED, end, head, row - end + RAGGED, FIRST]).reshape(ROWS, COLS)
    elif x.row is None:
        tile = descriptor.load([batch, head, row, FIRST]).reshape(ROWS, COLS)
    else:
        WIDTH: tl.constexpr = x.DIM if x.DIM < FIRST + COLS else None
        start = head_start(x, batch, head)
        tile = load_tile(start, row, FIRST, end if EDGE else None, WIDTH, x.row, 1, ROWS, COLS, x.INDEX)
    return tile


@jit_with_groups
def load_rows(x: Rows, batch, head, row, end, ROWS: tl.constexpr, EDGE: tl.constexpr):
    """ROWS rows, with zeros past the head's features and from row `end` on. Only an EDGE tile gets there."""
    tile = _load(x, x.base, batch, head, row, end, ROWS, 0, x.BLOCK, EDGE)
    tail = _load(x, x.tail, batch, head, row, end, ROWS, x.BLOCK, x.TAIL, EDGE) if x.TAIL else tile
    return tile, tail


@jit_with_groups
def store_rows(x: Rows, tile, tail, batch, head, row, end):
    start = head_start(x, batch, head)
    store_tile(start, tile, row, 0, end, x.DIM if x.DIM < x.BLOCK else None, x.row, 1, x.INDEX)
    if x.TAIL:
        store_tile(start, tail, row, x.BLOCK, end, x.DIM, x.row, 1, x.INDEX)


@jit_with_groups
def _row_pointers(x: Rows, batch, head, rows, inside, FIRST: tl.constexpr, COLS: tl.constexpr):
    offsets = tl.cast(batch, x.INDEX) * x.batch + tl.cast(head, x.INDEX) * x.head + rows.to(x.INDEX) * x.row
    features = FIRST + tl.arange(0, COLS)[None, :]
    return x.base + (offsets[:, None] + features), inside[:, None] & (features < x.DIM)


@jit_with_groups
def gather_rows(x: Rows, batch, head, rows, inside):
    """As `load_rows`, where each row may have a batch and a head of its own."""
    pointers, wanted = _row_pointers(x, batch, head, rows, inside, 0, x.BLOCK)
    tile = tl.load(pointers, wanted, other=0.0)
    if x.TAIL:
        tail_pointers, tail_wanted = _row_pointers(x, batch, head, rows, inside, x.BLOCK, x.TAIL)
        tail = tl.load(tail_pointers, tail_wanted, other=0.0)
    else:
        tail = tile
    return tile, tail


@triton.jit
def widened(tile, DTYPE: tl.constexpr, FIRST: tl.constexpr):
    """A cache's rows in q's dtype. FIRST widens them as they were loaded, before a matmul lays them out.

    Triton otherwise lays out the FP8 bytes, which a matmul of few rows then reads one at a time.
    """
    if FIRST:
        if DTYPE == tl.bfloat16:
            tile = tile.to(tl.float32)  # The direct way takes one slow instruction for each element.
        bits = tile.to(DTYPE).to(tl.int16, bitcast=True)
        # This compiles to nothing, but no layout is moved across a reduction.
        tile = tl.xor_sum(tl.join(bits, tl.zeros_like(bits)), 2).to(DTYPE, bitcast=True)
    return tile.to(DTYPE)


@jit_with_groups
def scatter_rows(x: Rows, tile, tail, batch, head, rows, inside):
    pointers, wanted = _row_pointers(x, batch, head, rows, inside, 0, x.BLOCK)
    tl.store(pointers, tile.to(x.base.dtype.element_ty), wanted)
    if x.TAIL:
        tail_pointers, tail_wanted = _row_pointers(x, batch, head, rows, inside, x.BLOCK, x.TAIL)
        tl.store(tail_pointers, tail.to(x.base.dtype.element_ty), tail_wanted)


@jit_with_groups
def zero_rows(x: Rows, ROWS: tl.constexpr):
    return tl.zeros((ROWS, x.BLOCK), tl.float32), tl.zeros((ROWS, x.TAIL if x.TAIL else 1), tl.float32)


@triton.jit
def dot_rows(x, x_tail, y, y_tail, TAIL: tl.constexpr, PRECISION: tl.constexpr):
    """x @ y^T."""
    acc = dot(x, tl.trans(y), None, PRECISION)
    return dot(x_tail, tl.trans(y_tail), acc, PRECISION) if TAIL else acc


@triton.jit
def add_weighted(acc, acc_tail, weights, x, x_tail, TAIL: tl.constexpr, PRECISION: tl.constexpr):
    """acc + weights @ x."""
    rounded = weights.to(x.dtype)
    acc = dot(rounded, x, acc, PRECISION)
    if TAIL:
        acc_tail = dot(rounded, x_tail, acc_tail, PRECISION)
    return acc, acc_tail


@jit_with_groups
def dot_in_chunks(
    batch, x: Rows, x_own_head, x_first, x_end, y: Rows, y_own_head, y_first, y_end,
    X_ROWS: tl.constexpr, Y_ROWS: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Rows of a head of x times rows of a head of y, reading CHUNK features of both at a time.

    It reads the rows that a program owns again at every step, where holding them would spill.
    """
    x_start = head_start(x, batch, x_own_head)
    y_start = head_start(y, batch, y_own_head)
    WIDTH: tl.constexpr = x.DIM if x.DIM % CHUNK else None
    acc = tl.zeros((X_ROWS, Y_ROWS), tl.float32)
    for col in range(0, x.DIM, CHUNK):
        a = load_tile(x_start, x_first, col, x_end, WIDTH, x.row, 1, X_ROWS, CHUNK, x.INDEX)
        b = load_tile(y_start, y_first, col, y_end, WIDTH, y.row, 1, Y_ROWS, CHUNK, y.INDEX)
        acc = dot(a, tl.trans(b), acc, PRECISION)
    return acc
