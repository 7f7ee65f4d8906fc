# mypy: allow-untyped-defs, allow-incomplete-defs
"""`grid_sample`, as a mapped function. TAPS is 1 for nearest, 2 for bilinear and 4 for bicubic."""

import triton
import triton.language as tl

from flag_gems.runtime.math_library import libdevice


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
def _first_tap(point, size, TAPS: tl.constexpr, PADDING: tl.constexpr, CORNERS: tl.constexpr):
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
    first_h, past_h = _first_tap(point_h, size_h, TAPS, PADDING, CORNERS)
    first_w, past_w = _first_tap(point_w, size_w, TAPS, PADDING, CORNERS)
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
