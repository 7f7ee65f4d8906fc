"""ATen's type promotion, and the rules by which elementwise ops differ in it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from flag_gems.ops.tile.dtypes import math_dtype
from flag_gems.ops.tile.sizes import ALL_DTYPES, ALL_FLOATS, INTEGERS, NUMERIC
from flag_gems.runtime.scalars import Scalar, kind_of
from flag_gems.runtime.specs import TensorSpec

Input = TensorSpec | Scalar


@dataclass(frozen=True)
class Rule:
    dtypes: Sequence[torch.dtype] = ALL_DTYPES
    """What the inputs may promote to."""
    result: Literal["common", "float", "bool"] = "common"
    """"float" turns integers into the default dtype before computing."""
    rounds_scalars: bool = True
    """Whether a number is rounded to a half tensor's dtype (`x == 0.1`) or keeps fp32 (`x * 0.1`)."""
    casts_out: bool = True
    """Whether `out=` may have another dtype than the result."""
    widens: bool = True
    """Whether half types are computed in fp32, and bool in int8."""
    swapped: bool = False
    """Whether the second input has the first say in the result's layout."""

    def common_dtype(self, inputs: Sequence[Input], default: torch.dtype) -> torch.dtype:
        common = result_type(inputs, default)
        return default if self.result == "float" and not common.is_floating_point else common

    def compute_dtype(self, common: torch.dtype) -> torch.dtype:
        if not self.widens:
            return common
        return torch.int8 if common == torch.bool else math_dtype(common)


ANY = Rule()
ARITHMETIC = Rule(rounds_scalars=False)
NUMBERS = Rule(NUMERIC)
FLOAT = Rule(ALL_FLOATS)
INT_TO_FLOAT = Rule(result="float")
TO_BOOL = Rule(result="bool")
BITS = Rule((*INTEGERS, torch.bool), widens=False)
SAME_NUMBER = replace(NUMBERS, casts_out=False)
SAME_FLOAT = replace(FLOAT, casts_out=False)


def result_type(inputs: Sequence[Input], default: torch.dtype) -> torch.dtype:
    """Tensors outrank 0-dim tensors, which outrank numbers, unless the lower rank is of a wider kind."""
    of_number = {bool: torch.bool, int: torch.int64, float: default}
    tensors = [x for x in inputs if isinstance(x, TensorSpec)]
    ranks = (
        [x.dtype for x in tensors if x.ndim],
        [x.dtype for x in tensors if not x.ndim],
        [of_number[kind_of(x)] for x in inputs if not isinstance(x, TensorSpec)],
    )
    promoted = [functools.reduce(torch.promote_types, dtypes) for dtypes in ranks if dtypes]
    return max(promoted, key=_kind)  # The first of equals.


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)
