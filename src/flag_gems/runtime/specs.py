"""What a planner sees of a call: the metadata of its tensors and scalars, never their data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

ALIGNMENT = 16
"""Bytes; what wide loads and the copy engine ask of an address."""


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides that pack `shape` with no gaps, `order` listing its dimensions from the outermost in."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A view of one of a plan's slots: an argument of the call or a buffer that the plan allocates."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    slot: int = -1
    offset: int = 0
    """Elements from the slot's first."""
    address: int = 0
    """Of the slot's first element: exact between slots of one `storage`, else modulo ALIGNMENT."""
    storage: int | None = None
    """Equal for arguments that share memory; None if this one shares none with a written argument."""
    on_host: bool = False
    """A 0-dim CPU tensor beside device tensors."""

    @classmethod
    def dense(
        cls, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
    ) -> "TensorSpec":
        return cls(tuple(shape), dense_strides(shape, order), dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Elements from the first to just past the last."""
        if not self.numel:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        """Bytes that reading it once must move; broadcast dimensions count once."""
        distinct = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride or not size)
        return math.prod(distinct) * self.dtype.itemsize

    @property
    def start(self) -> int:
        return self.address + self.offset * self.dtype.itemsize

    @property
    def aligned(self) -> bool:
        return self.start % ALIGNMENT == 0

    @property
    def contiguous(self) -> bool:
        return not self.numel or self.coalesced().strides in ((), (1,))

    @property
    def packed(self) -> bool:
        """Whether it is contiguous in some order of its dimensions: ATen's "non-overlapping and dense"."""
        return self.permute(*self.order).contiguous

    @property
    def order(self) -> tuple[int, ...]:
        """Its dimensions from the outermost in memory to the innermost, as `torch.empty_like` keeps them."""
        moving = [dim for dim in range(self.ndim) if self.strides[dim] and self.shape[dim] > 1]
        ranked = iter(sorted(moving, key=lambda dim: -self.strides[dim]))
        return tuple(next(ranked) if dim in moving else dim for dim in range(self.ndim))

    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "TensorSpec":
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + offset)

    def permute(self, *dims: int) -> "TensorSpec":
        return self.view([self.shape[dim] for dim in dims], [self.strides[dim] for dim in dims])

    def transpose(self, first: int, second: int) -> "TensorSpec":
        dims = list(range(self.ndim))
        dims[first], dims[second] = dims[second], dims[first]
        return self.permute(*dims)

    def narrow(self, dim: int, start: int, length: int) -> "TensorSpec":
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self.view(shape, self.strides, start * self.strides[dim])

    def unsqueeze(self, dim: int) -> "TensorSpec":
        shape, strides = self.shape, self.strides
        return self.view((*shape[:dim], 1, *shape[dim:]), (*strides[:dim], 0, *strides[dim:]))

    def broadcasts_to(self, shape: Sequence[int]) -> bool:
        pairs = zip(reversed(self.shape), reversed(shape), strict=False)
        return self.ndim <= len(shape) and all(own in (1, wanted) for own, wanted in pairs)

    def expand(self, shape: Sequence[int]) -> "TensorSpec":
        """Broadcasts; dimensions of one element get stride 0, so that theirs never causes a compilation."""
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, [0] * (len(shape) - self.ndim) + own)

    def coalesced(self) -> "TensorSpec":
        """The same elements in the same order, in as few dimensions as the strides allow."""
        shape: list[int] = []
        strides: list[int] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 1:
                continue
            if shape and strides[-1] == size * stride:
                shape[-1], strides[-1] = shape[-1] * size, stride
            else:
                shape.append(size)
                strides.append(stride)
        return self.view(shape, strides)

    def as_matrix(self, split: int) -> "TensorSpec | None":
        """Dimensions before `split` as rows and the rest as columns, if that is a view."""
        rows = self.view(self.shape[:split], self.strides[:split]).coalesced()
        columns = self.view(self.shape[split:], self.strides[split:]).coalesced()
        if rows.ndim > 1 or columns.ndim > 1:
            return None
        return self.view((rows.numel, columns.numel), (sum(rows.strides), sum(columns.strides)))


@dataclass(frozen=True, slots=True)
class ScalarSpec:
    """A number that is read at each call, so that changing it does not miss the plan cache."""

    slot: int
    kind: type
    low: float = -math.inf
    high: float = math.inf
    """Its value if the two are equal; else it lies strictly between them. Both are NaN for NaN."""

    def to(self, kind: type) -> "ScalarSpec":
        return replace(self, kind=kind)


def equals(scalar: ScalarSpec | float, value: Literal[-1, 0, 1]) -> bool:
    """An argument left at its default reaches the planner as a plain number."""
    return scalar.low == scalar.high == value if isinstance(scalar, ScalarSpec) else scalar == value


@dataclass(frozen=True, slots=True)
class GeneratorSpec:
    """A `generator=` argument."""

    slot: int


@dataclass(frozen=True, slots=True)
class DescriptorSpec:
    """A tensor that a kernel moves in blocks through the copy engine (TMA)."""

    tensor: TensorSpec
    block: tuple[int, ...]


def describable(tensor: TensorSpec) -> bool:
    """Whether the copy engine can address it: aligned rows that are contiguous and not broadcast."""
    if not tensor.numel or not tensor.aligned or tensor.strides[-1] != 1 or max(tensor.shape) >= 2**31:
        return False
    outer = zip(tensor.shape[:-1], tensor.strides[:-1], strict=True)
    return all(
        size == 1 or (stride >= tensor.shape[-1] and stride * tensor.dtype.itemsize % ALIGNMENT == 0)
        for size, stride in outer
    )
