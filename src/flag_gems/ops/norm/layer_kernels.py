# mypy: allow-untyped-defs, allow-incomplete-defs
"""y = (x - mean) * rstd * weight + bias, where rstd = 1 / sqrt(variance + eps), along each row."""

import triton
import triton.language as tl

from flag_gems.ops.norm.moment_kernels import lane_moments, merged
from flag_gems.ops.tile.kernels import load_tile, number, store_tile, tile_mask


@triton.jit
def _affine(unit, weight, bias, col, width, weight_col, bias_col, INDEX: tl.constexpr):
    if weight is not None:
        unit *= load_tile(weight, 0, col, None, width, 0, weight_col, 1, unit.shape[1], INDEX).to(unit.dtype)
    if bias is not None:
        unit += load_tile(bias, 0, col, None, width, 0, bias_col, 1, unit.shape[1], INDEX).to(unit.dtype)
    return unit


@triton.jit
def normalised(x, mean, rstd, weight, bias):
    """One element, for rows so few and so wide that many programs share each."""
    unit = (x - mean) * rstd
    if weight is not None:
        unit *= weight
    if bias is not None:
        unit += bias
    return unit


@triton.jit
def added(x, residual):
    return x + residual


@triton.jit(do_not_specialize=["rows", "eps", "first_program"])
def layer_norm(
    x, residual, weight, bias, y, total, mean, rstd, eps, rows, width, first_program,
    x_row, x_col, residual_row, residual_col, weight_col, bias_col,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, LOOPED: tl.constexpr, SUM: tl.constexpr, REAL: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows. With a residual, it normalises x + residual, which it may keep in `total`.

    A row wider than BLOCK, which cannot have a residual, is LOOPED over twice.
    """
    row = (first_program + tl.program_id(0)).to(INDEX) * ROWS
    if LOOPED:
        counts, means, squares = lane_moments(
            x, 1, row, 0, rows, width, 0, x_row, x_col, ROWS, BLOCK, REAL, INDEX
        )
        _, centre, spread = merged(counts, means, squares)
        scale = tl.rsqrt(spread / width + number(eps, REAL))
        # Backwards, so that the blocks read last, which the L2 cache still holds, are read again first.
        blocks = tl.cdiv(width, BLOCK)
        for done in range(blocks):
            col = (blocks - 1 - done) * BLOCK
            part = load_tile(x, row, col, rows, width, x_row, x_col, ROWS, BLOCK, INDEX).to(REAL)
            part = (part - centre[:, None]) * scale[:, None]
            part = _affine(part, weight, bias, col, width, weight_col, bias_col, INDEX)
            store_tile(y, part, row, col, rows, width, width, 1, INDEX)
    else:
        tile = load_tile(x, row, 0, rows, width, x_row, x_col, ROWS, BLOCK, INDEX).to(REAL)
        if residual is not None:
            tile += load_tile(
                residual, row, 0, rows, width, residual_row, residual_col, ROWS, BLOCK, INDEX
            ).to(REAL)
            tile = tile.to(SUM).to(REAL)  # Rounded as a separate add would round it.
            if total is not None:
                store_tile(total, tile, row, 0, rows, width, width, 1, INDEX)
        centre = tl.sum(tile, 1) / width
        tile = tl.where(tile_mask(row, 0, None, width, ROWS, BLOCK), tile - centre[:, None], 0.0)
        scale = tl.rsqrt(tl.sum(tile * tile, 1) / width + number(eps, REAL))
        result = _affine(tile * scale[:, None], weight, bias, 0, width, weight_col, bias_col, INDEX)
        store_tile(y, result, row, 0, rows, width, width, 1, INDEX)
    own = row + tl.arange(0, ROWS)
    tl.store(mean + own, centre.to(mean.dtype.element_ty), own < rows)
    tl.store(rstd + own, scale.to(rstd.dtype.element_ty), own < rows)


@triton.jit
def _per_row(values, own, rows, REAL: tl.constexpr):
    return tl.load(values + own, own < rows, other=0).to(REAL)[:, None]


@triton.jit(do_not_specialize=["rows", "shares"])
def layer_norm_backward(
    grad, grad_total, x, weight, mean, rstd, shifts, slopes, grad_x, weight_partials, bias_partials,
    rows, width, shares, grad_row, grad_col, grad_total_row, grad_total_col, x_row, x_col, weight_col,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """grad_x = rstd * (g - mean(g) - unit * mean(g * unit)) + grad_total, where g = grad * weight.

    A program owns one block of columns in every `shares`th tile of rows, and leaves its share of each
    parameter's gradient in a row of the partials. For wider rows, the two means are `shifts` and `slopes`.
    """
    share = tl.program_id(0) % shares
    col = tl.program_id(0) // shares * BLOCK
    if weight is not None:
        weights = load_tile(weight, 0, col, None, width, 0, weight_col, 1, BLOCK, INDEX)
    each = 1 / tl.cast(width, REAL)
    grad_weight = tl.zeros((ROWS, BLOCK), REAL)
    grad_bias = tl.zeros((ROWS, BLOCK), REAL)
    for row in tl.range(share * ROWS, rows, shares * ROWS, num_stages=STAGES):
        own = row + tl.arange(0, ROWS)
        scale = _per_row(rstd, own, rows, REAL)
        g = load_tile(grad, row, col, rows, width, grad_row, grad_col, ROWS, BLOCK, INDEX).to(REAL)
        unit = load_tile(x, row, col, rows, width, x_row, x_col, ROWS, BLOCK, INDEX).to(REAL)
        unit = (unit - _per_row(mean, own, rows, REAL)) * scale
        if weight_partials is not None:
            grad_weight += g * unit
        if bias_partials is not None:
            grad_bias += g
        if grad_x is not None:
            if weight is not None:
                g *= weights.to(REAL)
            if shifts is None:
                shift = tl.sum(g, 1)[:, None] * each
                slope = tl.sum(g * unit, 1)[:, None] * each
            else:
                shift = _per_row(shifts, own, rows, REAL)
                slope = _per_row(slopes, own, rows, REAL)
            result = (g - shift - unit * slope) * scale
            if grad_total is not None:
                result += load_tile(
                    grad_total, row, col, rows, width, grad_total_row, grad_total_col, ROWS, BLOCK, INDEX,
                ).to(REAL)  # fmt: skip
            store_tile(grad_x, result, row, col, rows, width, width, 1, INDEX)
    if weight_partials is not None:
        store_tile(weight_partials, tl.sum(grad_weight, 0)[None, :], share, col, None, width, width, 1, INDEX)
    if bias_partials is not None:
        store_tile(bias_partials, tl.sum(grad_bias, 0)[None, :], share, col, None, width, width, 1, INDEX)
