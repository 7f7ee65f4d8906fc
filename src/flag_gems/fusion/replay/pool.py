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

Span = tuple[int, float]
"""The places of a layer's two graphs. The second is infinite until it is recorded."""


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

    recording: Any

    def leave_pool(self) -> None:
        """Its backward pass then recomputes the activations."""

    def record_again(self) -> None:
        """Its graphs serve no later pass."""


class Pool:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._spans: dict[weakref.ref[Waiting], Span] = {}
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

    def hold(self, waiting: Waiting, span: Span) -> None:
        """Until it is let go or freed."""
        spans = self._spans
        spans[weakref.ref(waiting, lambda freed: spans.pop(freed, None))] = span

    def let_go(self, waiting: Waiting) -> None:
        self._spans.pop(weakref.ref(waiting), None)

    def waiting(self) -> list[Waiting]:
        return _alive(list(self._spans))

    def overwritten_by(self, graph: Graph | None) -> list[Waiting]:
        """None stands for a graph that is yet to be recorded."""
        spans = self._spans.copy().items()
        if graph is None:
            return _alive([x for x, (_, last) in spans if last < math.inf])
        place = graph.place
        return _alive([x for x, (first, last) in spans if not first < place <= last])


def _alive(references: Sequence[weakref.ref[Waiting]]) -> list[Waiting]:
    return [x for reference in references if (x := reference())]
