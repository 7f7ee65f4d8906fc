# mypy: allow-untyped-defs, allow-incomplete-defs
"""Functions that find an element elsewhere, or make it from its position. Most are for `map_elements`."""

import triton
import triton.language as tl

from flag_gems.templates.tile_kernels import cast


@triton.jit
def fetch(addresses, inside):
    return tl.load(addresses, inside)


@triton.jit
def arange(position, start, step):
    return start + step * position.to(step.dtype)


@triton.jit
def band(x, above, least, most):
    """`above` is the column less the row."""
    return tl.where((above >= least) & (above <= most), x, tl.zeros_like(x))


@triton.jit
def _covers(inside, position, start, end):
    return inside if position is None else inside & (position >= start) & (position < end)


@triton.jit
def padded(addresses, inside, value, i, i_start, i_end, j, j_start, j_end, k, k_start, k_end):
    covered = _covers(_covers(_covers(inside, i, i_start, i_end), j, j_start, j_end), k, k_start, k_end)
    return tl.where(covered, tl.load(addresses, covered).to(value.dtype), value)


@triton.jit
def _folded(addresses, position, before, last, stride, REFLECT: tl.constexpr):
    if position is not None:
        index = position - before
        index = last - tl.abs(last - tl.abs(index)) if REFLECT else tl.minimum(tl.maximum(index, 0), last)
        addresses += index * stride
    return addresses


@triton.jit
def bordered(
    addresses, inside, REFLECT: tl.constexpr,
    i, i_before, i_last, i_stride, j, j_before, j_last, j_stride, k, k_before, k_last, k_stride,
):  # fmt: skip
    addresses = _folded(addresses, i, i_before, i_last, i_stride, REFLECT)
    addresses = _folded(addresses, j, j_before, j_last, j_stride, REFLECT)
    return tl.load(_folded(addresses, k, k_before, k_last, k_stride, REFLECT), inside)


@triton.jit
def copy_part(program, x, out, column, width, rows, out_row, UNIT: tl.constexpr, BLOCK: tl.constexpr):
    """A job: out[:, column : column + width] = x. Columns count in UNITs, which shows their alignment."""
    index = program * BLOCK + tl.arange(0, BLOCK)
    width *= UNIT
    inside = index < rows * width
    place = index // width * (out_row * UNIT) + column * UNIT + index % width
    if UNIT > 1:  # A job's kernel is not specialised on addresses.
        out = tl.multiple_of(out.to(tl.int64).to(out.dtype), 16)
    tl.store(out + place, cast(tl.load(x + index, inside), out.dtype.element_ty), inside)
