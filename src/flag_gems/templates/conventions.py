"""ATen's conventions: `dim` arguments, the strides of a result, and type promotion."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import Scalar, TensorSpec, dense_strides, kind_of
from flag_gems.templates.sizes import ALL_DTYPES, ALL_FLOATS, INTEGERS, NUMERIC, math_dtype

# ATen's conventions for `dim` arguments. One out of range is a decline, so that PyTorch raises.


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


# The strides that ATen gives to a result, worked out from those of its inputs.


def channels_last_order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def is_channels_last(x: TensorSpec) -> bool:
    """`x.is_contiguous(memory_format=torch.channels_last)`, or its 3-D form."""
    return x.ndim in (4, 5) and x.permute(*channels_last_order(x.ndim)).coalesced().strides in ((), (1,))


def suggested_order(x: TensorSpec) -> tuple[int, ...]:
    """`suggest_memory_format`, as an order for `Context.empty`: channels last if x's strides look like it."""
    plain = tuple(range(x.ndim))
    if x.ndim not in (4, 5) or not x.strides[1]:
        return plain
    least = 0
    for dim in reversed(channels_last_order(x.ndim)):
        # With all but the batch of size 1 the two formats have the same strides, and plain wins.
        if not x.shape[dim] or x.strides[dim] < least or (dim == 0 and least == x.strides[1]):
            return plain
        least = x.strides[dim] * x.shape[dim]
    return channels_last_order(x.ndim)


def preserved_strides(x: TensorSpec) -> tuple[int, ...]:
    """Those of `torch.empty_like(x)`."""
    return x.strides if x.packed else dense_strides(x.shape, _agreed_order(x.shape, [x.strides]))


def elementwise_strides(shape: Sequence[int], inputs: Sequence[TensorSpec]) -> tuple[int, ...]:
    """TensorIterator's: the inputs' memory order, the earlier input deciding where two disagree."""
    if all(x.shape == tuple(shape) for x in inputs):
        if all(x.contiguous for x in inputs):
            return dense_strides(shape)
        if len(shape) == 4 and all(map(is_channels_last, inputs)):
            return dense_strides(shape, channels_last_order(4))
        if all(x.packed and x.strides == inputs[0].strides for x in inputs):
            return inputs[0].strides
    return dense_strides(shape, _agreed_order(shape, [_broadcast_strides(x, shape) for x in inputs]))


def _broadcast_strides(x: TensorSpec, shape: Sequence[int]) -> list[int]:
    """Unlike `expand`, it keeps the stride of a dimension that has one element in `shape` too."""
    own = zip(x.shape, x.strides, shape[len(shape) - x.ndim :], strict=True)
    return [0] * (len(shape) - x.ndim) + [stride if size == wanted else 0 for size, stride, wanted in own]


def _agreed_order(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[int]:
    def outer_than(first: int, second: int) -> bool | None:
        for own in strides:
            if own[first] and own[second]:
                if own[first] != own[second]:
                    return own[first] > own[second]
                if shape[first] > shape[second]:
                    return True
        return None

    # The comparison is not transitive, so only ATen's own insertion sort gives ATen's answer.
    inner_first = list(reversed(range(len(shape))))
    for moving in range(1, len(shape)):
        for other in reversed(range(moving)):
            verdict = outer_than(inner_first[other], inner_first[moving])
            if verdict:
                inner_first[other], inner_first[moving] = inner_first[moving], inner_first[other]
                moving = other
            elif verdict is not None:
                break
    return inner_first[::-1]


# ATen's type promotion, and the rules by which elementwise ops differ in it.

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


def per_axis(values: Sequence[int], rank: int) -> tuple[int, ...]:
    """One value stands for all."""
    require(len(values) in (1, rank), "a list has the wrong length")
    return tuple(values) * (rank // len(values))


def in_3d(x: TensorSpec, rank: int) -> TensorSpec:
    """With axes of one element before the last `rank`, to make three."""
    for _ in range(3 - rank):
        x = x.unsqueeze(x.ndim - rank)
    return x


def split_dim(x: TensorSpec, dim: int, outer: int, inner: int) -> TensorSpec:
    shape = (*x.shape[:dim], outer, inner, *x.shape[dim + 1 :])
    return x.view(shape, (*x.strides[:dim], inner * x.strides[dim], *x.strides[dim:]))
