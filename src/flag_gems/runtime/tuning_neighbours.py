"""Finds the measured shape classes that lie around one that was not measured."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

REACH = 4
"""How many times larger or smaller than its neighbours' a size may be."""

# A class's sizes are words such as "rows4096", and a tensor's first dimension in "float16[4096x64]".
_SIZE = re.compile(r"(\b(?:b|m|n|k|q|heads|rows|tokens|samples|channels|tensors|elements)|\[)(\d+)")
_WIDTH = re.compile(r"\bwidth(\d+)")


@dataclass(frozen=True)
class _Class:
    name: str
    kind: str
    """The name without its sizes: dtypes, layouts and options."""
    width: int
    """Of a row, or 0. PyTorch picks its kernel by this, so a margin changes with it far more."""
    sizes: tuple[int, ...]


def _parsed(name: str) -> _Class:
    width = _WIDTH.search(name)
    sizes = tuple(max(int(size), 1) for _, size in _SIZE.findall(name))
    return _Class(name, _WIDTH.sub("width", _SIZE.sub(r"\1", name)), int(width[1]) if width else 0, sizes)


class Neighbours:
    """Among one op's measured classes."""

    def __init__(self, measured: Iterable[str]) -> None:
        self._by_kind: dict[str, list[_Class]] = {}
        for each in map(_parsed, measured):
            self._by_kind.setdefault(each.kind, []).append(each)

    def of(self, shape_class: str) -> list[str]:
        """The nearest of its own width, or else of the next width on each side, if they are in reach."""
        wanted = _parsed(shape_class)
        alike = self._by_kind.get(wanted.kind, [])
        below = max((each.width for each in alike if each.width <= wanted.width), default=None)
        above = min((each.width for each in alike if each.width >= wanted.width), default=None)
        if below is None or above is None:
            return []
        found = [
            nearest
            for width in sorted({below, above})
            for nearest in _nearest(wanted, [each for each in alike if each.width == width])
        ]
        around = zip(wanted.sizes, *(each.sizes for each in found), strict=True)
        in_reach = all(min(theirs) / REACH <= own <= max(theirs) * REACH for own, *theirs in around)
        return [each.name for each in found] if in_reach else []


def _nearest(wanted: _Class, others: list[_Class]) -> list[_Class]:
    def distance(other: _Class) -> float:
        return math.prod(max(a, b) / min(a, b) for a, b in zip(wanted.sizes, other.sizes, strict=True))

    least = min(map(distance, others))
    return [other for other in others if math.isclose(distance(other), least)]
