# mypy: allow-untyped-defs, allow-incomplete-defs
"""Per-element functions that look a value up in a set, or among bins."""

import triton
import triton.language as tl

from flag_gems.ops.tile.kernels import cast


@triton.jit
def _comparable(x, DTYPE: tl.constexpr):
    rounded = cast(x, DTYPE)
    return rounded.to(tl.float32) if DTYPE == tl.bfloat16 else rounded


@triton.jit
def is_member(x, member, INVERT: tl.constexpr):
    x, member = _comparable(x, x.dtype), _comparable(member, x.dtype)
    return x != member if INVERT else x == member


@triton.jit
def is_among(x, members, count, INVERT: tl.constexpr):
    found = tl.zeros(x.shape, tl.int32)
    for place in range(count):
        found |= is_member(x, tl.load(members + place), False).to(tl.int32)
    return found == 0 if INVERT else found != 0


@triton.jit
def is_among_sorted(x, members, inside, count, halvings, INVERT: tl.constexpr):
    """A binary search for the first member that is not less than x. NaNs are last, and never less."""
    less = tl.zeros(x.shape, tl.int64)
    for done in range(halvings):
        probe = less + (tl.full((), 1, tl.int64) << (halvings - 1 - done))
        member = _comparable(tl.load(members + (probe - 1), inside & (probe < count)), x.dtype)
        less = tl.where((probe < count) & (member < _comparable(x, x.dtype)), probe, less)
    return is_member(x, tl.load(members + less, inside), INVERT)


@triton.jit
def _rounded(value, DTYPE: tl.constexpr):
    return cast(cast(value, DTYPE), value.dtype)


@triton.jit
def tally(x, low, high, bins, position, counts, inside, stride, copies, DTYPE: tl.constexpr):
    """Adds one to x's bin in one of the `copies` of the histogram. Like ATen, it rounds to DTYPE."""
    inside &= (x >= low) & (x <= high)
    scaled = _rounded(_rounded(tl.where(inside, x, low) - low, DTYPE) * bins, DTYPE)
    width = _rounded(high - low, DTYPE)
    if x.dtype == tl.int64:
        place = scaled // width
    elif x.dtype == tl.float64:
        place = scaled / width
    else:
        place = _rounded(tl.div_rn(scaled, width), DTYPE)
    # A range too narrow for DTYPE gives NaN, and a product may overflow. The upper edge is in the last bin.
    place = tl.minimum(tl.where(place > 0, place, 0), bins)
    place = tl.minimum(place.to(tl.int64), stride - 1)
    tl.atomic_add(counts + (position % copies * stride + place), 1, inside, sem="relaxed")
