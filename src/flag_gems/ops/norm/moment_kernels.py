# mypy: allow-untyped-defs, allow-incomplete-defs
"""Mean and variance in one pass. No sum of raw squares is formed, so a large mean costs no precision."""

import triton
import triton.language as tl

from flag_gems.ops.tile.kernels import load_tile, tile_mask


@triton.jit
def lane_moments(
    x, samples, row, first, rows, end, x_sample, x_row, x_col,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Count, mean and sum of squared deviations of what each lane sees, in columns `first` to `end`.

    This is Welford's update. The ragged block comes last, so all the lanes that take a step share its count.
    """
    means = tl.zeros((ROWS, BLOCK), REAL)
    squares = tl.zeros((ROWS, BLOCK), REAL)
    steps = 0
    for col in range(first, end, BLOCK):
        inside = tile_mask(row, col, rows, end, ROWS, BLOCK)
        for sample in range(samples):
            source = x + tl.cast(sample, INDEX) * x_sample
            tile = load_tile(source, row, col, rows, end, x_row, x_col, ROWS, BLOCK, INDEX).to(REAL)
            steps += 1
            delta = tl.where(inside, tile - means, 0.0)
            means += delta * (1 / tl.cast(steps, REAL))
            squares += delta * (tile - means)
    visits = (end - first + (BLOCK - 1) - tl.arange(0, BLOCK)) // BLOCK
    return tl.broadcast_to((visits.to(REAL) * samples)[None, :], (ROWS, BLOCK)), means, squares


@triton.jit
def merged(counts, means, squares):
    """The count, mean and sum of squared deviations of each row's parts taken together."""
    count = tl.sum(counts, 1)
    mean = tl.sum(counts * means, 1) / count
    apart = tl.where(counts > 0, means - mean[:, None], 0.0)
    return count, mean, tl.sum(squares + counts * apart * apart, 1)
