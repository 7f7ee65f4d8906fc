# mypy: allow-untyped-defs, allow-incomplete-defs
"""Finding, loading and storing a tile."""

import triton
import triton.language as tl


@triton.jit
def grouped_tile(index, rows, cols, group):
    """The (row, col) of the `index`th tile, when bands of `group` rows are walked column by column.

    Programs that run together then share both their rows and their columns in the L2 cache.
    """
    band = index // (group * cols)
    within = index - band * group * cols
    height = tl.minimum(rows - band * group, group)
    col = within // height
    return band * group + within - col * height, col


@triton.jit
def tile_pointers(
    x, row, col, row_stride, col_stride, ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr
):
    # The corner is one scalar; the offsets from it are the same for every tile and leave the loop.
    corner = x + tl.cast(row, INDEX) * row_stride + tl.cast(col, INDEX) * col_stride
    down = tl.arange(0, ROWS).to(INDEX)[:, None] * row_stride
    across = tl.arange(0, COLS).to(INDEX)[None, :] * col_stride
    return corner + (down + across)


@triton.jit
def tile_mask(row, col, rows, cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Which elements lie inside a `rows` by `cols` matrix. A bound of None is known to hold."""
    if rows is None:
        inside = tl.arange(0, COLS)[None, :] < cols - col
    elif cols is None:
        inside = tl.arange(0, ROWS)[:, None] < rows - row
    else:
        inside = (tl.arange(0, ROWS)[:, None] < rows - row) & (tl.arange(0, COLS)[None, :] < cols - col)
    return inside


@triton.jit
def load_tile(
    x, row, col, rows, cols, row_stride, col_stride,
    ROWS: tl.constexpr, COLS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The tile whose corner is (row, col), with zeros outside the matrix."""
    pointers = tile_pointers(x, row, col, row_stride, col_stride, ROWS, COLS, INDEX)
    if (rows is None) and (cols is None):
        tile = tl.load(pointers)
    else:
        tile = tl.load(pointers, tile_mask(row, col, rows, cols, ROWS, COLS), other=0)
    return tile


@triton.jit
def store_tile(x, tile, row, col, rows, cols, row_stride, col_stride, INDEX: tl.constexpr):
    pointers = tile_pointers(x, row, col, row_stride, col_stride, tile.shape[0], tile.shape[1], INDEX)
    inside = tile_mask(row, col, rows, cols, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile.to(x.dtype.element_ty), inside)
