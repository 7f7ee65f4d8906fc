"""ATen's conventions for `dim` arguments. One out of range is a decline, so that PyTorch raises."""

from collections.abc import Sequence

from flag_gems.runtime.plan import require


def wrap_dim(dim: int, rank: int) -> int:
    """A 0-dim tensor takes -1 and 0."""
    rank = max(rank, 1)
    require(-rank <= dim < rank, "a dimension is out of range")
    return dim % rank


def wrap_dims(dims: Sequence[int], rank: int) -> tuple[int, ...]:
    """Sorted."""
    wrapped = sorted(wrap_dim(dim, rank) for dim in dims)
    require(len(set(wrapped)) == len(wrapped), "a dimension is repeated")
    return tuple(wrapped)
