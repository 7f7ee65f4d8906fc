"""What a scatter does with the values that meet in one element."""

from dataclasses import dataclass
from typing import Literal

import torch

from flag_gems.ops.tile.dtypes import math_dtype
from flag_gems.runtime.scalars import Scalar

Reduction = Literal["last", "sum", "prod", "mean", "amax", "amin"]


@dataclass(frozen=True)
class Combination:
    reduction: Reduction
    include_self: bool = True
    """Whether the element's old value takes part."""
    scale: Scalar | None = None
    """A factor for the values of a sum."""


REPLACE = Combination("last", include_self=False)
ADD = Combination("sum")


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """At least 32 bits, which is also what portable atomics need."""
    return math_dtype(dtype) if dtype.is_floating_point or dtype.itemsize >= 4 else torch.int32
