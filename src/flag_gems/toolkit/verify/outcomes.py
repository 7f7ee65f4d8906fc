"""Runs trials and says how each went."""

import contextlib
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch

from flag_gems.backends import Target
from flag_gems.runtime.plan import Decline
from flag_gems.toolkit.comparer import layout_difference
from flag_gems.toolkit.verify.comparison import Comparison, compare
from flag_gems.toolkit.verify.execution import Machine, execute
from flag_gems.toolkit.verify.subject import Subject
from flag_gems.toolkit.verify.trials import Skipped, Trial

_LIBRARIES = ("flag_gems", "numpy", "torch", "triton")


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    faults: list[str]
    """What is wrong, besides values."""
    comparisons: list[Comparison] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return bool(self.faults) or any(each.mismatches for each in self.comparisons)


def interpreter(target: Target) -> Machine:
    # Not at the top: a fork's interpreter may be absent.
    from flag_gems.runtime.interpreter_executor import InterpreterExecutor

    return Machine(InterpreterExecutor(target, guarded=True), torch.device("cpu"), traced=True)


def outcome(subject: Subject, trial: Trial, machine: Machine) -> Outcome | Skipped:
    try:
        found = _judged(subject, trial, machine, machine)
    except Decline as decline:
        return Skipped(str(trial), f"declined: {decline}")
    except Exception as error:  # The author's planner and kernels are what is on trial.
        return Outcome(trial, [_described(error)])
    if found.failed and not machine.traced:
        # A device cannot say which program wrote what, but the interpreter can run the same plan.
        with contextlib.suppress(Exception):
            retraced = _judged(subject, trial, machine, interpreter(machine.executor.target(machine.device)))
            return retraced if retraced.failed else found  # A race need not repeat.
    return found


def _judged(subject: Subject, trial: Trial, machine: Machine, tracer: Machine) -> Outcome:
    ran = execute(subject, trial, machine)
    traced = ran if tracer is machine else execute(subject, trial, tracer)
    faults, comparisons = list(ran.damage), []
    if len(ran.results) < len(trial.expected):
        faults.append(f"it has {len(ran.results)} results, and the reference {len(trial.expected)}")
    for place, (got, twin, expected) in enumerate(
        zip(ran.results, traced.results, trial.expected, strict=False)
    ):
        if expected is None:
            continue
        if fault := layout_difference(got, expected.native, subject.matches_strides):
            faults.append(f"result {place} {fault}")
        elif got is not None and twin is not None and got.numel():
            comparisons.append(compare(place, got.cpu(), expected, traced.owners(twin)))
    return Outcome(trial, faults, comparisons)


def _described(error: Exception) -> str:
    """With the last function of the author's own that it passed through."""
    own = [
        f" (in {frame.f_code.co_name}, {Path(frame.f_code.co_filename).name})"
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    kind = "" if isinstance(error, MemoryError) else f"{type(error).__name__}: "
    return f"{kind}{str(error).strip()}{own[-1] if own else ''}"
