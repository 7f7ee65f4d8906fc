"""Packs work on many tensors into few launches. Pointers travel as arguments, so nothing is uploaded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flag_gems.ops.optim.source import Passed, Signature, list_kernel
from flag_gems.ops.optim.tiles import most_tensors
from flag_gems.runtime.context import Context
from flag_gems.runtime.specs import ScalarSpec, TensorSpec

_MOST_PARAMETERS = 500
"""A launch takes 512 of 8 bytes, and Triton adds a few of its own."""


@dataclass(frozen=True)
class Job:
    """The programs that one tensor needs, and by name the arguments of the function that they run."""

    programs: int
    own: Mapping[str, Any]
    shared: Mapping[str, Any]
    """Only jobs that agree on these share a launch. Names in capitals are constexprs."""


def launch_jobs(ctx: Context, name: str, body: Any, jobs: Iterable[Job], warps: int = 4) -> None:
    """Runs `body(the program's number within its job, **arguments)`. Jobs run in any order."""
    groups: dict[Any, list[Job]] = {}
    for job in jobs:
        dtypes = [value.dtype for value in job.own.values() if isinstance(value, TensorSpec)]
        groups.setdefault((_signature(name, body, job), *dtypes, *job.shared.items()), []).append(job)
    for (signature, *_), group in groups.items():
        room = _MOST_PARAMETERS - len(signature.passed(Passed.SHARED))
        arity = min(most_tensors(ctx.target), room // len(signature.own))
        kernel = list_kernel(body, signature, arity)
        for first in range(0, len(group), arity):
            _launch(ctx, kernel, group[first : first + arity], arity, warps)


def _signature(name: str, body: Any, job: Job) -> Signature:
    aligned = all(value.aligned for value in job.own.values() if isinstance(value, TensorSpec))
    return Signature(name, tuple((each, _passed(each, job)) for each in body.arg_names[1:]), aligned)


def _passed(name: str, job: Job) -> Passed:
    if name.isupper():
        return Passed.CONSTANT
    match job.own.get(name):
        case None:
            return Passed.ABSENT if job.shared.get(name) is None else Passed.SHARED
        case TensorSpec():
            return Passed.POINTER
        case ScalarSpec(kind=kind) if kind is not float:
            return Passed.INTEGER
    return Passed.NUMBER


def _launch(ctx: Context, kernel: Any, jobs: Sequence[Job], arity: int, warps: int) -> None:
    """Spare places repeat the last job, and start past the end of the grid."""
    arguments, programs = dict(jobs[0].shared), 0
    for place in range(arity):
        job = jobs[min(place, len(jobs) - 1)]
        arguments |= {f"{name}{place}": value for name, value in {"start": programs, **job.own}.items()}
        programs += job.programs if place < len(jobs) else 0
    ctx.launch(kernel, programs, warps=warps, **arguments)
