import collections
import itertools

import pytest

from flag_gems.toolkit.measure.clocks import DeviceClock, HostClock, interleaved, medians

US = 1e-6


class Queue:
    """A device in simulated time: work starts once it is queued and the work before it has ended."""

    def __init__(queue):
        queue.host = queue.device = 0.0
        queue.log = []

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self):
                self.moment = queue.run("event", host=3 * US, device=0)

            def elapsed_time(self, end):
                assert queue.host >= end.moment, "read before the device reached the event"
                return (end.moment - self.moment) * 1000

        queue.Event = Event

    def run(self, name, host, device):
        self.log.append(name)
        self.host += host
        self.device = max(self.device, self.host) + device
        return self.device

    def kernel(self, name, host, device):
        return lambda: self.run(name, host * US, device * US)

    def synchronize(self):
        self.host = max(self.host, self.device)

    def now(self):
        return self.host


@pytest.mark.parametrize("host", [5, 80, 900])
def test_device_time_leaves_out_the_hosts_and_starts_from_a_cold_cache(host):
    queue = Queue()
    clock = DeviceClock(queue, queue.kernel("flush", 5, 90), queue.now)
    calls = {"short": queue.kernel("timed", host, 12), "long": queue.kernel("timed", 5, 400)}
    samples = interleaved(clock, calls, 0.02, queue.now)
    assert samples["short"] == pytest.approx([12 * US] * len(samples["short"]))
    assert medians(samples)["long"] == pytest.approx(400 * US)
    triples = list(zip(queue.log, queue.log[1:], queue.log[2:], strict=False))
    assert {first for first, *rest in triples if rest == ["event", "timed"]} <= {"flush", "timed"}
    assert triples.count(("flush", "event", "timed")) >= 2 * len(samples["long"])


def test_host_time_leaves_out_the_devices():
    queue = Queue()
    calls = {"light": queue.kernel("light", 7, 5000), "heavy": queue.kernel("heavy", 40, 1)}
    found = medians(interleaved(HostClock(queue, now=queue.now), calls, 0.5, queue.now))
    assert found == pytest.approx({"light": 7 * US, "heavy": 40 * US})


class Drifting:
    """A chip that slows by 1% with each call."""

    def __init__(self):
        self.calls = 0

    def seconds(self, calls):
        self.last = [call() for call in calls]
        self.calls += len(calls)
        return [1 + 0.01 * n for n in range(self.calls - len(calls), self.calls)]


def test_sides_take_turns_so_that_drift_and_order_favour_none():
    clock = Drifting()
    calls = {name: lambda name=name: name for name in "abc"}
    found = medians(interleaved(clock, calls, 180, lambda: clock.calls))
    assert max(found.values()) / min(found.values()) < 1.01
    follows = collections.Counter(itertools.pairwise(clock.last))
    assert all(follows[pair] >= 20 for pair in itertools.permutations("abc", 2))


@pytest.mark.parametrize(("seconds", "rounds"), [(0, 1), (1, 5), (60, 30), (10**6, 200)])
def test_the_number_of_rounds_follows_the_time_allowed(seconds, rounds):
    clock = Drifting()
    samples = interleaved(clock, {"a": lambda: 0, "b": lambda: 1}, seconds, lambda: clock.calls)
    assert [len(values) for values in samples.values()] == [rounds] * 2
