# mypy: allow-untyped-defs, allow-incomplete-defs
"""Norms of (samples, channels, width) that take three steps: sum the parts, merge them, and apply the result.

A program owns ROWS channels, `batch` samples and `span` columns. One statistic covers `members` channels of
one sample, or with `pooled` of all samples, and the partial sums that belong to it lie side by side.
"""

import triton
import triton.language as tl

from flag_gems.ops.norm.kernels import lane_moments, merged
from flag_gems.templates.tile_kernels import load_tile, number, store_tile


@triton.jit
def _share(program, samples, channels, width, batch, span, ROWS: tl.constexpr):
    """This program's first sample and their count, first channel, and first column and their end."""
    tiles, spans = tl.cdiv(channels, ROWS), tl.cdiv(width, span)
    sample = program // tiles // spans * batch
    first = program // tiles % spans * span
    end = first + tl.minimum(span, width - first)
    return sample, tl.minimum(batch, samples - sample), program % tiles * ROWS, first, end


@triton.jit
def _statistic(sample, channel, channels, members, POOLED: tl.constexpr):
    return channel if POOLED else (sample * channels + channel) // members


@triton.jit
def _slot(sample, channel, first, channels, width, batch, span, parts, POOLED: tl.constexpr):
    """Where a program's sums go. A channel has `parts` of them in each of its statistics."""
    if POOLED:
        slot = channel * parts + sample // batch * tl.cdiv(width, span)
    else:
        slot = (sample * channels + channel) * parts
    return slot + first // span


@triton.jit
def _column(values, index, live, REAL: tl.constexpr):
    return tl.load(values + index, live, other=0).to(REAL)[:, None]


@triton.jit
def _put(values, index, result, live):
    if values is not None:
        tl.store(values + index, result.to(values.dtype.element_ty), live)


@triton.jit(do_not_specialize=["samples", "batch", "parts", "first_program"])
def channel_moments(
    x, counts, means, squares, samples, channels, width, batch, span, parts, first_program,
    x_sample, x_row, x_col,
    POOLED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    program = (first_program + tl.program_id(0)).to(INDEX)
    sample, taken, row, first, end = _share(program, samples, channels, width, batch, span, ROWS)
    lane_counts, lane_means, lane_squares = lane_moments(
        x + sample * x_sample, taken, row, first, channels, end, x_sample, x_row, x_col,
        ROWS, BLOCK, REAL, INDEX,
    )  # fmt: skip
    count, mean, spread = merged(lane_counts, lane_means, lane_squares)
    channel = row + tl.arange(0, ROWS)
    slot = _slot(sample, channel, first, channels, width, batch, span, parts, POOLED)
    tl.store(counts + slot, count, channel < channels)
    tl.store(means + slot, mean, channel < channels)
    tl.store(squares + slot, spread, channel < channels)


@triton.jit
def _blend(running, own, live, value, momentum):
    old = tl.load(running + own, live).to(value.dtype)
    _put(running, own, momentum * value + (1 - momentum) * old, live)


@triton.jit(do_not_specialize=["rows", "eps", "momentum", "first_program"])
def merge_moments(
    counts, means, squares, mean, rstd, saved_mean, saved_rstd, running_mean, running_var, eps, momentum,
    rows, entries, first_program, running_mean_row, running_var_row,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """From (rows, entries) of partial moments to each row's mean and rstd; `saved_*` are narrower copies."""
    row = (first_program + tl.program_id(0)).to(INDEX) * ROWS
    lane_counts = tl.zeros((ROWS, BLOCK), REAL)
    lane_means = tl.zeros((ROWS, BLOCK), REAL)
    lane_squares = tl.zeros((ROWS, BLOCK), REAL)
    for col in range(0, entries, BLOCK):
        more = load_tile(counts, row, col, rows, entries, entries, 1, ROWS, BLOCK, INDEX)
        delta = load_tile(means, row, col, rows, entries, entries, 1, ROWS, BLOCK, INDEX) - lane_means
        step = delta * (more / tl.maximum(lane_counts + more, 1.0))
        lane_squares += load_tile(squares, row, col, rows, entries, entries, 1, ROWS, BLOCK, INDEX)
        lane_squares += step * lane_counts * delta
        lane_means += step
        lane_counts += more
    count, centre, spread = merged(lane_counts, lane_means, lane_squares)
    scale = tl.rsqrt(spread / count + number(eps, REAL))
    own = row + tl.arange(0, ROWS)
    _put(mean, own, centre, own < rows)
    _put(rstd, own, scale, own < rows)
    _put(saved_mean, own, centre, own < rows)
    _put(saved_rstd, own, scale, own < rows)
    if running_mean is not None:
        _blend(running_mean, own * running_mean_row, own < rows, centre, number(momentum, REAL))
        _blend(running_var, own * running_var_row, own < rows, spread / (count - 1), number(momentum, REAL))


@triton.jit
def running_statistics(mean, variance, eps):
    return mean, tl.rsqrt(variance + eps)


@triton.jit(do_not_specialize=["samples", "batch", "members", "first_program"])
def channel_norm(
    x, weight, bias, mean, rstd, y, samples, channels, width, batch, span, members, first_program,
    x_sample, x_row, x_col, y_sample, y_row, y_col,
    POOLED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """y = (x - mean) * rstd * weight + bias. Programs go backwards, to meet what the L2 cache still holds."""
    programs = tl.cast(tl.cdiv(channels, ROWS), INDEX) * tl.cdiv(width, span) * tl.cdiv(samples, batch)
    program = programs - 1 - (first_program + tl.program_id(0))
    sample, taken, row, first, end = _share(program, samples, channels, width, batch, span, ROWS)
    channel = row + tl.arange(0, ROWS)
    live = channel < channels
    statistic = _statistic(sample, channel, channels, members, POOLED)
    centre, scale = _column(mean, statistic, live, REAL), _column(rstd, statistic, live, REAL)
    if weight is not None:
        scale *= _column(weight, channel, live, REAL)
    if bias is not None:
        offset = _column(bias, channel, live, REAL)
    for col in range(first, end, BLOCK):
        for step in range(taken):
            at = sample + step
            tile = load_tile(x + at * x_sample, row, col, channels, end, x_row, x_col, ROWS, BLOCK, INDEX)
            result = (tile.to(REAL) - centre) * scale
            if bias is not None:
                result += offset
            store_tile(y + at * y_sample, result, row, col, channels, end, y_row, y_col, INDEX)


@triton.jit(do_not_specialize=["samples", "batch", "parts", "members", "first_program"])
def channel_products(
    grad, x, column_weight, mean, rstd, sums, products, samples, channels, width, batch, span, parts, members,
    first_program, grad_sample, grad_row, grad_col, x_sample, x_row, x_col,
    POOLED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Partial sums of g and of g * (x - mean) * rstd, where g is grad, times LayerNorm's `column_weight`."""
    program = (first_program + tl.program_id(0)).to(INDEX)
    sample, taken, row, first, end = _share(program, samples, channels, width, batch, span, ROWS)
    channel = row + tl.arange(0, ROWS)
    live = channel < channels
    statistic = _statistic(sample, channel, channels, members, POOLED)
    centre = _column(mean, statistic, live, REAL)
    lane_sums = tl.zeros((ROWS, BLOCK), REAL)
    lane_products = tl.zeros((ROWS, BLOCK), REAL)
    for col in range(first, end, BLOCK):
        for step in range(taken):
            at = sample + step
            g = load_tile(
                grad + at * grad_sample, row, col, channels, end, grad_row, grad_col, ROWS, BLOCK, INDEX
            )
            tile = load_tile(x + at * x_sample, row, col, channels, end, x_row, x_col, ROWS, BLOCK, INDEX)
            term = g.to(REAL)
            if column_weight is not None:
                term *= load_tile(column_weight, 0, col, None, end, 0, 1, 1, BLOCK, INDEX).to(REAL)
            lane_sums += term
            lane_products += term * (tile.to(REAL) - centre)
    slot = _slot(sample, channel, first, channels, width, batch, span, parts, POOLED)
    tl.store(sums + slot, tl.sum(lane_sums, 1), live)
    tl.store(products + slot, tl.sum(lane_products, 1) * tl.load(rstd + statistic, live).to(REAL), live)


@triton.jit(do_not_specialize=["rows", "count", "channels", "parts", "first_program"])
def merge_products(
    sums, products, weight, shifts, slopes, grad_weight, grad_bias, rows, entries, count, channels, parts,
    first_program, ROWS: tl.constexpr, BLOCK: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """From (rows, entries) of partial sums, each times its channel's weight, to their means over `count`.

    Where a row is one channel and no weight is given, its sums are the parameters' gradients.
    """
    row = (first_program + tl.program_id(0)).to(INDEX) * ROWS
    own = row + tl.arange(0, ROWS)
    lane_sums = tl.zeros((ROWS, BLOCK), REAL)
    lane_products = tl.zeros((ROWS, BLOCK), REAL)
    for col in range(0, entries, BLOCK):
        part_sums = load_tile(sums, row, col, rows, entries, entries, 1, ROWS, BLOCK, INDEX)
        part_products = load_tile(products, row, col, rows, entries, entries, 1, ROWS, BLOCK, INDEX)
        if weight is not None:
            entry = col + tl.arange(0, BLOCK)[None, :]
            channel = (own[:, None] * entries + entry) // parts % channels
            weights = tl.load(weight + channel, (own[:, None] < rows) & (entry < entries), other=0).to(REAL)
            part_sums *= weights
            part_products *= weights
        lane_sums += part_sums
        lane_products += part_products
    total, product = tl.sum(lane_sums, 1), tl.sum(lane_products, 1)
    _put(shifts, own, total / count, own < rows)
    _put(slopes, own, product / count, own < rows)
    _put(grad_bias, own, total, own < rows)
    _put(grad_weight, own, product, own < rows)


@triton.jit(do_not_specialize=["samples", "batch", "members", "first_program"])
def channel_norm_backward(
    grad, x, weight, mean, rstd, shifts, slopes, grad_x, samples, channels, width, batch, span, members,
    first_program, grad_sample, grad_row, grad_col, x_sample, x_row, x_col,
    grad_x_sample, grad_x_row, grad_x_col,
    POOLED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REAL: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """rstd * (grad * weight - shift - (x - mean) * rstd * slope). Fixed statistics have no `shifts`."""
    programs = tl.cast(tl.cdiv(channels, ROWS), INDEX) * tl.cdiv(width, span) * tl.cdiv(samples, batch)
    program = programs - 1 - (first_program + tl.program_id(0))
    sample, taken, row, first, end = _share(program, samples, channels, width, batch, span, ROWS)
    channel = row + tl.arange(0, ROWS)
    live = channel < channels
    statistic = _statistic(sample, channel, channels, members, POOLED)
    scale = _column(rstd, statistic, live, REAL)
    gain = scale
    if weight is not None:
        gain *= _column(weight, channel, live, REAL)
    if shifts is not None:
        # A pooled statistic has one weight, which its sums leave out.
        outer = gain if POOLED else scale
        centre = _column(mean, statistic, live, REAL)
        shift = _column(shifts, statistic, live, REAL) * outer
        slope = _column(slopes, statistic, live, REAL) * scale * outer
    for col in range(first, end, BLOCK):
        for step in range(taken):
            at = sample + step
            g = load_tile(
                grad + at * grad_sample, row, col, channels, end, grad_row, grad_col, ROWS, BLOCK, INDEX
            )
            result = g.to(REAL) * gain
            if shifts is not None:
                tile = load_tile(x + at * x_sample, row, col, channels, end, x_row, x_col, ROWS, BLOCK, INDEX)
                result -= shift + (tile.to(REAL) - centre) * slope
            store_tile(
                grad_x + at * grad_x_sample, result, row, col, channels, end, grad_x_row, grad_x_col, INDEX
            )
