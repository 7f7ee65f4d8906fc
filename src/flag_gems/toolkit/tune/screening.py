"""Compiles and audits variants in other processes, ahead of the timing.

They need no device, and leave their binaries in Triton's cache, where the timing process finds them.
"""

from collections.abc import Callable
from concurrent import futures

from flag_gems.backends import Target
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.plan import Decline
from flag_gems.runtime.registry import Case
from flag_gems.runtime.shapes_file import Workload
from flag_gems.toolkit.audit import launch_findings
from flag_gems.toolkit.tune.tasks import Task, Variant, plan_of
from flag_gems.toolkit.tune.workers import Workers

_COMPILE_SECONDS = 180
"""After this long, a compiler is taken to have hung."""

Objections = Callable[[float], list[str | None]]
"""Waits at most so many seconds for what the audit has against each variant, then raises TimeoutError."""


def objection(op: str, case: Case, tf32: bool, variant: Variant, target: Target) -> str | None:
    try:
        launches = plan_of(Workload(OPS[op], case, tf32), target, variant).launches
    except Decline as decline:
        return str(decline)
    return next((str(finding) for launch in launches for finding in launch_findings(launch, target)), None)


class Screen:
    def __init__(self, target: Target, jobs: int, now: Callable[[], float]) -> None:
        self._target, self._now = target, now
        self._workers = Workers(jobs) if target.compiler else None

    def submit(self, task: Task) -> Objections:
        if self._workers is None:
            return lambda seconds: [None] * len(task.variants)
        call = (task.workload.op.name, task.workload.case, task.workload.tf32)
        jobs = [self._workers.submit(objection, *call, variant, self._target) for variant in task.variants]

        def wait(seconds: float) -> list[str | None]:
            deadline = self._now() + seconds
            return [self._answer(job, deadline) for job in jobs]

        return wait

    def _answer(self, job: futures.Future[str | None], deadline: float) -> str | None:
        left = deadline - self._now()
        futures.wait([job], max(0, min(left, _COMPILE_SECONDS)))
        if job.done():
            if isinstance(job.exception(), EOFError):
                return "compile: the compiler crashed"
            # If the audit itself fails, as where it cannot read this chip's code, the device decides.
            return None if job.exception() else job.result()
        if left < _COMPILE_SECONDS:
            raise TimeoutError
        return f"not compiled after {_COMPILE_SECONDS} s"

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
