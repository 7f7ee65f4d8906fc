# mypy: allow-untyped-defs, allow-incomplete-defs
import triton
import triton.language as tl


@triton.jit
def _peel(index, offset, size, stride):
    outer = index // size
    return outer, offset + (index - outer * size) * stride


@triton.jit(do_not_specialize=["first_program"])
def pack(
    x, out, count, first_program,
    size_1, size_2, size_3, size_4, size_5,
    x_0, x_1, x_2, x_3, x_4, x_5,
    BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Copies x, of up to six dimensions, into contiguous `out`. A program owns BLOCK elements of `out`."""
    flat = (first_program + tl.program_id(0)).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    index, offset = _peel(flat, 0, size_5, x_5)
    index, offset = _peel(index, offset, size_4, x_4)
    index, offset = _peel(index, offset, size_3, x_3)
    index, offset = _peel(index, offset, size_2, x_2)
    index, offset = _peel(index, offset, size_1, x_1)
    tl.store(out + flat, tl.load(x + offset + index * x_0, flat < count), flat < count)
