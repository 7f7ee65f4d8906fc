# mypy: allow-untyped-defs, allow-incomplete-defs
"""Depthwise correlations, channels last, whose window slides along w through registers.

A tile is BLOCK_K rows by BLOCK_N groups. The stride and the dilation along w are 1, so neighbouring positions
meet the same elements of x, and a thread loads each of those once for several products.
"""

import triton
import triton.language as tl

from flag_gems.ops.conv.kernels import position

_UNSPECIALISED = ["first_program", "rows", "start_d", "start_h", "start_w"]


@triton.jit
def _line(x, d, h, size_d, size_h, x_d, x_h, wanted):
    """The pointers to a line of the image, and whether it lies inside."""
    return x + (d * x_d + h * x_h), wanted & (d >= 0) & (d < size_d) & (h >= 0) & (h < size_h)


@triton.jit
def _pixel(line, exists, w, size_w, x_w):
    return tl.load(line + w * x_w, exists & (w >= 0) & (w < size_w), other=0).to(tl.float32)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def slide(
    x, weight, bias, y, first_program, rows, groups, size_d, size_h, size_w, count_d, count_h, count_w,
    stride_d, stride_h, start_d, start_h, start_w, dilation_d, dilation_h,
    x_n, x_d, x_h, x_w, y_n, y_d, y_h, y_w, weight_d, weight_h, weight_w, weight_start, bias_g,
    TAPS: tl.constexpr, TAPS_H: tl.constexpr, TAPS_W: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """y = x * weight + bias. A row is four neighbouring positions."""
    program = (first_program + tl.program_id(0)).to(INDEX)
    blocks, runs = tl.cdiv(groups, BLOCK_N), tl.cdiv(count_w, 4)
    group = program % blocks * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    row = program // blocks * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
    n, d, h, run = position(row, count_d, count_h, runs)
    wanted, w = (row < rows) & (group < groups), run * 4
    x += n * x_n + group

    y0 = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)
    if bias is not None:
        y0 += tl.load(bias + group * bias_g, group < groups).to(tl.float32)
    y1, y2, y3 = y0, y0, y0
    for tap in range(TAPS // TAPS_W):
        tap_d, tap_h = tl.cast(tap // TAPS_H, INDEX), tl.cast(tap % TAPS_H, INDEX)
        at_d, at_h = start_d + d * stride_d + tap_d * dilation_d, start_h + h * stride_h + tap_h * dilation_h
        line, exists = _line(x, at_d, at_h, size_d, size_h, x_d, x_h, wanted)
        factors = weight + (weight_start + tap_d * weight_d + tap_h * weight_h + group)
        x1 = _pixel(line, exists, start_w + w, size_w, x_w)
        x2 = _pixel(line, exists, start_w + w + 1, size_w, x_w)
        x3 = _pixel(line, exists, start_w + w + 2, size_w, x_w)
        for tap_w in tl.static_range(TAPS_W):
            x0, x1, x2, x3 = x1, x2, x3, _pixel(line, exists, start_w + w + (tap_w + 3), size_w, x_w)
            factor = tl.load(factors + tap_w * weight_w, group < groups).to(tl.float32)
            y0, y1, y2, y3 = y0 + x0 * factor, y1 + x1 * factor, y2 + x2 * factor, y3 + x3 * factor

    y += n * y_n + d * y_d + h * y_h + w * y_w + group
    for place in tl.static_range(4):
        tl.store(y + place * y_w, y0.to(y.dtype.element_ty), wanted & (w + place < count_w))
        y0, y1, y2 = y1, y2, y3


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "steps"])
def slide_weight_gradient(
    x, y, parts, first_program, rows, groups, steps, size_d, size_h, size_w, count_d, count_h, count_w,
    stride_d, stride_h, start_d, start_h, start_w, dilation_d, dilation_h,
    x_n, x_d, x_h, x_w, y_n, y_d, y_h, y_w,
    TAPS: tl.constexpr, TAPS_H: tl.constexpr, TAPS_W: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """parts[split, group, tap] = the sum of y * x over `steps` tiles of rows, for one line of the filter.

    A row is a line of y, which holds the result's gradient. It is walked backwards, so that each element
    of x meets tap 0 first. There are sums for seven taps, and the compiler drops those that are not stored.
    """
    program = (first_program + tl.program_id(0)).to(INDEX)
    tap, block = program % (TAPS // TAPS_W), program // (TAPS // TAPS_W)
    split = block // tl.cdiv(groups, BLOCK_N)
    column = block % tl.cdiv(groups, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    group = column[None, :]

    sum0 = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)
    sum1, sum2, sum3, sum4, sum5, sum6 = sum0, sum0, sum0, sum0, sum0, sum0
    for step in range(steps):
        row = (split * steps + step) * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        n, d, h, _ = position(row, count_d, count_h, 1)
        wanted = (row < rows) & (group < groups)
        at_d = start_d + d * stride_d + tap // TAPS_H * dilation_d
        at_h = start_h + h * stride_h + tap % TAPS_H * dilation_h
        line, exists = _line(x + (n * x_n + group), at_d, at_h, size_d, size_h, x_d, x_h, wanted)
        grads = y + (n * y_n + d * y_d + h * y_h + group)
        end = tl.cast(start_w + count_w, INDEX)
        x0, x1 = _pixel(line, exists, end, size_w, x_w), _pixel(line, exists, end + 1, size_w, x_w)
        x2, x3 = _pixel(line, exists, end + 2, size_w, x_w), _pixel(line, exists, end + 3, size_w, x_w)
        x4, x5 = _pixel(line, exists, end + 4, size_w, x_w), _pixel(line, exists, end + 5, size_w, x_w)
        for done in range(count_w):
            w = tl.cast(count_w - 1 - done, INDEX)
            x0, x1, x2, x3, x4, x5, x6 = (
                _pixel(line, exists, start_w + w, size_w, x_w),
                x0,
                x1,
                x2,
                x3,
                x4,
                x5,
            )
            grad = tl.load(grads + w * y_w, wanted, other=0).to(tl.float32)
            sum0, sum1, sum2, sum3 = sum0 + grad * x0, sum1 + grad * x1, sum2 + grad * x2, sum3 + grad * x3
            sum4, sum5, sum6 = sum4 + grad * x4, sum5 + grad * x5, sum6 + grad * x6

    parts += (split * groups + column) * TAPS + tap * TAPS_W
    for place in tl.static_range(TAPS_W):
        tl.store(parts + place, tl.sum(sum0, 0), column < groups)
        sum0, sum1, sum2, sum3, sum4, sum5 = sum1, sum2, sum3, sum4, sum5, sum6
