# mypy: allow-untyped-defs, allow-incomplete-defs
"""y = (x - mean) * rstd * weight + bias, along each row of (rows, width). With no `mean`, that is RMSNorm."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flag_gems.runtime.triton_adapter.groups import jit_with_groups
from flag_gems.templates.fp8_kernels import store_fp8_rows
from flag_gems.templates.tile_kernels import load_tile, number, store_tile, tile_mask


class Matrix(NamedTuple):
    base: Any
    row: int | None
    col: int | None


@jit_with_groups
def _load(x: Matrix, row, col, rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    return load_tile(x.base, row, col, rows, width, x.row, x.col, ROWS, BLOCK, INDEX)


@jit_with_groups
def _input(
    x: Matrix, residual: Matrix, row, col, rows, width,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, SUM: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A tile of x, or of x + residual rounded as a separate add would round it."""
    tile = _load(x, row, col, rows, width, ROWS, BLOCK, INDEX)
    if residual.base is not None:
        tile = (tile.to(REAL) + _load(residual, row, col, rows, width, ROWS, BLOCK, INDEX).to(REAL)).to(SUM)
    return tile


@jit_with_groups
def _affine(unit, weight: Matrix, bias: Matrix, col, width, ROUND_TO: tl.constexpr, INDEX: tl.constexpr):
    if ROUND_TO is not None:
        unit = unit.to(ROUND_TO).to(unit.dtype)
    if weight.base is not None:
        unit *= _load(weight, 0, col, None, width, 1, unit.shape[1], INDEX).to(unit.dtype)
    if bias.base is not None:
        unit += _load(bias, 0, col, None, width, 1, unit.shape[1], INDEX).to(unit.dtype)
    return unit


@jit_with_groups(do_not_specialize=["rows", "eps", "first_program"])
def norm(
    x: Matrix, residual: Matrix, weight: Matrix, bias: Matrix, y: Matrix, total: Matrix, mean, rstd,
    fp8, fp8_scales, eps, rows, width, first_program, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    LOOPED: tl.constexpr, ROUND_TO: tl.constexpr, SUM: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows. With a residual, it normalises x + residual, which it may keep in `total`.

    A row wider than BLOCK is LOOPED over twice, and cannot have both a residual and a mean.
    One that fits may also be written to `fp8`.
    """
    row = (first_program + tl.program_id(0)).to(INDEX) * ROWS
    if LOOPED:
        if mean is None:
            squares = tl.zeros((ROWS, BLOCK), REAL)
            for col in range(0, width, BLOCK):
                part = _input(x, residual, row, col, rows, width, ROWS, BLOCK, SUM, REAL, INDEX).to(REAL)
                squares += part * part
            spread = tl.sum(squares, 1)
        else:
            counts, means, squares = lane_moments(
                x.base, 1, row, 0, rows, width, 0, x.row, x.col, ROWS, BLOCK, REAL, INDEX
            )
            _, centre, spread = merged(counts, means, squares)
        scale = tl.rsqrt(spread / width + number(eps, REAL))
        # Backwards, so that the blocks read last, which the L2 cache still holds, are read again first.
        blocks = tl.cdiv(width, BLOCK)
        for done in range(blocks):
            col = (blocks - 1 - done) * BLOCK
            tile = _input(x, residual, row, col, rows, width, ROWS, BLOCK, SUM, REAL, INDEX)
            apart = tile.to(REAL) if mean is None else tile.to(REAL) - centre[:, None]
            result = _affine(apart * scale[:, None], weight, bias, col, width, ROUND_TO, INDEX)
            store_tile(y.base, result, row, col, rows, width, y.row, y.col, INDEX)
            if total.base is not None:
                store_tile(total.base, tile, row, col, rows, width, total.row, total.col, INDEX)
    else:
        tile = _input(x, residual, row, 0, rows, width, ROWS, BLOCK, SUM, REAL, INDEX)
        if total.base is not None:
            store_tile(total.base, tile, row, 0, rows, width, total.row, total.col, INDEX)
        apart = tile.to(REAL)
        if mean is not None:
            centre = tl.sum(apart, 1) / width
            apart = tl.where(tile_mask(row, 0, None, width, ROWS, BLOCK), apart - centre[:, None], 0.0)
        scale = tl.rsqrt(tl.sum(apart * apart, 1) / width + number(eps, REAL))
        result = _affine(apart * scale[:, None], weight, bias, 0, width, ROUND_TO, INDEX)
        store_tile(y.base, result, row, 0, rows, width, y.row, y.col, INDEX)
        if fp8 is not None:
            store_fp8_rows(fp8, fp8_scales, result.to(y.base.dtype.element_ty), row, rows, width, INDEX)
    own = row + tl.arange(0, ROWS)
    if mean is not None:
        tl.store(mean + own, centre.to(mean.dtype.element_ty), own < rows)
    tl.store(rstd + own, scale.to(rstd.dtype.element_ty), own < rows)


@triton.jit
def _per_row(values, own, rows, REAL: tl.constexpr):
    return tl.load(values + own, own < rows, other=0).to(REAL)[:, None]


@jit_with_groups(do_not_specialize=["rows", "shares"])
def norm_backward(
    grad: Matrix, grad_total: Matrix, x: Matrix, weight: Matrix, mean, rstd, shifts, slopes,
    grad_x, fp8, fp8_scales, weight_partials, bias_partials, rows, width, shares,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """grad_x = rstd * (g - mean(g) - unit * mean(g * unit)) + grad_total, where g = grad * weight.

    A program owns one block of columns in every `shares`th tile of rows, and leaves its share of each
    parameter's gradient in a row of the partials. For wider rows, the two means are `shifts` and `slopes`.
    RMSNorm has no mean(g). Whole rows of grad_x may also be written to `fp8`.
    """
    share = tl.program_id(0) % shares
    col = tl.program_id(0) // shares * BLOCK
    if weight.base is not None:
        weights = _load(weight, 0, col, None, width, 1, BLOCK, INDEX)
    each = 1 / tl.cast(width, REAL)
    grad_weight = tl.zeros((ROWS, BLOCK), REAL)
    grad_bias = tl.zeros((ROWS, BLOCK), REAL)
    for row in tl.range(share * ROWS, rows, shares * ROWS, num_stages=STAGES):
        own = row + tl.arange(0, ROWS)
        scale = _per_row(rstd, own, rows, REAL)
        g = _load(grad, row, col, rows, width, ROWS, BLOCK, INDEX).to(REAL)
        unit = _load(x, row, col, rows, width, ROWS, BLOCK, INDEX).to(REAL)
        if mean is not None:
            unit -= _per_row(mean, own, rows, REAL)
        unit *= scale
        if weight_partials is not None:
            grad_weight += g * unit
        if bias_partials is not None:
            grad_bias += g
        if grad_x is not None:
            if weight.base is not None:
                g *= weights.to(REAL)
            if slopes is None:
                slope = tl.sum(g * unit, 1)[:, None] * each
            else:
                slope = _per_row(slopes, own, rows, REAL)
            if mean is not None:
                g -= tl.sum(g, 1)[:, None] * each if shifts is None else _per_row(shifts, own, rows, REAL)
            result = (g - unit * slope) * scale
            if grad_total.base is not None:
                result += _load(grad_total, row, col, rows, width, ROWS, BLOCK, INDEX).to(REAL)
            store_tile(grad_x, result, row, col, rows, width, width, 1, INDEX)
            if fp8 is not None:
                if mean is not None:  # It leaves values past the end of a row.
                    result = tl.where(tile_mask(row, 0, None, width, ROWS, BLOCK), result, 0.0)
                store_fp8_rows(fp8, fp8_scales, result.to(grad_x.dtype.element_ty), row, rows, width, INDEX)
    if weight_partials is not None:
        store_tile(weight_partials, tl.sum(grad_weight, 0)[None, :], share, col, None, width, width, 1, INDEX)
    if bias_partials is not None:
        store_tile(bias_partials, tl.sum(grad_bias, 0)[None, :], share, col, None, width, width, 1, INDEX)


@jit_with_groups
def _load_row(x: Matrix, row, col, width):
    return tl.load(x.base + row * x.row + col, col < width, other=0).to(tl.float32)


@jit_with_groups(do_not_specialize=["rows", "shares"])
def rms_norm_backward_lean(
    grad: Matrix, grad_total: Matrix, x: Matrix, weight: Matrix, rstd, grad_x, weight_partials,
    rows, width, shares, BLOCK: tl.constexpr, STAGES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """`norm_backward` of RMSNorm, for dense rows that fill three quarters of a multiprocessor's registers.

    g, unit and the weight's gradient take those. The weight has no room, so each row reads it again.
    """
    share, col = tl.program_id(0).to(INDEX), tl.arange(0, BLOCK)
    grad_weight = tl.zeros((BLOCK,), tl.float32)
    for row in tl.range(share, rows, shares, num_stages=STAGES):
        scale = tl.load(rstd + row)
        g = _load_row(grad, row, col, width)
        unit = _load_row(x, row, col, width) * scale
        grad_weight += g * unit
        if weight.base is not None:
            g *= _load_row(weight, 0, col, width)
        result = (g - unit * (tl.sum(g * unit) / width)) * scale
        if grad_total.base is not None:
            result += _load_row(grad_total, row, col, width)
        tl.store(grad_x + row * width + col, result.to(grad_x.dtype.element_ty), col < width)
    if weight_partials is not None:
        tl.store(weight_partials + share * width + col, grad_weight, col < width)


@jit_with_groups(do_not_specialize=["rows", "first_program"])
def rms_norm_slopes(
    grad: Matrix, x: Matrix, weight: Matrix, rstd, slopes, rows, width, first_program,
    BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """mean(g * unit) of one row that `norm_backward` cannot hold whole."""
    row = (first_program + tl.program_id(0)).to(INDEX)
    products = tl.zeros((1, BLOCK), tl.float32)
    for col in range(0, width, BLOCK):
        g = _load(grad, row, col, None, width, 1, BLOCK, INDEX).to(tl.float32)
        if weight.base is not None:
            g *= _load(weight, 0, col, None, width, 1, BLOCK, INDEX).to(tl.float32)
        products += g * _load(x, row, col, None, width, 1, BLOCK, INDEX).to(tl.float32)
    tl.store(slopes + row + tl.arange(0, 1), tl.sum(products, 1) * tl.load(rstd + row) / width)


@triton.jit(do_not_specialize=["rows", "first_program"])
def sum_columns(
    x, out, rows, width, first_program, ROWS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr
):
    """A program sums BLOCK columns of a contiguous matrix, in a fixed order."""
    col = (first_program + tl.program_id(0)) * BLOCK
    sums = tl.zeros((ROWS, BLOCK), x.dtype.element_ty)
    for row in range(0, rows, ROWS):
        sums += load_tile(x, row, col, rows, width, width, 1, ROWS, BLOCK, INDEX)
    store_tile(out, tl.sum(sums, 0)[None, :], 0, col, None, width, 0, 1, INDEX)


# Mean and variance in one pass. No sum of raw squares is formed, so a large mean costs no precision.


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
