"""What a mapped function can be given for each element, besides a tensor's own value."""

from dataclasses import dataclass
from typing import Any

import torch

from flag_gems.runtime.scalars import Scalar
from flag_gems.runtime.specs import TensorSpec


@dataclass(frozen=True)
class As:
    """A tensor's value or a number, converted to `dtype`; to `through` first, if that is given."""

    value: TensorSpec | Scalar
    dtype: torch.dtype
    through: torch.dtype | None = None


@dataclass(frozen=True)
class Compact:
    """A tensor's value, not broadcast to the tile, and 0 where it overhangs.

    Assert on these: an assertion on a whole tile gets a layout of its own, and loads its operands again.
    """

    tensor: TensorSpec


@dataclass(frozen=True)
class Position:
    """The sum of the element's index in each dimension times that dimension's step."""

    steps: tuple[int, ...]

    @classmethod
    def along(cls, dim: int, rank: int) -> "Position":
        return cls(tuple(int(other == dim) for other in range(rank)))


@dataclass(frozen=True)
class Addresses:
    """Pointers into `tensor`, for a function that loads or stores for itself: `start` plus a Position."""

    tensor: TensorSpec
    steps: tuple[int, ...]
    start: int = 0


@dataclass(frozen=True)
class Table:
    """One pointer to a tensor that every element consults, so that a thread reads each entry once."""

    tensor: TensorSpec


@dataclass(frozen=True)
class Inside:
    """False in the lanes that overhang the shape. A function that takes Addresses must mask with it."""


@dataclass(frozen=True)
class Constant:
    """A `tl.constexpr` argument: each value compiles another kernel."""

    value: Any


Operand = TensorSpec | As | Compact | Position | Addresses | Table | Inside | Constant | Scalar | None
"""A bare number is an ordinary kernel argument; a bare tensor's value keeps its dtype."""
