"""What a planner sees of a call: the metadata of its tensors and scalars, never their data."""

import math
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

ALIGNMENT = 16
"""Bytes; what wide loads and TMA ask of an address."""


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


RAGGED_ROWS = 2**30


@dataclass(frozen=True, slots=True)
class DescriptorSpec:
    """A tensor that a kernel moves in blocks through TMA."""

    tensor: TensorSpec
    block: tuple[int, ...]
    ragged: bool = False
    """Whether each load says where the rows end, and gets zeros past that.

    TMA checks only the bounds of a dimension. So the rows' dimension has RAGGED_ROWS places, which end at
    row `end`: a load is at [RAGGED_ROWS, end, ..., RAGGED_ROWS - end + row, col]. The two dimensions in front
    bring that address back to the row, modulo 2^64.
    """
    swizzle: int | None = None
    """Bytes. Only a Gluon kernel has one, since it names its own layouts in shared memory."""

    @property
    def geometry(self) -> tuple[list[int], list[int], list[int]]:
        """The shape, the strides and the block that TMA is given."""
        shape, strides, block = self.tensor.shape, self.tensor.strides, self.block
        if not self.ragged:
            return [*shape], [*strides], [*block]
        return (
            [RAGGED_ROWS + 1, RAGGED_ROWS + 1, *shape[:-2], RAGGED_ROWS, shape[-1]],
            [2**64 // RAGGED_ROWS - strides[-2], strides[-2], *strides],
            [1, 1, *block],
        )


def describable(tensor: TensorSpec) -> bool:
    """Whether TMA can address it: aligned rows that are contiguous and not broadcast."""
    if not tensor.numel or not tensor.aligned or tensor.strides[-1] != 1 or max(tensor.shape) >= 2**31:
        return False
    outer = zip(tensor.shape[:-1], tensor.strides[:-1], strict=True)
    return all(
        size == 1 or (stride >= tensor.shape[-1] and stride * tensor.dtype.itemsize % ALIGNMENT == 0)
        for size, stride in outer
    )


# What a planner may know of a run-time scalar: its type, and the range that it lies in.

Scalar = ScalarSpec | float
"""A run-time scalar, or a plain number: a constant, or an argument left at its default."""

_LARGEST = (65504.0, 2.0**63, torch.finfo(torch.bfloat16).max, torch.finfo(torch.float32).max, math.inf)
_INTEGERS = (-(2**31), -32768, -255, -128, -1, 0, 1, 127, 255, 32767, 2**31 - 1)
EDGES = tuple(sorted(map(float, (*_INTEGERS, *_LARGEST, *(-edge for edge in _LARGEST)))))
"""Where ATen starts to treat a scalar differently: 0 and 1 have meanings, and the rest overflow a dtype.

cpp/src/core/key.cpp has the same list.
"""


def scalar_spec(slot: int, value: float) -> ScalarSpec:
    if value != value:
        return ScalarSpec(slot, float, math.nan, math.nan)
    low, high = EDGES[bisect_right(EDGES, value) - 1], EDGES[bisect_left(EDGES, value)]
    return ScalarSpec(slot, type(value), low, high)


def kind_of(scalar: Scalar) -> type:
    return scalar.kind if isinstance(scalar, ScalarSpec) else type(scalar)


def bounds(scalar: Scalar) -> tuple[float, float]:
    return (scalar.low, scalar.high) if isinstance(scalar, ScalarSpec) else (scalar, scalar)


def within(scalar: Scalar, least: float, most: float = math.inf) -> bool:
    """Exact when both limits are among EDGES. NaN is within nothing."""
    low, high = bounds(scalar)
    return least <= low and high <= most


def fits(scalar: Scalar, dtype: torch.dtype) -> bool:
    """Whether ATen would convert it to `dtype` with no overflow error."""
    if dtype == torch.bool:
        return True
    low, high = bounds(scalar)
    if dtype.is_floating_point:
        largest = math.inf if dtype == torch.float64 else torch.finfo(dtype).max
        return low != low or (low == high and math.isinf(low)) or within(scalar, -largest, largest)
    limits = torch.iinfo(dtype)
    wraps = dtype == torch.uint8 and kind_of(scalar) is not float
    most = 2**63 if dtype == torch.int64 else limits.max
    return within(scalar, -255 if wraps else limits.min, most) and low < 2**63


class DoubleBits(int):
    """A kind of scalar: a float's 64 bits, as an integer. Triton rounds a float argument to 32."""

    def __new__(cls, value: float) -> int:  # type: ignore[misc]
        return struct.unpack("q", struct.pack("d", value))[0]


# Whether writing one tensor can change another, judged from metadata. Doubt counts as overlap.


def overlaps_itself(tensor: TensorSpec) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.strides, tensor.shape, strict=True)):
        if size > 1:
            if stride < reach:
                return bool(tensor.numel)
            reach += stride * (size - 1)
    return False


def share_storage(a: TensorSpec, b: TensorSpec) -> bool:
    return a.storage is not None and a.storage == b.storage


def same_elements(a: TensorSpec, b: TensorSpec) -> bool:
    same_layout = a.shape == b.shape and a.expand(a.shape).strides == b.expand(b.shape).strides
    return share_storage(a, b) and a.start == b.start and a.dtype == b.dtype and same_layout


def overlap(a: TensorSpec, b: TensorSpec) -> bool:
    if not share_storage(a, b) or not a.numel or not b.numel:
        return False
    if a.start > b.start:
        a, b = b, a
    gap = b.start - a.start
    if gap >= a.span * a.dtype.itemsize:
        return False
    # Slices of one packed projection interleave: each keeps to its own window of every row.
    periods = (stride * a.dtype.itemsize for stride in a.strides if stride)
    return not any(_window(a, period) <= gap % period <= period - _window(b, period) for period in periods)


def _window(tensor: TensorSpec, period: int) -> int:
    """The bytes that it reaches within each `period` bytes."""
    size = tensor.dtype.itemsize
    steps = zip(tensor.shape, tensor.strides, strict=True)
    return size + sum((count - 1) * stride * size for count, stride in steps if stride * size % period)
