"""Whether the host or the device bounds a call, from events around eager ones. Nothing waits for them."""

import math
from collections.abc import Callable

import torch

from flag_gems.fusion.replay import buckets, state
from flag_gems.fusion.replay.recorder import Results, Times
from flag_gems.runtime import policy

DEVICE_BOUND = "the device is busy without it"
MEASURING = "its first calls are being timed"

_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 12


class Pace:
    """Of calls that differ only in size. The host's time does not grow with that, and the device's does."""

    def __init__(self) -> None:
        self._largest_host_bound, self._smallest_device_bound = 0, math.inf
        self._samples: dict[int, list[Times]] = {}
        self.host_seconds = math.inf

    def why_not(self, size: int) -> str | None:
        if (size := buckets.round_up(size, 0)) in self._samples:
            self._judge(size)
        if size >= self._smallest_device_bound:
            return DEVICE_BOUND
        if size > self._largest_host_bound:
            return MEASURING
        return (
            None
            if self.host_seconds >= policy.LEAST_REPLAYED_HOST_SECONDS
            else "it takes the host less than a replay would"
        )

    def run(self, size: int, device: torch.device, function: Callable[[], Results]) -> Results:
        size = buckets.round_up(size, 0)
        if not self._largest_host_bound < size < self._smallest_device_bound:
            return function()
        results, times = state.recorder.timed(device, function)
        self._samples[size] = [*self._samples.get(size, [])[1 - _MOST_SAMPLES :], times]
        return results

    def _judge(self, size: int) -> None:
        done = [times for sample in self._samples[size] if (times := sample())]
        # One that compiled or planned looks host-bound, and is many times slower than the rest.
        host = min((x for x, _ in done), default=0.0)
        steady = [device for x, device in done if x < 2 * host]
        is_host_bound = len(steady) >= _FEWEST_SAMPLES and min(steady) <= policy.HOST_BOUND_SLACK * host
        if is_host_bound:
            self._largest_host_bound = max(self._largest_host_bound, size)
            self.host_seconds = min(self.host_seconds, host)
        elif len(steady) >= _MOST_SAMPLES // 2:  # Other work on the device may have held up the first few.
            self._smallest_device_bound = min(self._smallest_device_bound, size)
        else:
            return
        del self._samples[size]
