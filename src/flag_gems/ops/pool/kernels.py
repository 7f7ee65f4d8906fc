# mypy: allow-untyped-defs, allow-incomplete-defs
"""Functions for `windows.map_planes`. A gradient gathers from the windows over its element: no atomics.

KIND is "padded" for an average that counts padding, "clipped" for one that does not, "adaptive", or
"adaptive_wide" where a size times a count needs 64 bits.
"""

import triton
import triton.language as tl


@triton.jit
def _rescaled(i, size, count, KIND: tl.constexpr):
    """From floor(i * size / count) to ceil((i + 1) * size / count)."""
    scaled = i.to(tl.int64 if KIND == "adaptive_wide" else i.dtype) * size
    return (scaled // count).to(i.dtype), ((scaled + size - 1) // count + 1).to(i.dtype)


@triton.jit
def _window(j, size, count, taps, stride, padding, KIND: tl.constexpr):
    """Where window j starts and ends in the image, and its factor of the divisor."""
    if KIND == "padded" or KIND == "clipped":
        start = j * stride - padding
        first = tl.maximum(start, 0)
        end = tl.minimum(start + taps, size)
        counted = tl.minimum(taps, size + padding - start) if KIND == "padded" else end - first
    else:
        first, end = _rescaled(j, size, count, KIND)
        counted = end - first
    return first, end, counted


@triton.jit
def _sliding_over(i, count, extent, stride, padding):
    """The first of the windows that span element i, and the one after the last."""
    return tl.maximum(i + padding - extent + stride, 0) // stride, tl.minimum(
        (i + padding) // stride + 1, count
    )


@triton.jit
def _windows_over(i, size, count, taps, stride, padding, KIND: tl.constexpr):
    if KIND == "padded" or KIND == "clipped":
        first, end = _sliding_over(i, count, taps, stride, padding)
    else:
        first, end = _rescaled(i, count, size, KIND)
    return first, end


@triton.jit
def average(
    inside, d, h, w, x, x_d, x_h, x_w, total, divisor, size_d, size_h, size_w, count_d, count_h, count_w,
    taps_d, taps_h, taps_w, stride_d, stride_h, stride_w, padding_d, padding_h, padding_w, KIND: tl.constexpr,
):  # fmt: skip
    first_d, end_d, counted_d = _window(d, size_d, count_d, taps_d, stride_d, padding_d, KIND)
    first_h, end_h, counted_h = _window(h, size_h, count_h, taps_h, stride_h, padding_h, KIND)
    first_w, end_w, counted_w = _window(w, size_w, count_w, taps_w, stride_w, padding_w, KIND)
    for i in range(taps_d):
        for j in range(taps_h):
            line = x + ((first_d + i) * x_d + (first_h + j) * x_h)
            in_line = inside & (first_d + i < end_d) & (first_h + j < end_h)
            for k in range(taps_w):
                total += tl.load(line + (first_w + k) * x_w, in_line & (first_w + k < end_w), 0).to(
                    total.dtype
                )
    counted = tl.maximum(counted_d * counted_h * counted_w, 1) if divisor is None else divisor
    return total / counted if total.dtype.is_floating() else total // counted


@triton.jit
def average_backward(
    inside, h, w, grad, grad_h, grad_w, total, divisor, size_h, size_w, count_h, count_w,
    taps_h, taps_w, stride_h, stride_w, padding_h, padding_w, overlap_h, overlap_w, KIND: tl.constexpr,
):  # fmt: skip
    first_h, end_h = _windows_over(h, size_h, count_h, taps_h, stride_h, padding_h, KIND)
    first_w, end_w = _windows_over(w, size_w, count_w, taps_w, stride_w, padding_w, KIND)
    for j in range(overlap_h):
        row = first_h + j
        counted_h = _counted(row, size_h, count_h, taps_h, stride_h, padding_h, KIND)
        for k in range(overlap_w):
            col = first_w + k
            counted_w = _counted(col, size_w, count_w, taps_w, stride_w, padding_w, KIND)
            share = tl.load(grad + (row * grad_h + col * grad_w), inside & (row < end_h) & (col < end_w), 0)
            counted = counted_h * counted_w if divisor is None else divisor
            total += share.to(total.dtype) / counted if total.dtype.is_floating() else share // counted
    return total


@triton.jit
def _counted(j, size, count, taps, stride, padding, KIND: tl.constexpr):
    """Never 0, so that a window past the last divides its masked zero safely."""
    _, _, counted = _window(j, size, count, taps, stride, padding, KIND)
    return tl.maximum(counted, 1)


@triton.jit
def _first_tap(start, dilation):
    """The first of start, start + dilation, ... that is not in the padding."""
    return start + (tl.maximum(-start, 0) + dilation - 1) // dilation * dilation


@triton.jit
def maximum(
    inside, d, h, w, x, x_d, x_h, x_w, best, size_d, size_h, size_w, taps_d, taps_h, taps_w,
    stride_d, stride_h, stride_w, padding_d, padding_h, padding_w, dilation_d, dilation_h, dilation_w,
):  # fmt: skip
    """A window's largest element and its index in the plane: the first of equals, or the last NaN."""
    start_d = d * stride_d - padding_d
    start_h = h * stride_h - padding_h
    start_w = w * stride_w - padding_w
    index = (_first_tap(start_d, dilation_d) * size_h + _first_tap(start_h, dilation_h)) * size_w
    index += _first_tap(start_w, dilation_w)
    for i in range(taps_d):
        plane = start_d + i * dilation_d
        for j in range(taps_h):
            row = start_h + j * dilation_h
            in_line = inside & (plane >= 0) & (plane < size_d) & (row >= 0) & (row < size_h)
            for k in range(taps_w):
                col = start_w + k * dilation_w
                exists = in_line & (col >= 0) & (col < size_w)
                value = tl.load(x + (plane * x_d + row * x_h + col * x_w), exists, 0).to(best.dtype)
                wins = exists & ((value > best) | (value != value))
                best = tl.where(wins, value, best)
                index = tl.where(wins, (plane * size_h + row) * size_w + col, index)
    return best, index


@triton.jit
def maximum_backward(
    inside, h, w, grad, grad_h, grad_w, indices, indices_h, indices_w, total, size_w, count_h, count_w,
    taps_h, taps_w, stride_h, stride_w, padding_h, padding_w, dilation_h, dilation_w, overlap_h, overlap_w,
):  # fmt: skip
    first_h, end_h = _sliding_over(h, count_h, (taps_h - 1) * dilation_h + 1, stride_h, padding_h)
    first_w, end_w = _sliding_over(w, count_w, (taps_w - 1) * dilation_w + 1, stride_w, padding_w)
    for j in range(overlap_h):
        row = first_h + j
        for k in range(overlap_w):
            col = first_w + k
            spans = inside & (row < end_h) & (col < end_w)
            winner = tl.load(indices + (row * indices_h + col * indices_w), spans, -1)
            share = tl.load(grad + (row * grad_h + col * grad_w), spans, 0)
            total += tl.where(winner == h * size_w + w, share.to(total.dtype), 0)
    return total


@triton.jit
def fold(
    inside, h, w, columns, columns_tap_h, columns_tap_w, columns_h, columns_w, total, count_h, count_w,
    taps_h, taps_w, stride_h, stride_w, padding_h, padding_w, dilation_h, dilation_w, overlap_h, overlap_w,
):  # fmt: skip
    """Adds up what each window over (h, w) holds for it."""
    first_h, end_h = _sliding_over(h, count_h, (taps_h - 1) * dilation_h + 1, stride_h, padding_h)
    first_w, end_w = _sliding_over(w, count_w, (taps_w - 1) * dilation_w + 1, stride_w, padding_w)
    for j in range(overlap_h):
        row = first_h + j
        down = h + padding_h - row * stride_h
        line = columns + (down // dilation_h * columns_tap_h + row * columns_h)
        in_line = inside & (row < end_h) & (down % dilation_h == 0)
        for k in range(overlap_w):
            col = first_w + k
            across = w + padding_w - col * stride_w
            meets = in_line & (col < end_w) & (across % dilation_w == 0)
            total += tl.load(line + (across // dilation_w * columns_tap_w + col * columns_w), meets, 0).to(
                total.dtype
            )
    return total
