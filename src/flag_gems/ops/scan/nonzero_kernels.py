# mypy: allow-untyped-defs, allow-incomplete-defs
import triton
import triton.language as tl


@triton.jit
def is_set(x):
    return x != 0


@triton.jit
def compact(flag, rank, position, found, inside, size):
    """`rank` counts the set flags up to and including this one."""
    tl.store(found + (rank - 1), position.to(tl.int64), inside & flag & (rank <= size))


@triton.jit
def coordinate(position, stride, size):
    return position // stride % size
