# mypy: allow-untyped-defs, allow-incomplete-defs
"""y = x * rstd * weight, where rstd = 1 / sqrt(mean(x * x) + eps) along each row of (rows, width)."""

import triton
import triton.language as tl

from flag_gems.ops.tile.kernels import load_tile, store_tile


@triton.jit
def _weights(weight, col, width, weight_col, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    return load_tile(weight, 0, col, None, width, 0, weight_col, 1, BLOCK, INDEX).to(tl.float32)


@triton.jit
def _input(
    x, residual, row, col, rows, width, x_row, x_col, residual_row, residual_col,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A tile of x, or of x + residual rounded as a separate add would round it."""
    tile = load_tile(x, row, col, rows, width, x_row, x_col, ROWS, BLOCK, INDEX)
    if residual is not None:
        other = load_tile(residual, row, col, rows, width, residual_row, residual_col, ROWS, BLOCK, INDEX)
        tile = (tile.to(tl.float32) + other.to(tl.float32)).to(x.dtype.element_ty)
    return tile


@triton.jit
def _scaled(tile, scale, weight, col, width, weight_col, ROUND_FIRST: tl.constexpr, INDEX: tl.constexpr):
    result = tile.to(tl.float32) * scale[:, None]
    if ROUND_FIRST:
        result = result.to(tile.dtype).to(tl.float32)
    if weight is not None:
        result *= _weights(weight, col, width, weight_col, tile.shape[1], INDEX)
    return result


@triton.jit(do_not_specialize=["rows", "first_program"])
def rms_norm(
    x, residual, weight, y, total, rstd, eps, rows, width, first_program,
    x_row, x_col, residual_row, residual_col, weight_col, y_row, y_col, total_row, total_col,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, LOOPED: tl.constexpr, ROUND_FIRST: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows. With a residual, it normalises x + residual and stores that sum in `total`.

    A row wider than BLOCK is LOOPED over twice; the second pass mostly hits the L2 cache.
    """
    row = (first_program + tl.program_id(0)).to(INDEX) * ROWS
    if LOOPED:
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        for col in range(0, width, BLOCK):
            part = _input(
                x, residual, row, col, rows, width, x_row, x_col, residual_row, residual_col, ROWS, BLOCK,
                INDEX,
            )  # fmt: skip
            squares += part.to(tl.float32) * part.to(tl.float32)
        scale = tl.rsqrt(tl.sum(squares, 1) / width + eps)
        # Backwards, so that the blocks read last are read again first.
        blocks = tl.cdiv(width, BLOCK)
        for done in range(blocks):
            col = (blocks - 1 - done) * BLOCK
            part = _input(
                x, residual, row, col, rows, width, x_row, x_col, residual_row, residual_col, ROWS, BLOCK,
                INDEX,
            )  # fmt: skip
            result = _scaled(part, scale, weight, col, width, weight_col, ROUND_FIRST, INDEX)
            store_tile(y, result, row, col, rows, width, y_row, y_col, INDEX)
            if residual is not None:
                store_tile(total, part, row, col, rows, width, total_row, total_col, INDEX)
    else:
        tile = _input(
            x, residual, row, 0, rows, width, x_row, x_col, residual_row, residual_col, ROWS, BLOCK, INDEX,
        )  # fmt: skip
        if residual is not None:
            store_tile(total, tile, row, 0, rows, width, total_row, total_col, INDEX)
        scale = tl.rsqrt(tl.sum(tile.to(tl.float32) * tile.to(tl.float32), 1) / width + eps)
        result = _scaled(tile, scale, weight, 0, width, weight_col, ROUND_FIRST, INDEX)
        store_tile(y, result, row, 0, rows, width, y_row, y_col, INDEX)
    own = row + tl.arange(0, ROWS)
    tl.store(rstd + own, scale, own < rows)


@triton.jit(do_not_specialize=["rows", "first_program"])
def rms_norm_projection(
    grad, x, weight, projection, rows, width, first_program, grad_row, grad_col, x_row, x_col, weight_col,
    BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """sum(grad * weight * x) of one row, for rows that `rms_norm_backward` cannot hold whole."""
    row = (first_program + tl.program_id(0)).to(INDEX)
    products = tl.zeros((1, BLOCK), tl.float32)
    for col in range(0, width, BLOCK):
        g = load_tile(grad, row, col, None, width, grad_row, grad_col, 1, BLOCK, INDEX).to(tl.float32)
        if weight is not None:
            g *= _weights(weight, col, width, weight_col, BLOCK, INDEX)
        products += g * load_tile(x, row, col, None, width, x_row, x_col, 1, BLOCK, INDEX).to(tl.float32)
    tl.store(projection + row + tl.arange(0, 1), tl.sum(products, 1))


@triton.jit(do_not_specialize=["rows", "shares"])
def rms_norm_backward(
    grad, grad_total, x, weight, rstd, projection, grad_x, partials, rows, width, shares,
    grad_row, grad_col, grad_total_row, grad_total_col, x_row, x_col, weight_col,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """grad_x = rstd * (g - x * rstd^2 * mean(g * x)) + grad_total, where g = grad * weight.

    A program owns one block of columns in every `shares`th tile of rows, and leaves its share of the
    weight's gradient in a row of `partials`.
    """
    share = tl.program_id(0) % shares
    col = tl.program_id(0) // shares * BLOCK
    if weight is not None:
        weights = _weights(weight, col, width, weight_col, BLOCK, INDEX)
    grad_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for row in tl.range(share * ROWS, rows, shares * ROWS, num_stages=STAGES):
        own = row + tl.arange(0, ROWS)
        scale = tl.load(rstd + own, own < rows, other=0)[:, None]
        g = load_tile(grad, row, col, rows, width, grad_row, grad_col, ROWS, BLOCK, INDEX).to(tl.float32)
        unit = load_tile(x, row, col, rows, width, x_row, x_col, ROWS, BLOCK, INDEX).to(tl.float32) * scale
        if partials is not None:
            grad_weight += g * unit
        if weight is not None:
            g *= weights
        if projection is None:
            along = tl.sum(g * unit, 1)[:, None]
        else:
            along = tl.load(projection + own, own < rows, other=0)[:, None] * scale
        result = (g - unit * (along * (1.0 / width))) * scale
        if grad_total is not None:
            direct = load_tile(
                grad_total, row, col, rows, width, grad_total_row, grad_total_col, ROWS, BLOCK, INDEX,
            )  # fmt: skip
            result += direct.to(tl.float32)
        store_tile(grad_x, result, row, col, rows, width, width, 1, INDEX)
    if partials is not None:
        store_tile(partials, tl.sum(grad_weight, 0)[None, :], share, col, None, width, width, 1, INDEX)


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
