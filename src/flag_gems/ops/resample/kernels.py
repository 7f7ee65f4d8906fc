# mypy: allow-untyped-defs, allow-incomplete-defs
"""Resizing, as functions for `map_planes`. Position j of the result lies at `(j + SHIFT) * scale - SHIFT`.

A gradient asks each position of the result that might have read its element whether it did. So it is the
exact adjoint of the forward pass, rounding included, and needs no atomics.
"""

import triton
import triton.language as tl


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
