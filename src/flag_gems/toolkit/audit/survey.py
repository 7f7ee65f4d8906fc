"""Inspects each distinct kernel that a list of calls launches."""

import multiprocessing
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass, field
from typing import Any

import triton

from flag_gems.backends import Target
from flag_gems.runtime.plan import Launch
from flag_gems.runtime.triton_adapter.compiler import compiled_form
from flag_gems.toolkit.audit.calls import Call
from flag_gems.toolkit.audit.inspection import inspect_launch
from flag_gems.toolkit.audit.machine_code import Finding, Inspection


@dataclass(frozen=True)
class Kernel:
    """One compilation, and the calls that share it."""

    launch: Launch
    calls: list[Call] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.launch.kernel.fn.__name__


def distinct_kernels(calls: Sequence[Call], target: Target) -> list[Kernel]:
    kernels: dict[Hashable, Kernel] = {}
    for call in calls:
        for launch in call.plan.launches if call.plan else ():
            form = compiled_form(launch), launch.programs > target.max_programs
            users = kernels.setdefault(form, Kernel(launch)).calls
            if not users or users[-1] is not call:
                users.append(call)
    return list(kernels.values())


def sample(kernels: Sequence[Kernel], count: int) -> list[Kernel]:
    """At most `count` compilations of each kernel function, evenly spread, the same on every run."""
    by_name: dict[str, list[int]] = {}
    for index, kernel in enumerate(kernels):
        by_name.setdefault(kernel.name, []).append(index)
    kept = {
        forms[step * len(forms) // min(count, len(forms))]
        for forms in by_name.values()
        for step in range(min(count, len(forms)))
    }
    return [kernels[index] for index in sorted(kept)]


def inspect_all(launches: Sequence[Launch], target: Target, jobs: int) -> Iterator[Inspection]:
    """In order. Workers compile, even for one job, because a compiler that fails may abort its process."""
    done = 0
    while done < len(launches):
        try:
            for inspection in _in_workers(launches[done:], target, jobs):
                done += 1
                yield inspection
        except BrokenProcessPool:
            # Any worker may have been the one, so the next launch goes alone.
            try:
                yield from _in_workers(launches[done : done + 1], target, jobs=1)
            except BrokenProcessPool:
                yield Inspection(None, (Finding("compile", "the compiler crashed"),))
            done += 1


_assignment: list[tuple[Launch, Target]] = []
"""A worker's. It arrives by fork, because kernels cannot be pickled."""


def _in_workers(launches: Sequence[Launch], target: Target, jobs: int) -> Iterator[Inspection]:
    with ProcessPoolExecutor(
        min(jobs, len(launches)),
        mp_context=multiprocessing.get_context("fork"),
        initializer=_assignment.extend,
        initargs=([(launch, target) for launch in launches],),
    ) as pool:
        yield from pool.map(_inspect, range(len(launches)))


def _inspect(index: int) -> Inspection:
    return inspect_launch(*_assignment[index])


# The audit's result as plain data: what `--json` prints, and what the table is made from.

FORMAT = 1


def build_report(
    target: Target, calls: Sequence[Call], kernels: Sequence[Kernel], inspections: Sequence[Inspection]
) -> dict[str, Any]:
    declined = [{**_named(call), "reason": call.decline} for call in calls if call.plan is None]
    return {
        "format": FORMAT,
        "ok": not declined and not any(inspection.findings for inspection in inspections),
        "target": target.name,
        "shared_limit": target.shared_memory,
        "triton": triton.__version__,
        "declined": declined,
        "kernels": [_kernel(*pair) for pair in zip(kernels, inspections, strict=True)],
    }


def _kernel(kernel: Kernel, inspection: Inspection) -> dict[str, Any]:
    launch = kernel.launch
    # Kernels spell their compile-time parameters in capitals.
    constants = {name: value for name, value in launch.arguments.items() if name.isupper()}
    return {
        "name": kernel.name,
        "constants": {
            name: x if isinstance(x, int | float | None) else str(x) for name, x in constants.items()
        },
        "warps": launch.options["num_warps"],
        "stages": launch.options["num_stages"],
        "calls": [
            {**_named(call), "moved_bytes": call.moved_bytes, "least_bytes": call.plan.least_bytes}
            for call in kernel.calls
            if call.plan
        ],
        "code": inspection.code and asdict(inspection.code),
        "findings": [asdict(finding) for finding in inspection.findings],
    }


def _named(call: Call) -> dict[str, str]:
    return {"op": call.op, "dtype": call.dtype, "case": call.label}
