"""Runs one function on many tensors in one launch."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from flag_gems.runtime.context import Context
from flag_gems.runtime.specs import ALIGNMENT, ScalarSpec, TensorSpec
from flag_gems.runtime.triton_adapter.source import kernel_from_source

# Writes the kernel that hands each program to one tensor of a list. For two tensors it is:
#
# def each_scale(first_program, start0, x0, size0, start1, x1, size1, factor, BLOCK: tl.constexpr):
#     program = first_program + tl.program_id(0)
#     start = start0
#     x = x0.to(tl.int64)
#     size = size0
#     reached = program >= start1
#     start = tl.where(reached, start1, start)
#     x = tl.where(reached, x1.to(tl.int64), x)
#     size = tl.where(reached, size1, size)
#     x = tl.multiple_of(x.to(x0.dtype), 16)
#     body(program - start, x, size, factor, BLOCK)
#
# The body is compiled once. A binary search would be shorter than the chain, but given branches ptxas loads
# every argument into a register first, and spills.


class Passed(Enum):
    """How one of the body's parameters gets its value."""

    ABSENT = "None"
    CONSTANT = "a constexpr"
    SHARED = "one argument for all tensors"
    POINTER = "a pointer for each tensor"
    INTEGER = "a 64-bit integer for each tensor"
    NUMBER = "an fp32 number or a 32-bit count for each tensor"


_PICKED = {Passed.POINTER: "{}.to(tl.int64)", Passed.INTEGER: "tl.cast({}, tl.int64)", Passed.NUMBER: "{}"}


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[tuple[str, Passed], ...]
    """The body's, after the first, which is the program's number within its tensor."""
    aligned: bool

    @property
    def own(self) -> dict[str, Passed]:
        """What each tensor brings."""
        return {"start": Passed.NUMBER} | {name: how for name, how in self.parameters if how in _PICKED}

    def passed(self, wanted: Passed) -> list[str]:
        return [name for name, how in self.parameters if how is wanted]


@functools.cache
def list_kernel(body: Any, signature: Signature, arity: int) -> Any:
    """Specialised on no argument, so that one compilation serves tensors of every size."""
    variables = [f"{name}{place}" for place in range(arity) for name in signature.own]
    variables = ["first_program", *variables, *signature.passed(Passed.SHARED)]
    constants = [f"{name}: tl.constexpr" for name in signature.passed(Passed.CONSTANT)]
    lines = ["program = first_program + tl.program_id(0)", *_picking(signature, arity)]
    for name in signature.passed(Passed.POINTER):
        pointer = f"{name}.to({name}0.dtype)"
        lines += [
            f"{name} = " + (f"tl.multiple_of({pointer}, {ALIGNMENT})" if signature.aligned else pointer)
        ]
    arguments = ["None" if how is Passed.ABSENT else name for name, how in signature.parameters]
    lines += [f"body(program - start, {', '.join(arguments)})"]
    header = f"def each_{signature.name}({', '.join(variables + constants)}):"
    return kernel_from_source(
        "\n".join([header, *(f"    {line}" for line in lines), ""]), variables, body=body
    )


def _picking(signature: Signature, arity: int) -> Iterator[str]:
    def picked(name: str, place: int) -> str:
        return _PICKED[signature.own[name]].format(f"{name}{place}")

    yield from (f"{name} = {picked(name, 0)}" for name in signature.own)
    for place in range(1, arity):
        yield f"reached = program >= start{place}"
        yield from (f"{name} = tl.where(reached, {picked(name, place)}, {name})" for name in signature.own)


# Packs work on many tensors into few launches. Pointers travel as arguments, so nothing is uploaded.

_MOST_PARAMETERS = 500
"""A launch takes 512 of 8 bytes, and Triton adds a few of its own."""


@dataclass(frozen=True)
class Job:
    """The programs that one tensor needs, and by name the arguments of the function that they run."""

    programs: int
    own: Mapping[str, Any]
    shared: Mapping[str, Any]
    """Only jobs that agree on these share a launch. Names in capitals are constexprs."""


def launch_jobs(
    ctx: Context, name: str, body: Any, jobs: Iterable[Job], warps: int = 4, most: int = 64
) -> None:
    """Runs `body(the program's number within its job, **arguments)`, in any order and `most` to a launch."""
    if ctx.target.sizes_tiles_per_call:
        most = 4  # The interpreter pays for each argument, spare ones too.
    groups: dict[Any, list[Job]] = {}
    for job in jobs:
        dtypes = [value.dtype for value in job.own.values() if isinstance(value, TensorSpec)]
        groups.setdefault((_signature(name, body, job), *dtypes, *job.shared.items()), []).append(job)
    for (signature, *_), group in groups.items():
        room = _MOST_PARAMETERS - len(signature.passed(Passed.SHARED))
        arity = min(most, room // len(signature.own))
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
