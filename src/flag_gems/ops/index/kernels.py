# mypy: allow-untyped-defs, allow-incomplete-defs
"""Functions for `map_elements`. Their arguments from `inside` to `INDEX` are `Selection.lookup`'s."""

import triton
import triton.language as tl


@triton.jit
def _wrapped(index, size, WRAPS: tl.constexpr):
    if WRAPS:
        index = tl.where(index < 0, index + size, index)
    return index


@triton.jit
def _locate(
    inside, index, size, step, other, other_size, other_step, WRAPS: tl.constexpr, INDEX: tl.constexpr
):
    """The offsets that one or two indices select, and the lanes that may use them."""
    index = _wrapped(index, size, WRAPS)
    in_range = (index >= 0) & (index < size)
    offsets = index.to(INDEX) * step
    if other is not None:
        other = _wrapped(other, other_size, WRAPS)
        in_range = in_range & (other >= 0) & (other < other_size)
        offsets = offsets + other.to(INDEX) * other_step
    tl.device_assert(in_range, "index out of range")
    return offsets, in_range & inside


@triton.jit
def gather(
    table, inside, index, size, step, other, other_size, other_step, WRAPS: tl.constexpr, INDEX: tl.constexpr
):
    offsets, found = _locate(inside, index, size, step, other, other_size, other_step, WRAPS, INDEX)
    return tl.load(table + offsets, found)


@triton.jit
def scatter(
    value, inside, index, size, step, other, other_size, other_step, WRAPS: tl.constexpr, INDEX: tl.constexpr,
    table,
):  # fmt: skip
    offsets, found = _locate(inside, index, size, step, other, other_size, other_step, WRAPS, INDEX)
    tl.store(table + offsets, value, found)


@triton.jit
def scatter_add(
    value, scale,
    inside, index, size, step, other, other_size, other_step, WRAPS: tl.constexpr, INDEX: tl.constexpr,
    table,
):  # fmt: skip
    offsets, found = _locate(inside, index, size, step, other, other_size, other_step, WRAPS, INDEX)
    if scale is not None:
        value *= scale
    tl.atomic_add(table + offsets, value, found, sem="relaxed")


@triton.jit
def destinations(
    base, skipped, nowhere,
    inside, index, size, step, other, other_size, other_step, WRAPS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Where in the table each element is, or `nowhere` if its index is bad or is the one to be skipped."""
    if skipped is not None:
        inside = inside & (index != skipped)
    offsets, found = _locate(inside, index, size, step, other, other_size, other_step, WRAPS, INDEX)
    return tl.where(found, base + offsets, nowhere)


@triton.jit
def replace_where(old, mask, value):
    return tl.where(mask, value, old)


@triton.jit
def add_where(old, mask, value):
    return tl.where(mask, old + value, old)


@triton.jit
def take_in_turn(old, mask, taken, source, rows, width, inside):
    """`taken` counts the selected rows up to and including this one, and the source has `rows` whole ones."""
    tl.device_assert(taken <= rows, "the source has fewer elements than the mask selects")
    new = tl.load(source + (taken - 1) * width, mask & inside & (taken <= rows))
    return tl.where(mask, new.to(old.dtype), old)
