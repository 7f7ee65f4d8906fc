"""How many calls of each op ran on Triton, and why the others did not."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field


@dataclass(frozen=True)
class OpStats:
    triton: int = 0
    native: int = 0
    reasons: dict[str, int] = field(default_factory=dict)
    """Why calls went to PyTorch, each with its count."""


class Counter:
    __slots__ = ("passed_over", "providers", "reasons", "triton")

    def __init__(self) -> None:
        self.triton = 0
        self.reasons: collections.defaultdict[str, int] = collections.defaultdict(int)
        # Noted when a call is planned, not when it runs, so a reset leaves these two.
        self.providers: set[str] = set()
        self.passed_over: set[tuple[str, str]] = set()

    def add(self, calls: OpStats) -> None:
        self.triton += calls.triton
        for reason, count in calls.reasons.items():
            self.reasons[reason] += count


class _Stats(dict[str, OpStats]):
    def __missing__(self, name: str) -> OpStats:
        return OpStats()


_counters: dict[str, Counter] = {}
is_counting = True
collectors: list[Callable[[], None]] = []
"""Each adds to the counters the calls that ran no Python."""
turned_off: dict[str, str] = {}
"""Features that cannot work with what is installed, each with the cause."""
on_reset: list[Callable[[], None]] = [turned_off.clear]


def counter(name: str) -> Counter:
    return _counters.setdefault(name, Counter())


def stats() -> dict[str, OpStats]:
    """A snapshot of the ops called since the last reset. Any other name gives a record of zeros."""
    _collect()
    snapshot = _Stats()
    for name, counts in sorted(_counters.items()):
        reasons = dict(counts.reasons)
        if counts.triton or reasons:
            snapshot[name] = OpStats(counts.triton, sum(reasons.values()), reasons)
    return snapshot


def _collect() -> None:
    for collect in collectors:
        collect()


def reset_stats() -> None:
    _reset_counters()
    for reset in on_reset:
        reset()


def _reset_counters() -> None:
    _collect()
    for counts in _counters.values():
        counts.triton = 0
        counts.reasons.clear()


@contextlib.contextmanager
def uncounted() -> Iterator[dict[str, OpStats]]:
    """The calls made meanwhile are not counted. Once the block has ended, what it gives holds them."""
    global is_counting
    before, was_counting, is_counting = stats(), is_counting, False
    _reset_counters()
    made: dict[str, OpStats] = {}
    try:
        yield made
    finally:
        is_counting = was_counting
        made.update(stats())
        _reset_counters()
        for name, record in before.items():
            _counters[name].add(record)
