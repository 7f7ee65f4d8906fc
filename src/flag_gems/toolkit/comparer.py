"""Whether a result is right: the one rule of the tests, the benchmarks, the tuner, `--check` and `verify`.

An element may be off by a few roundings of itself and of its ordinary neighbours, never of the largest
element alone. Errors that all lean one way get no such room. docs/architecture.md has the rule in full.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

TF32_STEP = 2.0**-10

_TIMES_PYTORCHS_ERROR = 4
_ROUNDINGS = {4: 16, 8: 256}
"""By bytes. Narrower types have a wider accumulator, and get two."""
_PEAK_OVER_DECILE = 2.5
"""Normal values reach about four standard deviations, and their top tenth begins at 1.64."""
_LARGEST_GAIN, _FEWEST_FOR_A_GAIN = 2.0**-7, 32
"""A factor that all elements share may have been rounded to bf16, twice."""
_LINE_SAMPLES, _SAMPLES, _SLICE = 128, 2**16, 2**24


@dataclass(frozen=True)
class Rounding:
    step: float
    """The relative spacing of the coarsest dtype that the computation passes through."""
    roundings: float
    fused: bool = False
    """Whether terms are rounded before they cancel, so that a small result carries its neighbours' error."""

    @classmethod
    def of(cls, *dtypes: torch.dtype, fused: bool = False) -> "Rounding":
        coarsest = max((x for x in dtypes if x.is_floating_point), key=lambda x: torch.finfo(x).eps)
        return cls(torch.finfo(coarsest).eps, _ROUNDINGS.get(coarsest.itemsize, 2), fused)


def difference(
    got: Tensor,
    exact: Tensor,
    rounding: Rounding,
    native: Tensor | None = None,
    slack: Callable[[], float] = lambda: 0.0,
    terms: Tensor | None = None,
) -> str | None:
    """What is wrong with `got`, if anything. `exact` is the best result at hand, of the same shape.

    `native` is PyTorch's in got's dtype, where `exact` is not. `slack` is a further error that is excused.
    Where each element is a difference, `terms` is the size of what cancels in it.
    """
    if not got.numel():
        return None
    if not got.is_floating_point():
        wanted = exact if native is None else native
        unequal = got != wanted
        count = int(unequal.sum())
        return _described(got, wanted, count, int(unequal.flatten().byte().argmax())) if count else None
    scales = _Scales(exact, got.dtype, rounding, native, terms)
    ours, gain = _as_matrix(got), _Gain()
    count, worst, excess = 0, 0, 0.0
    for rows in _slices(ours):
        part, truth, scale = (
            ours[rows].to(scales.real),
            scales.exact[rows].to(scales.real),
            scales.scale(rows),
        )
        right = _same(part, truth.to(got.dtype).to(scales.real))
        if scales.native is not None:
            right |= _same(part, scales.native[rows].to(scales.real))
        over = (part - truth).abs() - scales.allowed(rows, scale)
        over = over.nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(right, 0)
        if int((over > 0).sum()):
            over -= slack()
            count += int((over > 0).sum())
            if float(over.max()) > excess:
                excess, worst = float(over.max()), rows.start * ours.shape[1] + int(over.argmax())
        gain.add(part, truth, scale, None if scales.native is None else scales.native[rows])
    if count:
        return _described(got, exact if native is None else native, count, worst)
    if (excess := gain.excess()) and excess * scales.largest > slack():
        return f"is {gain.value:+.2%} off in every element, which rounding does not explain"
    return None


def allowed_error(exact: Tensor, rounding: Rounding, native: Tensor, moved: Tensor) -> Tensor:
    """For each element. `moved` is how far it moves when the inputs move by one rounding of a sum."""
    if not exact.numel():
        return torch.zeros(exact.shape, dtype=torch.float64)
    scales = _Scales(exact.double(), native.dtype, rounding, native)
    scale = scales.scale(slice(None))
    # More than a thousandth is a step in the function, not rounding.
    slack = torch.minimum(32 * _finite(_as_matrix(moved)), 1e-3 * scale)
    return (scales.allowed(slice(None), scale) + slack).view(exact.shape)


def leaning(got: Tensor, exact: Tensor, native: Tensor, allowed: Tensor) -> Tensor:
    """The elements that are off by a factor which all share, though each is within what is `allowed`."""
    gain = _Gain()
    gain.add(got.double(), exact.double(), exact.abs() + allowed / _LARGEST_GAIN + 1e-300, native)
    return ((got.double() - exact) * exact * gain.value > 0) & bool(gain.excess())


class _Scales:
    """The size that each element's rounding errors follow. Results are seen as matrices of their rows."""

    def __init__(
        self,
        exact: Tensor,
        dtype: torch.dtype,
        rounding: Rounding,
        native: Tensor | None,
        terms: Tensor | None = None,
    ) -> None:
        self._terms = _as_matrix(exact if terms is None else terms)
        self.exact, self.native = _as_matrix(exact), None if native is None else _as_matrix(native)
        self.real = torch.promote_types(torch.float32, exact.dtype if exact.itemsize > 1 else torch.float32)
        self._tiny, self._share = torch.finfo(dtype).tiny, rounding.roundings * rounding.step
        self.largest = max(float(self._sizes(self.exact[rows]).max()) for rows in _slices(self.exact))
        everywhere = self._sizes(_sampled(self.exact.flatten()[None], _SAMPLES))
        self._by_row = _quantile(everywhere, 0.5).expand(self.exact.shape[0])
        self._by_column = self._by_row[:1]
        if rounding.fused:
            rows, columns = (self._sizes(_sampled(x, _LINE_SAMPLES)) for x in (self.exact, self.exact.T))
            self._by_row, self._by_column = torch.maximum(_peak(rows), _peak(everywhere)), _peak(columns)
        if self.native is not None:
            own = [self._own_error(rows) / self.scale(rows) for rows in _slices(self.exact)]
            usual = float(_peak(_sampled(torch.cat(own).flatten()[None], _SAMPLES), skip_zeros=False))
            self._share = max(self._share, _TIMES_PYTORCHS_ERROR * usual)

    def scale(self, rows: slice) -> Tensor:
        neighbours = torch.maximum(self._by_row[rows, None], self._by_column)
        return (self._sizes(self._terms[rows]) + neighbours).clamp(max=self.largest) + self._tiny

    def allowed(self, rows: slice, scale: Tensor) -> Tensor:
        own = 0 if self.native is None else _TIMES_PYTORCHS_ERROR * self._own_error(rows)
        return scale * self._share + own

    def _own_error(self, rows: slice) -> Tensor:
        assert self.native is not None
        return self._sizes(self.native[rows].to(self.real) - self.exact[rows].to(self.real))

    def _sizes(self, x: Tensor) -> Tensor:
        return _finite(x.to(self.real).abs())


class _Gain:
    """A least-squares fit of error = gain * exact, with each element measured by its own scale."""

    def __init__(self) -> None:
        self._sums = [0.0] * 6

    def add(self, got: Tensor, exact: Tensor, scale: Tensor, native: Tensor | None) -> None:
        x, error = _finite(exact / scale), _finite((got - exact) / scale)
        own = torch.zeros_like(x) if native is None else _finite((native.to(x.dtype) - exact) / scale)
        weight, lean = x * x, x * error
        sums = [term.sum() for term in (weight, lean, x * own, weight * weight, weight * lean, lean * lean)]
        self._sums = [a + b for a, b in zip(self._sums, torch.stack(sums).tolist(), strict=True)]

    @property
    def value(self) -> float:
        return self._sums[1] / self._sums[0] if self._sums[0] else 0.0

    def excess(self) -> float:
        """Beyond PyTorch's own gain and four standard errors of the fit."""
        weight, _, own, weights, mixed, leans = self._sums
        if not weights or weight**2 / weights < _FEWEST_FOR_A_GAIN:
            return 0.0
        noise = math.sqrt(max(leans - 2 * self.value * mixed + self.value**2 * weights, 0)) / weight
        return max(abs(self.value) - _LARGEST_GAIN - abs(own) / weight - 4 * noise, 0.0)


def _as_matrix(x: Tensor) -> Tensor:
    return x.detach().reshape(-1, x.shape[-1] if x.ndim else 1)


def _slices(matrix: Tensor) -> Iterator[slice]:
    """So that the temporaries stay small beside a model's largest tensors."""
    height = max(_SLICE // matrix.shape[1], 1)
    return (slice(first, first + height) for first in range(0, matrix.shape[0], height))


def _sampled(lines: Tensor, count: int) -> Tensor:
    # An odd stride, which meets every place in a head or a tile.
    return lines[:, :: lines.shape[1] // count | 1]


def _quantile(sizes: Tensor, share: float, skip_zeros: bool = True) -> Tensor:
    """Of each line. Zeros, such as a mask leaves, say nothing of the other elements."""
    last = sizes.shape[1] - 1
    zeros = (sizes == 0).sum(1, keepdim=True).clamp(max=last * skip_zeros)
    return sizes.sort(1).values.gather(1, zeros + ((last - zeros) * share).long())[:, 0]


def _peak(sizes: Tensor, skip_zeros: bool = True) -> Tensor:
    """The largest that each line would hold without its outliers."""
    return _PEAK_OVER_DECILE * _quantile(sizes, 0.9, skip_zeros)


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(nan=0, posinf=0, neginf=0)


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _described(got: Tensor, wanted: Tensor, count: int, worst: int) -> str:
    place: list[int] = []
    for size in reversed(got.shape):
        worst, index = divmod(worst, size)
        place.insert(0, index)
    found = f"at {place} it is {got[tuple(place)].item()}, and PyTorch has {wanted[tuple(place)].item()}"
    return f"differs in {count} of {got.numel()} elements; {found}"


def layout_difference(got: Tensor | None, wanted: Tensor | None, strides: bool) -> str | None:
    if got is None or wanted is None:
        return (
            None if got is wanted else f"is {'missing' if got is None else 'there, where PyTorch has none'}"
        )
    if got.dtype != wanted.dtype:
        return f"has dtype {got.dtype}, not {wanted.dtype}"
    if got.shape != wanted.shape:
        return f"has shape {list(got.shape)}, not {list(wanted.shape)}"
    # The strides that address nothing differ between PyTorch's own kernels.
    pairs = zip(got.stride(), wanted.stride(), got.shape, strict=True)
    if strides and got.numel() and any(a != b and size > 1 for a, b, size in pairs):
        return f"has strides {list(got.stride())}, not {list(wanted.stride())}"
    return None
