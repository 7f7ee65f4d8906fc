# mypy: allow-untyped-defs, allow-incomplete-defs
"""Which keys a tile of queries walks, and which of them each query sees.

A query's position is its row plus `shift`. If CAUSAL, it sees no key more than `ahead` past that; and none
more than `behind` before it, unless that is None.
"""

import triton
import triton.language as tl


@triton.jit
def clamp(x, least, most):
    return tl.minimum(tl.maximum(x, least), most)


@triton.jit
def key_range(
    first, last, keys, ahead, behind, BLOCK_K: tl.constexpr, CAUSAL: tl.constexpr, MASKED: tl.constexpr,
    SHIFTED: tl.constexpr,
):  # fmt: skip
    """Positions `first` to `last` see keys from `begin` to `end`, and all see those from `start` to `whole`.

    The first three are multiples of BLOCK_K.
    """
    if CAUSAL:
        whole = tl.minimum(first + ahead + 1, keys)
        end = tl.minimum(last + ahead + 1, keys)
        if SHIFTED:
            whole = tl.maximum(whole, 0)
        whole = whole // BLOCK_K * BLOCK_K
    else:
        whole = keys // BLOCK_K * BLOCK_K
        end = keys
    begin = 0
    start = 0
    if behind is not None:
        begin = tl.maximum(first - behind, 0) // BLOCK_K * BLOCK_K
        whole = tl.maximum(whole, begin)
        start = tl.minimum(tl.cdiv(tl.maximum(last - behind, 0), BLOCK_K) * BLOCK_K, whole)
    if MASKED:
        start = begin
        whole = begin
        # A masked call has keys. Unless ptxas can tell that the loop runs, it serialises the products.
        end = begin + tl.maximum(end - begin, 1)
    return begin, start, whole, end


@triton.jit
def share_of_range(begin, start, whole, end, split, splits, BLOCK_K: tl.constexpr):
    """One of `splits` even shares of a `key_range`."""
    share = tl.cdiv(tl.maximum(end - begin, 0), splits * BLOCK_K) * BLOCK_K
    low = begin + split * share
    high = low + share
    return low, clamp(start, low, high), clamp(whole, low, high), tl.minimum(end, high)


@triton.jit
def edge_tile(step, start, whole, behind, BLOCK_K: tl.constexpr):
    """A window's two edges share a loop, whose steps before `whole` stand for the tiles before `start`."""
    if behind is None:
        col = step
    else:
        col = tl.multiple_of(tl.where(step < whole, step - (whole - start), step), BLOCK_K)
    return col


@triton.jit
def visible(positions, col, keys, ahead, behind, BLOCK_K: tl.constexpr, CAUSAL: tl.constexpr):
    """Which keys of the tile at `col` each query sees."""
    last = tl.minimum(positions + ahead, keys - 1)[:, None] if CAUSAL else keys - 1
    seen = tl.arange(0, BLOCK_K)[None, :] <= last - col
    if behind is not None:
        seen = seen & (tl.arange(0, BLOCK_K)[None, :] >= (positions - behind - col)[:, None])
    return seen
