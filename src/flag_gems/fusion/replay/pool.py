"""Graphs that share memory, and the one rule that keeps them from overwriting each other.

A graph writes only memory that was free while it was recorded. So between a layer's forward pass and its
backward pass, a graph may run only if it was recorded between those two.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from flag_gems.fusion.replay.recorder import Recorder, Results
from flag_gems.runtime import stats


@dataclass(frozen=True)
class Graph:
    place: int
    """In the order of recording."""
    launch: Callable[[], None]
    calls: Sequence[tuple[stats.Counter, stats.OpStats]]

    def replay(self) -> None:
        self.launch()
        for counter, calls in self.calls:
            counter.add(calls)


class Waiting(Protocol):
    """A forward pass whose activations are in the pool."""

    span: tuple[int, float]
    """The places of its two graphs. The second is infinite until it is recorded."""

    def leave_pool(self) -> None:
        """Its backward pass then recomputes the activations."""

    def record_again(self) -> None:
        """Its graphs serve no later pass."""


class Pool:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.waiting: weakref.WeakSet[Any] = weakref.WeakSet()
        self._places = itertools.count()
        self._is_settled = True

    def record(self, function: Callable[[], Results]) -> tuple[Graph, Results]:
        self._is_settled = False
        with stats.uncounted() as counted:
            launch, results = self.recorder.record(function)
        calls = [(stats.counter(name), each) for name, each in counted.items()]
        return Graph(next(self._places), launch, calls), results

    def settle(self) -> None:
        """Once recording is over, what the eager calls beside it left cached is given back."""
        if not self._is_settled:
            self._is_settled = True
            torch.cuda.empty_cache()

    def overwritten_by(self, graph: Graph | None) -> list[Waiting]:
        """None stands for a graph that is yet to be recorded."""
        if graph is None:
            return [x for x in self.waiting if x.span[1] < math.inf]
        place = graph.place
        return [x for x in self.waiting if not x.span[0] < place <= x.span[1]]
