# mypy: allow-untyped-defs, allow-incomplete-defs
"""A `launches.Correlation` and its weight's gradient, as matmuls with an implicit matrix of patches.

The matrix has a row for each position (n, d, h, w) of the result y, and a column for each tap and channel of
the source x. A block of columns holds CHANNELS channels of as many taps as fill it.
"""

import triton
import triton.language as tl

from flag_gems.templates.gemm_kernels import add_dot, empty_sum

_UNSPECIALISED = ["first_program", "positions", "start_d", "start_h", "start_w"]


@triton.jit
def position(row, count_d, count_h, count_w):
    line = row // count_w
    plane = line // count_h
    return plane // count_d, plane % count_d, line % count_h, row % count_w


@triton.jit
def quotient_by_reciprocal(x, divisor):
    """Of an x that is not negative. The reciprocal leaves the caller's loop, and falls short by at most 1."""
    if x.dtype == tl.int32:
        reciprocal = (0xFFFFFFFF // tl.cast(divisor, tl.int64)).to(tl.uint32)
        quotient = tl.umulhi(x.to(tl.uint32), reciprocal).to(tl.int32)
        quotient += (x - quotient * divisor >= divisor).to(tl.int32)
    else:
        quotient = x // divisor
    return quotient


@triton.jit
def _position_in_loop(row, count_d, count_h, count_w):
    """`count_d` is nearly always 1, which the compiler knows."""
    line = quotient_by_reciprocal(row, count_w)
    plane = quotient_by_reciprocal(line, count_h)
    return plane // count_d, plane % count_d, line - plane * count_h, row - line * count_w


@triton.jit
def _columns(block, TAPS: tl.constexpr, BLOCK: tl.constexpr, CHANNELS: tl.constexpr, INDEX: tl.constexpr):
    """Each column's tap and channel. Neighbouring blocks share channels, and so find them in the cache."""
    TAP_BLOCKS: tl.constexpr = (TAPS * CHANNELS + BLOCK - 1) // BLOCK
    lane = tl.arange(0, BLOCK)
    tap = block % TAP_BLOCKS * (BLOCK // CHANNELS) + lane // CHANNELS
    channel = block // TAP_BLOCKS * CHANNELS + lane % CHANNELS
    return tap.to(INDEX), channel.to(INDEX)


@triton.jit
def _tap(tap, TAPS_H: tl.constexpr, TAPS_W: tl.constexpr):
    return tap // (TAPS_H * TAPS_W), tap // TAPS_W % TAPS_H, tap % TAPS_W


@triton.jit
def load_padded(x, d, h, w, wanted, size_d, size_h, size_w, x_d, x_h, x_w):
    """Zero outside the image."""
    inside = (d >= 0) & (d < size_d) & (h >= 0) & (h < size_h) & (w >= 0) & (w < size_w)
    return tl.load(x + (d * x_d + h * x_h + w * x_w), wanted & inside, other=0)


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "steps"])
def correlate(
    x, weight, bias, y, first_program, positions, inputs, outputs, steps,
    size_d, size_h, size_w, count_d, count_h, count_w,
    stride_d, stride_h, stride_w, start_d, start_h, start_w, dilation_d, dilation_h, dilation_w,
    x_n, x_g, x_c, x_d, x_h, x_w, y_n, y_g, y_c, y_d, y_h, y_w,
    weight_g, weight_o, weight_c, weight_d, weight_h, weight_w, bias_g, bias_c,
    TAPS: tl.constexpr, TAPS_H: tl.constexpr, TAPS_W: tl.constexpr, CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PLANAR: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """y = patches @ weight + bias. A program owns BLOCK_M positions of BLOCK_N outputs of one group."""
    program = (first_program + tl.program_id(0)).to(INDEX)
    tiles_m = tl.cdiv(positions, BLOCK_M)
    tiles_n = tl.cdiv(outputs, BLOCK_N)
    group = program // tiles_n // tiles_m
    row = program // tiles_n % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M)
    output = program % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)
    n, d, h, w = position(row, count_d, count_h, count_w)
    x += group * x_g
    weight += group * weight_g

    acc = empty_sum(BLOCK_M, BLOCK_N, PRECISION)
    for step in range(tl.maximum(steps, 1)):  # As in `weight_gradient`.
        tap, channel = _columns(step, TAPS, BLOCK_K, CHANNELS, INDEX)
        tap_d, tap_h, tap_w = _tap(tap, TAPS_H, TAPS_W)
        exists = (tap < TAPS) & (channel < inputs)
        patches = load_padded(
            x + (n[:, None] * x_n + channel[None, :] * x_c),
            (start_d + d * stride_d)[:, None] + tap_d[None, :] * dilation_d,
            (start_h + h * stride_h)[:, None] + tap_h[None, :] * dilation_h,
            (start_w + w * stride_w)[:, None] + tap_w[None, :] * dilation_w,
            (row < positions)[:, None] & exists[None, :], size_d, size_h, size_w, x_d, x_h, x_w,
        )  # fmt: skip
        place = channel * weight_c + tap_d * weight_d + tap_h * weight_h + tap_w * weight_w
        wanted = exists[:, None] & (output < outputs)[None, :]
        filters = tl.load(weight + (place[:, None] + output[None, :] * weight_o), wanted, other=0)
        acc = add_dot(acc, patches, filters, PRECISION)

    if bias is not None:
        acc += tl.load(bias + group * bias_g + output * bias_c, output < outputs).to(acc.dtype)[None, :]
    result = acc.to(y.dtype.element_ty)
    y += group * y_g
    pixel = n * y_n + d * y_d + h * y_h + w * y_w
    if PLANAR:
        # The compiler cannot see that positions are adjacent, and spreads threads along the last dimension.
        inside = (output < outputs)[:, None] & (row < positions)[None, :]
        tl.store(y + (output[:, None] * y_c + pixel[None, :]), tl.trans(result), inside)
    else:
        inside = (row < positions)[:, None] & (output < outputs)[None, :]
        tl.store(y + (pixel[:, None] + output[None, :] * y_c), result, inside)


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "steps", "groups", "tiles_n"])
def weight_gradient(
    x, y, parts, first_program, positions, groups, inputs, outputs, steps, tiles_n,
    size_d, size_h, size_w, count_d, count_h, count_w,
    stride_d, stride_h, stride_w, start_d, start_h, start_w, dilation_d, dilation_h, dilation_w,
    x_n, x_g, x_c, x_d, x_h, x_w, y_n, y_g, y_c, y_d, y_h, y_w,
    TAPS: tl.constexpr, TAPS_H: tl.constexpr, TAPS_W: tl.constexpr, CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """parts[split, group, output, tap, channel] = y.T @ patches, over one split's `steps` blocks of rows.

    y holds the result's gradient. A program owns BLOCK_M outputs and one block of columns.
    """
    program = (first_program + tl.program_id(0)).to(INDEX)
    tiles_m = tl.cdiv(outputs, BLOCK_M)
    matrix = program // tiles_n // tiles_m
    output = program // tiles_n % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M)
    tap, channel = _columns(program % tiles_n, TAPS, BLOCK_N, CHANNELS, INDEX)
    tap_d, tap_h, tap_w = _tap(tap, TAPS_H, TAPS_W)
    exists = (tap < TAPS) & (channel < inputs)
    x += matrix % groups * x_g
    y += matrix % groups * y_g

    acc = empty_sum(BLOCK_M, BLOCK_N, PRECISION)
    # If the loop might not run, ptxas waits after each matrix instruction.
    for step in range(tl.maximum(steps, 1)):
        row = (matrix // groups * steps + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        n, d, h, w = _position_in_loop(row, count_d, count_h, count_w)
        pixel = n * y_n + d * y_d + h * y_h + w * y_w
        wanted = (output < outputs)[:, None] & (row < positions)[None, :]
        grads = tl.load(y + (output[:, None] * y_c + pixel[None, :]), wanted, other=0)
        patches = load_padded(
            x + (n[:, None] * x_n + channel[None, :] * x_c),
            (start_d + d * stride_d)[:, None] + tap_d[None, :] * dilation_d,
            (start_h + h * stride_h)[:, None] + tap_h[None, :] * dilation_h,
            (start_w + w * stride_w)[:, None] + tap_w[None, :] * dilation_w,
            (row < positions)[:, None] & exists[None, :], size_d, size_h, size_w, x_d, x_h, x_w,
        )  # fmt: skip
        acc = add_dot(acc, grads, patches, PRECISION)

    place = ((matrix * outputs + output[:, None]) * TAPS + tap[None, :]) * inputs + channel[None, :]
    tl.store(parts + place, acc, (output < outputs)[:, None] & exists[None, :])


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "steps"])
def depthwise_weight_gradient(
    x, y, parts, first_program, positions, groups, outputs, steps,
    size_d, size_h, size_w, count_d, count_h, count_w,
    stride_d, stride_h, stride_w, start_d, start_h, start_w, dilation_d, dilation_h, dilation_w,
    x_n, x_g, x_d, x_h, x_w, y_n, y_g, y_c, y_d, y_h, y_w,
    TAPS: tl.constexpr, TAPS_H: tl.constexpr, TAPS_W: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """As `weight_gradient`, for one input to a group. A program owns one tap and output of BLOCK_N groups."""
    program = (first_program + tl.program_id(0)).to(INDEX)
    tap = program % TAPS
    tap_d, tap_h, tap_w = _tap(tap, TAPS_H, TAPS_W)
    output = program // TAPS % outputs
    block = program // TAPS // outputs
    split = block // tl.cdiv(groups, BLOCK_N)
    group = block % tl.cdiv(groups, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)

    acc = tl.zeros((BLOCK_K, BLOCK_N), parts.dtype.element_ty)
    for step in range(steps):
        row = (split * steps + step) * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        n, d, h, w = _position_in_loop(row, count_d, count_h, count_w)
        wanted = (row < positions) & (group < groups)[None, :]
        pixel = n * y_n + output * y_c + d * y_d + h * y_h + w * y_w
        grads = tl.load(y + (pixel + group[None, :] * y_g), wanted, other=0)
        values = load_padded(
            x + (n * x_n + group[None, :] * x_g),
            start_d + d * stride_d + tap_d * dilation_d,
            start_h + h * stride_h + tap_h * dilation_h,
            start_w + w * stride_w + tap_w * dilation_w,
            wanted, size_d, size_h, size_w, x_d, x_h, x_w,
        )  # fmt: skip
        acc += grads.to(acc.dtype) * values.to(acc.dtype)
    tl.store(
        parts + ((split * groups + group) * outputs + output) * TAPS + tap, tl.sum(acc, 0), group < groups
    )


@triton.jit
def correlate_directly(
    x, weight, total, inside, d, h, w, inputs, size_d, size_h, size_w,
    start_d, start_h, start_w, dilation_d, dilation_h, dilation_w,
    x_c, x_d, x_h, x_w, weight_c, weight_d, weight_h, weight_w,
    TAPS: tl.constexpr, TAPS_H: tl.constexpr, TAPS_W: tl.constexpr,
):  # fmt: skip
    """Mapped over y, for groups too narrow to fill a tile. (d, h, w) come multiplied by the strides."""
    for _ in range(inputs):
        for tap in range(TAPS):
            tap_d, tap_h, tap_w = _tap(tl.cast(tap, d.dtype), TAPS_H, TAPS_W)
            values = load_padded(
                x, d + start_d + tap_d * dilation_d, h + start_h + tap_h * dilation_h,
                w + start_w + tap_w * dilation_w, inside, size_d, size_h, size_w, x_d, x_h, x_w,
            )  # fmt: skip
            # The select makes this a gather: Ascend rejects a block of addresses whose rows are all equal.
            place = tl.where(inside, tap_d * weight_d + tap_h * weight_h + tap_w * weight_w, 0)
            factors = tl.load(weight + place, inside)
            total += values.to(total.dtype) * factors.to(total.dtype)
        x += x_c
        weight += weight_c
    return total
