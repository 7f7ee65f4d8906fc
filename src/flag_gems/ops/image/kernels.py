# mypy: allow-untyped-defs, allow-incomplete-defs
"""Functions for `windows.map_planes`. A gradient gathers from the windows over its element: no atomics.

KIND is "padded" for an average that counts padding, "clipped" for one that does not, "adaptive", or
"adaptive_wide" where a size times a count needs 64 bits.
"""

import triton
import triton.language as tl

from flag_gems.runtime.math_library import libdevice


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


# Resizing, as functions for `map_planes`. Position j of the result lies at `(j + SHIFT) * scale - SHIFT`.
#
# A gradient asks each position of the result that might have read its element whether it did. So it is the
# exact adjoint of the forward pass, rounding included, and needs no atomics.


@triton.jit
def _nearest(j, scale, size):
    return tl.minimum((j.to(scale.dtype) * scale).to(j.dtype), size - 1)


@triton.jit
def _neighbours(j, scale, size, SHIFT: tl.constexpr):
    """The elements on each side of position j, and the weight of the second."""
    place = tl.maximum((j.to(scale.dtype) + SHIFT) * scale - SHIFT, 0.0)
    low = tl.minimum(place.to(j.dtype), size - 1)
    return low, tl.minimum(low + 1, size - 1), tl.minimum(place - low.to(scale.dtype), 1.0)


@triton.jit
def _first_reader(i, inverse, lead):
    return tl.maximum(tl.ceil(i.to(inverse.dtype) * inverse + lead), 0.0).to(i.dtype)


@triton.jit
def _share(i, j, scale, size, SHIFT: tl.constexpr):
    """Whether position j reads element i, and with what weight. SHIFT is None for the nearest element."""
    if SHIFT is None:
        reads = _nearest(j, scale, size) == i
        weight = 1.0
    else:
        low, high, fraction = _neighbours(j, scale, size, SHIFT)
        reads = (low == i) | (high == i)
        weight = tl.where(low == i, 1 - fraction, 0.0) + tl.where(high == i, fraction, 0.0)
    return reads, weight


@triton.jit
def nearest(inside, h, w, x, x_h, x_w, scale_h, scale_w, size_h, size_w):
    return tl.load(x + (_nearest(h, scale_h, size_h) * x_h + _nearest(w, scale_w, size_w) * x_w), inside)


@triton.jit
def _blend(line, left, right, fraction, inside):
    first = tl.load(line + left, inside).to(fraction.dtype)
    second = tl.load(line + right, inside).to(fraction.dtype)
    return (1 - fraction) * first + fraction * second


@triton.jit
def bilinear(inside, h, w, x, x_h, x_w, scale_h, scale_w, size_h, size_w, SHIFT: tl.constexpr):
    top, bottom, down = _neighbours(h, scale_h, size_h, SHIFT)
    left, right, across = _neighbours(w, scale_w, size_w, SHIFT)
    upper = _blend(x + top * x_h, left * x_w, right * x_w, across, inside)
    lower = _blend(x + bottom * x_h, left * x_w, right * x_w, across, inside)
    return (1 - down) * upper + down * lower


@triton.jit
def resize_backward(
    inside, h, w, grad, grad_h, grad_w, total, scale_h, scale_w, inverse_h, inverse_w, lead_h, lead_w,
    size_h, size_w, count_h, count_w, readers_h, readers_w, SHIFT: tl.constexpr,
):  # fmt: skip
    first_h = _first_reader(h, inverse_h, lead_h)
    first_w = _first_reader(w, inverse_w, lead_w)
    for j in range(readers_h):
        row = first_h + j
        reads_h, weight_h = _share(h, row, scale_h, size_h, SHIFT)
        in_line = inside & reads_h & (row < count_h)
        for k in range(readers_w):
            col = first_w + k
            reads_w, weight_w = _share(w, col, scale_w, size_w, SHIFT)
            share = tl.load(grad + (row * grad_h + col * grad_w), in_line & reads_w & (col < count_w), 0)
            total += share.to(total.dtype) * (weight_h * weight_w)
    return total


# `grid_sample`, as a mapped function. TAPS is 1 for nearest, 2 for bilinear and 4 for bicubic.


@triton.jit
def _padded(place, size, PADDING: tl.constexpr, CORNERS: tl.constexpr):
    """Brings a coordinate into the image, unless what lies outside is zero."""
    last = tl.zeros_like(place) + (size - 1)
    if PADDING == "reflection":
        EDGE: tl.constexpr = 0.0 if CORNERS else 0.5
        period = 2 * (last + 2 * EDGE)
        turn = tl.abs(place + EDGE)
        turn -= tl.floor(turn / tl.maximum(period, 1.0)) * period
        place = tl.minimum(turn, period - turn) - EDGE
    if PADDING != "zeros":
        place = tl.minimum(tl.where(place > 0, place, 0.0), last)
    return place


@triton.jit
def _first_grid_tap(point, size, TAPS: tl.constexpr, PADDING: tl.constexpr, CORNERS: tl.constexpr):
    """From a point between -1 and 1 to its first tap's coordinate, and how far it lies past a pixel."""
    place = (point + 1) / 2 * (size - 1) if CORNERS else ((point + 1) * size - 1) / 2
    if TAPS != 4:
        place = _padded(place, size, PADDING, CORNERS)
    pixel = libdevice.nearbyint(place) if TAPS == 1 else tl.floor(place)
    return pixel - (TAPS - 1) // 2, place - pixel


@triton.jit
def _tap(first, past, tap, size, TAPS: tl.constexpr, PADDING: tl.constexpr, CORNERS: tl.constexpr):
    """A tap's coordinate, whether that is in the image (NaN is not), and its weight."""
    place = first + tap
    if TAPS == 1:
        weight = 1.0
    elif TAPS == 2:
        weight = tl.where(tap == 0, 1 - past, past)
    else:
        place = _padded(place, size, PADDING, CORNERS)
        # Keys' cubic, with a = -0.75.
        gap = tl.abs(past + 1 - tap)
        weight = tl.where(
            gap <= 1, (1.25 * gap - 2.25) * gap * gap + 1, ((3.75 - 0.75 * gap) * gap - 6) * gap + 3
        )
    exists = (place >= 0) & (place < size)
    return tl.where(exists, place, 0.0), exists, weight


@triton.jit
def sample(
    inside, x, x_h, x_w, point_h, point_w, size_h, size_w,
    TAPS: tl.constexpr, PADDING: tl.constexpr, CORNERS: tl.constexpr, KEEPS_NAN: tl.constexpr,
    INDEX: tl.constexpr,
):  # fmt: skip
    """With KEEPS_NAN a tap outside the image is a zero that is still weighed, so a NaN point gives NaN."""
    first_h, past_h = _first_grid_tap(point_h, size_h, TAPS, PADDING, CORNERS)
    first_w, past_w = _first_grid_tap(point_w, size_w, TAPS, PADDING, CORNERS)
    total = tl.zeros_like(point_h)
    for j in range(TAPS):
        row, exists_h, weight_h = _tap(first_h, past_h, j, size_h, TAPS, PADDING, CORNERS)
        for k in tl.static_range(TAPS):
            col, exists_w, weight_w = _tap(first_w, past_w, k, size_w, TAPS, PADDING, CORNERS)
            exists = inside & exists_h & exists_w
            value = tl.load(x + (row.to(INDEX) * x_h + col.to(INDEX) * x_w), exists, 0)
            term = value.to(total.dtype) * (weight_h * weight_w)
            total += term if KEEPS_NAN else tl.where(exists, term, 0.0)
    return total
