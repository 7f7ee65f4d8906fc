"""Sets each call's work against the least possible."""

import collections
from dataclasses import dataclass

from flag_gems.backends import Target
from flag_gems.runtime.policy import device_seconds
from flag_gems.toolkit.audit.calls import moved_bytes
from flag_gems.toolkit.roofline.steps import Call, Footprint


@dataclass(frozen=True)
class Line:
    """Totals over the calls of one op at one shape."""

    op: str
    shapes: str
    calls: int
    kernels: list[str]
    """Of one call; none if PyTorch would compute it."""
    flops: int
    moved_bytes: int
    least_bytes: int
    bound: str
    share: float
    """Of the step, if every call ran at a round figure for the chip's arithmetic or its bandwidth."""


def listing(footprint: Footprint, target: Target) -> list[Line]:
    groups: dict[tuple[object, ...], list[Call]] = collections.defaultdict(list)
    for call in footprint.calls:
        groups[call.name, call.shapes, _work(call)].append(call)
    total = sum(device_seconds(*_work(call)[:2], target) for call in footprint.calls)
    return sorted((_line(calls, total, target) for calls in groups.values()), key=lambda line: -line.share)


def _work(call: Call) -> tuple[int, int, int]:
    return (call.plan.flops, moved_bytes(call.plan), call.plan.least_bytes) if call.plan else (0, 0, 0)


def _line(calls: list[Call], total: float, target: Target) -> Line:
    first = calls[0]
    flops, moved, least = (len(calls) * amount for amount in _work(first))
    kernels = [launch.kernel.fn.__name__ for launch in first.plan.launches] if first.plan else []
    bound = "arithmetic" if device_seconds(flops, 0, target) > device_seconds(0, moved, target) else "memory"
    share = device_seconds(flops, moved, target) / total
    return Line(first.name, first.shapes, len(calls), kernels, flops, moved, least, bound, share)
