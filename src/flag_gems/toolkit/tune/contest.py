"""Finds one shape class's fastest correct variant, and times PyTorch's kernel beside it."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from flag_gems.ops.baselines import BASELINES
from flag_gems.runtime.engine import Engine
from flag_gems.runtime.program import Executor
from flag_gems.runtime.tuning import kernels_of, libraries
from flag_gems.runtime.tuning_table import Entry
from flag_gems.toolkit.measure.check import (
    Binder,
    Check,
    Refused,
    WrongResult,
    on_triton,
    random_arguments,
    scratch_arguments,
    torch_settings,
)
from flag_gems.toolkit.measure.clocks import Clock, interleaved, medians
from flag_gems.toolkit.tune.tasks import Task, forcing, plan_of

_HEAT_SECONDS, _FINAL_SECONDS = 0.15, 0.3
_FINALISTS = 3
_NOISE = 0.01
"""A variant displaces the heuristic's only by more than this."""
_HEURISTIC, _NATIVE = 0, -1
_LEAST_PLANNING_SECONDS = 0.01
"""A first call that takes less has only allocated."""


@dataclass
class Outcome:
    op: str
    shape_class: str
    case: str
    entry: Entry | None = None
    heuristic_microseconds: float | None = None
    timed: int = 0
    dropped: list[str] = field(default_factory=list)
    """Variants that were pruned or did not compile, each with the reason."""
    faults: list[str] = field(default_factory=list)
    """Wrong results and errors, which are bugs."""
    skipped: str | None = None


@dataclass(frozen=True)
class Contest:
    executor: Executor
    device: torch.device
    clock: Clock
    dry_run: bool = False
    """Takes one sample of each call, to exercise the code."""
    now: Callable[[], float] = time.perf_counter

    def run(self, task: Task, objections: list[str | None], out_of_time: Callable[[], bool]) -> Outcome:
        """Raises TimeoutError rather than name a winner among some of the variants."""
        workload = task.workload
        outcome = Outcome(workload.op.name, task.shape_class, workload.case.label)
        try:
            with torch_settings(workload):
                entrants = self._qualify(task, objections, out_of_time, outcome)
                if entrants:
                    self._race(task, entrants, outcome)
                else:
                    outcome.faults.append("no variant ran correctly")
        except torch.OutOfMemoryError:
            outcome.skipped = "the device has too little memory"
        except TimeoutError:
            raise
        except Exception as error:  # A script's own call may be one that the baseline cannot make.
            outcome.faults.append(str(error).strip().partition("\n")[0])
        return outcome

    def _qualify(
        self, task: Task, objections: list[str | None], out_of_time: Callable[[], bool], outcome: Outcome
    ) -> dict[int, Binder]:
        if out_of_time():
            raise TimeoutError
        check = Check(task.workload, self.device)
        entrants = {}
        # The heuristic's variant runs when there is no table, so a check that it fails rules out no variant.
        tolerated = (objections[_HEURISTIC] or "").partition(":")[0]
        for place, (variant, objection) in enumerate(zip(task.variants, objections, strict=True)):
            if out_of_time():
                raise TimeoutError
            if objection and objection.partition(":")[0] != tolerated:
                outcome.dropped.append(f"{variant}: {objection}")
                continue
            engine = Engine(self.executor, self.device.type, forcing(task.shape_class, variant))
            bind = on_triton(engine, task.workload.op)
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "flag_gems leaves some")
                    check(bind)
                entrants[place] = bind
            except Refused as refusal:
                outcome.dropped.append(f"{variant}: {refusal}")
            except WrongResult as wrong:
                outcome.faults.append(f"{variant}: {wrong}")
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise RuntimeError(f"{variant}: {error}") from error
        return entrants

    def _race(self, task: Task, entrants: dict[int, Binder], outcome: Outcome) -> None:
        args, kwargs = scratch_arguments(task.workload, self.device)
        calls = {place: bind(*args, **kwargs) for place, bind in entrants.items()}
        outcome.timed = len(calls)
        if len(calls) > _FINALISTS:
            heat = medians(interleaved(self.clock, calls, 0 if self.dry_run else _HEAT_SECONDS))
            # The best of many noisy figures flatters its variant, so the table gets fresh ones.
            finalists = {*sorted(heat, key=heat.__getitem__)[:_FINALISTS], _HEURISTIC}
            calls = {place: call for place, call in calls.items() if place in finalists}
        baseline = BASELINES[task.workload.op.name]
        calls[_NATIVE] = baseline.bind(baseline.stock, *args, **kwargs)
        final = medians(interleaved(self.clock, calls, 0 if self.dry_run else _FINAL_SECONDS))
        native = final.pop(_NATIVE)
        best = min(final, key=lambda place: final[place] * (1 if place == _HEURISTIC else 1 + _NOISE))
        del calls, args, kwargs
        plan = plan_of(task.workload, self.executor.target(self.device), task.variants[best])
        times = _micro(final[best]), _micro(native)
        stamps = kernels_of(plan), libraries()
        outcome.entry = Entry(task.variants[best], *times, outcome.case, *stamps, self._planning(task))
        outcome.heuristic_microseconds = _micro(final[_HEURISTIC]) if _HEURISTIC in final else None

    def _planning(self, task: Task) -> float:
        """Warm timing hides the plan that cuDNN makes for each new length. It shows on the host."""
        baseline = BASELINES[task.workload.op.name]
        if baseline.at_new_length is None or self.dry_run:
            return 0
        workload = replace(task.workload, case=baseline.at_new_length(task.workload.case))
        args, kwargs = random_arguments(workload, self.device)
        call, moments = baseline.bind(baseline.stock, *args, **kwargs), [self.now()]
        for _ in range(2):
            call()
            moments.append(self.now())
        extra = 2 * moments[1] - moments[0] - moments[2]
        return _micro(extra) if extra > _LEAST_PLANNING_SECONDS else 0


def _micro(seconds: float) -> float:
    return max(round(seconds * 1e6, 2), 0.01)
