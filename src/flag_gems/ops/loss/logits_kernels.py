# mypy: allow-untyped-defs, allow-incomplete-defs
"""Each row's log-sum-exp, taken while a matmul's tile is still on the chip."""

import triton
import triton.language as tl

from flag_gems.templates.row_kernels import finite_peak, quick_exp


@triton.jit
def keep_sums(tile, _up, row, col, m, n, parts, logits, _2, _3, _4, _5, _6, _7, INDEX: tl.constexpr):
    """A `finish` hook. `parts` is (tiles of a row, 2, m): a maximum, and a sum of exp(logit - maximum)."""
    # Masked first: if the sums themselves are rounded to fp16, ptxas waits after every matmul.
    tile = tl.where(tl.arange(0, tile.shape[1])[None, :] < n - col, tile, float("-inf"))
    rounded = tile.to(logits.dtype.element_ty)  # The gradient's pass will read these.
    z, peak = rounded.to(tl.float32), tl.max(tile, 1).to(rounded.dtype).to(tl.float32)
    rows = row + tl.arange(0, tile.shape[0])
    place = parts + tl.cast(col // tile.shape[1], INDEX) * (2 * m) + rows
    tl.store(place, peak, rows < m)
    tl.store(place + m, tl.sum(quick_exp(z - finite_peak(peak)[:, None]), 1), rows < m)
    return rounded


@triton.jit(do_not_specialize=["tiles", "first_program"])
def merge_sums(
    parts, log_sums, m, tiles, first_program, ROWS: tl.constexpr, TILES: tl.constexpr, INDEX: tl.constexpr
):
    """Writes each row's log-sum-exp, and then what rounding took from it."""
    rows = (first_program + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    for first in range(0, tiles, TILES):
        tile = (first + tl.arange(0, TILES)).to(INDEX)[:, None]
        place, inside = parts + tile * (2 * m) + rows[None, :], (tile < tiles) & (rows < m)[None, :]
        peaks = tl.load(place, inside, other=float("-inf"))
        higher = tl.maximum(peak, tl.max(peaks, 0))
        shift = finite_peak(higher)
        sums = tl.load(place + m, inside, other=0) * quick_exp(peaks - shift[None, :])
        peak, total = higher, total * quick_exp(peak - shift) + tl.sum(sums, 0)
    logarithm = peak + tl.log(total)
    tl.store(log_sums + rows, logarithm, rows < m)
    tl.store(log_sums + m + rows, peak - logarithm + tl.log(total), rows < m)
