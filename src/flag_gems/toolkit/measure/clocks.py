"""Device time and host time, which are separate figures."""

import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch

from flag_gems.backends import Target, active_backend, device_module
from flag_gems.runtime.baseline import Call

Name = TypeVar("Name", bound=Hashable)

_FLUSH_BYTES = 2**28
"""Several times the last-level cache of an H100 or a B200, and all of an MI300X's."""
_MOST_FLUSHES = 64
_LEAST_ROUNDS, _MOST_ROUNDS = 5, 200


class Clock(Protocol):
    def seconds(self, calls: Sequence[Call]) -> list[float]:
        """Makes the calls in this order, and returns how long each took."""


def interleaved(
    clock: Clock,
    calls: Mapping[Name, Call],
    seconds: float,
    now: Callable[[], float] = time.perf_counter,
) -> dict[Name, list[float]]:
    """Samples of each call, taken in turns for about `seconds`, so that drift touches all alike.

    With no seconds, it takes one sample of each.
    """
    names = list(calls)

    def take(rounds: int) -> dict[Name, list[float]]:
        # Each round starts one place later, and every other one runs backwards: a call leaves the chip
        # warmer or cooler for the next, so none may always follow the same one.
        turns = [names[n % len(names) :] + names[: n % len(names)] for n in range(rounds)]
        order = [name for n, turn in enumerate(turns) for name in turn[:: -1 if n // len(names) % 2 else 1]]
        samples: dict[Name, list[float]] = {name: [] for name in names}
        for name, sample in zip(order, clock.seconds([calls[name] for name in order]), strict=True):
            samples[name].append(sample)
        return samples

    if not seconds:
        return take(1)
    take(1)  # Compiles, loads, and fills the allocator.
    start = now()
    take(1)
    rounds = min(max(int(seconds / max(now() - start, 1e-6)), _LEAST_ROUNDS), _MOST_ROUNDS)
    take(rounds // 4)  # Lets the chip's clock settle.
    return take(rounds)


def medians(samples: Mapping[Name, Sequence[float]]) -> dict[Name, float]:
    return {name: statistics.median(values) for name, values in samples.items()}


class DeviceClock:
    """Time on the device alone, between two events, starting from a cold cache."""

    def __init__(self, module: Any, flush: Call, now: Callable[[], float] = time.perf_counter) -> None:
        self._module, self._flush, self._now = module, flush, now
        flush()
        self._flush_seconds = max(min(self._between_events([(flush, 2)] * 5)), 1e-6)

    def seconds(self, calls: Sequence[Call]) -> list[float]:
        flushes = {call: self._flushes_to_hide(call) for call in dict.fromkeys(calls)}
        return self._between_events([(call, flushes[call]) for call in calls])

    def _flushes_to_hide(self, call: Call) -> int:
        """The device must stay busy until the host has queued the whole call, or it would time the host."""
        self._module.synchronize()
        start = self._now()
        call()
        return min(1 + math.ceil(1.5 * (self._now() - start) / self._flush_seconds), _MOST_FLUSHES)

    def _between_events(self, steps: Sequence[tuple[Call, int]]) -> list[float]:
        events = [[self._module.Event(enable_timing=True) for _ in range(2)] for _ in steps]
        for (call, flushes), (start, end) in zip(steps, events, strict=True):
            for _ in range(flushes):
                self._flush()
            start.record()
            call()
            end.record()
        self._module.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in events]


class HostClock:
    """How long a call keeps the host, with a queue too short ever to make it wait for the device."""

    def __init__(self, module: Any, repeats: int = 20, now: Callable[[], float] = time.perf_counter) -> None:
        self._module, self._repeats, self._now = module, repeats, now

    def seconds(self, calls: Sequence[Call]) -> list[float]:
        samples = []
        for call in calls:
            self._module.synchronize()
            start = self._now()
            for _ in range(self._repeats):
                call()
            samples.append((self._now() - start) / self._repeats)
        self._module.synchronize()
        return samples


class _NoDevice:
    """Events for the interpreter, so that a dry run takes the same path. Nothing keeps their readings."""

    class Event:
        def __init__(self, enable_timing: bool) -> None:
            self.moment = 0.0

        def record(self) -> None:
            self.moment = time.perf_counter()

        def elapsed_time(self, end: Any) -> float:
            return (end.moment - self.moment) * 1000

    def synchronize(self) -> None:
        """The interpreter returns when it has finished."""


def device_clock(device: torch.device) -> DeviceClock:
    """For the current device of this type."""
    if device.type == "cpu":
        return DeviceClock(_NoDevice(), torch.empty(16).zero_)
    buffer = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)
    return DeviceClock(torch.get_device_module(device), buffer.zero_)


# The device that this process measures on.


def local_device() -> torch.device:
    backend = active_backend()
    if backend.interpreted:
        return torch.device("cpu")
    return torch.device(backend.device, device_module(backend).current_device())


def training_dtype(target: Target) -> torch.dtype:
    return torch.bfloat16 if "bfloat16" in target.dtypes else torch.float16
