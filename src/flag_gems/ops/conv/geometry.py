"""Brings every convolution, transposed or not, and every input gradient to one form: a correlation in 3-D."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec


@dataclass(frozen=True)
class Axis:
    """Position p of the result reads the source at `start + p * stride + tap * dilation`."""

    stride: int = 1
    start: int = 0
    dilation: int = 1

    def positions(self, size: int, taps: int) -> int:
        """How many windows fit a source that is padded alike at both ends."""
        return (size - 2 * self.start - (taps - 1) * self.dilation - 1) // self.stride + 1


@dataclass(frozen=True)
class Correlation:
    """result[n, g, o, p] = the sum over i and taps t of source[n, g, i, axes(p, t)] * weight[g, o, i, t]."""

    source: TensorSpec
    weight: TensorSpec
    result: TensorSpec
    axes: tuple[Axis, ...]

    @property
    def groups(self) -> int:
        return self.weight.shape[0]

    @property
    def outputs(self) -> int:
        return self.weight.shape[1]

    @property
    def inputs(self) -> int:
        return self.weight.shape[2]

    @property
    def taps(self) -> int:
        return math.prod(self.weight.shape[3:])

    @property
    def positions(self) -> int:
        """Of the result, in all of the batch."""
        return self.result.shape[0] * math.prod(self.result.shape[3:])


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


def grouped(x: TensorSpec, dim: int, groups: int) -> TensorSpec:
    """An image or a weight as a Correlation has it, with the channels in `dim` divided into groups."""
    return split_dim(in_3d(x, x.ndim - 2), dim, groups, x.shape[dim] // groups)


def adjoint_phases(forward: Correlation) -> Iterator[Correlation]:
    """The correlations that compute `forward.source` from `forward.result`.

    Positions that are equal modulo the stride meet the same taps, so each such phase is a dense correlation
    with a part of the filter, and no product is spent on the zeros between strides. A phase may have no taps.
    """
    sizes = forward.source.shape[3:]
    for phase in itertools.product(
        *(range(min(axis.stride, size)) for axis, size in zip(forward.axes, sizes, strict=True))
    ):
        weight, result, axes = forward.weight.transpose(1, 2), forward.source, []
        for dim, (axis, first) in enumerate(zip(forward.axes, phase, strict=True), start=3):
            period = axis.stride // math.gcd(axis.stride, axis.dilation)
            distances = (first - axis.start - tap * axis.dilation for tap in range(period))
            tap, distance = next(
                (found for found in enumerate(distances) if found[1] % axis.stride == 0),
                (weight.shape[dim], 0),
            )
            weight, result = _every(weight, dim, tap, period), _every(result, dim, first, axis.stride)
            axes.append(Axis(1, distance // axis.stride, -period * axis.dilation // axis.stride))
        yield Correlation(forward.result, weight, result, tuple(axes))


def _every(x: TensorSpec, dim: int, first: int, step: int) -> TensorSpec:
    shape, strides = list(x.shape), list(x.strides)
    shape[dim], strides[dim] = len(range(first, shape[dim], step)), strides[dim] * step
    return x.view(shape, strides, first * x.strides[dim])
