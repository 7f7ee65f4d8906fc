"""One result against what was expected of it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from flag_gems.toolkit.comparer import leaning
from flag_gems.toolkit.verify.execution import is_poison
from flag_gems.toolkit.verify.trials import Expected


@dataclass(frozen=True)
class Worst:
    index: list[int]
    got: str
    expected: str
    """Both are text, since JSON has no NaN."""
    tile: str | None


@dataclass(frozen=True)
class Comparison:
    result: int
    elements: int
    max_error: float
    mean_error: float
    """Both are absolute, over the elements that are finite on both sides."""
    mismatches: int
    unwritten: int
    worst: Worst
    right_tiles: int
    """How many programs wrote nothing wrong; 0 if that is not known."""
    only_last_tile: bool


def compare(result: int, got: Tensor, expected: Expected, owners: Tensor | None) -> Comparison:
    """`got` is on the CPU and has elements. `owners` says which program wrote each."""
    ours, exact = got.double(), expected.exact.double()
    error = (ours - exact).abs()
    right = _same(got, expected.native) | _same(got, expected.exact.to(got.dtype))
    if got.is_floating_point():
        right |= error <= expected.allowed
        if right.all():
            right = ~leaning(got, exact, expected.native, expected.allowed)
    unwritten = is_poison(got) & (~right if owners is None else ~right | (owners < 0))
    wrong = ~right | unwritten
    finite = error[error.isfinite()]
    severity = (error / (expected.allowed + 1e-300)).nan_to_num(nan=math.inf)
    ranking = severity.masked_fill(~wrong, -1) if wrong.any() else error.nan_to_num(nan=-1, posinf=-1)
    index = tuple(int(x) for x in torch.unravel_index(ranking.argmax(), got.shape)) if got.ndim else ()
    tile = None if owners is None else _tile(owners, index)
    return Comparison(
        result=result,
        elements=got.numel(),
        max_error=float(finite.max()) if finite.numel() else 0.0,
        mean_error=float(finite.mean()) if finite.numel() else 0.0,
        mismatches=int(wrong.sum()),
        unwritten=int(unwritten.sum()),
        worst=Worst(list(index), _spelled(got[index]), _spelled(expected.exact[index]), tile),
        right_tiles=0 if owners is None else len(owners.unique()) - len(owners[wrong].unique()),
        only_last_tile=owners is not None and bool(_in_last_tiles(owners)[wrong].all()),
    )


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _spelled(x: Tensor) -> str:
    return f"{x.item():.9g}" if x.is_floating_point() else str(x.item())


def _tile(owners: Tensor, index: tuple[int, ...]) -> str:
    if (program := int(owners[index])) < 0:
        return "which no program wrote"
    places = (owners == program).nonzero()
    first, last = places[0].tolist(), places[-1].tolist()
    return f"in the tile of program {program} of 0..{int(owners.max())}, from {first} to {last}"


def _in_last_tiles(owners: Tensor) -> Tensor:
    """The last program's tile, those that an edge cuts short, and what lies beyond them all."""
    covered = owners >= 0
    sizes = owners[covered].bincount()
    last = covered & ((owners == owners.max()) | (sizes[owners.clamp(min=0)] < sizes.max()))
    # Beyond them in memory, or along any dimension.
    places = torch.ones(owners.shape, dtype=torch.bool).nonzero()
    places = torch.cat([places, places @ torch.tensor(owners.stride(), dtype=torch.int64)[:, None]], 1)
    beyond = (places > places[covered.flatten()].amax(0)).any(1)
    return last | beyond.view(owners.shape)
