"""Runs trials and says how each went."""

import contextlib
import math
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flag_gems.backends import Target
from flag_gems.runtime.context import Conditions
from flag_gems.runtime.plan import Decline, DrawSeed
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.program import Executor
from flag_gems.runtime.signature import call_key
from flag_gems.runtime.specs import ALIGNMENT, TensorSpec
from flag_gems.toolkit.comparer import layout_difference, leaning
from flag_gems.toolkit.verify.trials import Expected, Skipped, Subject, Trial, call_on, outputs, written

# Runs one trial with a fence of poison around each tensor, and poison in each new buffer.

_FENCE_BYTES = 2**16


@dataclass(frozen=True)
class Machine:
    executor: Executor
    device: torch.device
    traced: bool
    """Whether it is the guarded interpreter, which can tell what each program wrote."""


def _poison(dtype: torch.dtype) -> int:
    """A byte. For floats it spells NaN; for integers, something less likely than -1."""
    return 0xFF if dtype.is_floating_point else 0xA5


def _bytes(x: Tensor) -> Tensor:
    return x.reshape(-1).contiguous().view(torch.uint8) if x.numel() else torch.empty(0, dtype=torch.uint8)


def is_poison(x: Tensor) -> Tensor:
    return (_bytes(x).view(-1, x.dtype.itemsize) == _poison(x.dtype)).all(1).view(x.shape)


class _Fenced:
    """One tensor's memory. It is filled and read on the CPU, since a new chip may have few ops of its own."""

    def __init__(self, spec: TensorSpec, device: torch.device, values: Tensor | None = None) -> None:
        start = _FENCE_BYTES + spec.start % ALIGNMENT
        self._own = slice(start, start + spec.span * spec.dtype.itemsize)
        self._before = torch.full((self._own.stop + _FENCE_BYTES,), _poison(spec.dtype), dtype=torch.uint8)
        if values is not None:
            self._before[self._own] = _bytes(values)
        self._bytes = self._before.to("cpu" if spec.on_host else device, copy=True)
        self.memory = self._bytes[self._own].view(spec.dtype)

    def damage(self, writable: bool) -> str | None:
        changed = self._bytes.cpu() != self._before
        if changed[self._own.stop :].any():
            return "writes past the end of"
        if changed[: self._own.start].any():
            return "writes before the start of"
        return "overwrites" if not writable and changed.any() else None


@dataclass(frozen=True)
class Execution:
    results: list[Tensor | None]
    damage: list[str]
    writes: list[tuple[int, np.ndarray]] = field(default_factory=list)

    def owners(self, result: Tensor) -> Tensor | None:
        """The last program to write each element of one of `results`, or -1. None if none is known."""
        programs = np.full(TensorSpec(result.shape, result.stride(), result.dtype).span, -1)
        for program, addresses in self.writes:
            places = (addresses.astype(np.int64) - result.data_ptr()) // result.dtype.itemsize
            programs[places[(places >= 0) & (places < len(programs))]] = program
        if not (programs >= 0).any():
            return None
        return torch.from_numpy(programs).as_strided(result.shape, result.stride())


def execute(subject: Subject, trial: Trial, machine: Machine) -> Execution:
    """Raises Decline, and whatever the planner or the kernels raise."""
    op, device = subject.op, machine.device
    pairs = zip(trial.variation.tensors, trial.memory, strict=True)
    inputs = [_Fenced(spec, device, values) for spec, values in pairs]
    call = call_on(trial.variation, [each.memory for each in inputs])
    plan = make_plan(op, call.args, call.kwargs, Conditions(machine.executor.target(device), device=device))
    if any(isinstance(step, DrawSeed) for step in plan.steps):
        raise Decline("it draws random numbers")
    buffers = [_Fenced(spec, device) for spec in plan.buffers]
    slots = call_key(op, call.args, call.kwargs)[1]
    slots += [x.memory.as_strided(y.shape, y.strides) for x, y in zip(buffers, plan.buffers, strict=True)]
    with _noting_writes(machine) as writes:
        results = machine.executor.program(replace(plan, buffers=()), device)(slots)
    writable = {x.data_ptr() for x in written(op, call)}
    found = [(x.damage(x.memory.data_ptr() in writable), f"input {n}") for n, x in enumerate(inputs)]
    found += [(x.damage(writable=True), f"buffer {n}") for n, x in enumerate(buffers)]
    damage = [f"a kernel {verb} {place}" for verb, place in found if verb]
    return Execution(outputs(subject, results, call), damage, writes)


def _noting_writes(machine: Machine) -> contextlib.AbstractContextManager[Any]:
    if not machine.traced:
        return contextlib.nullcontext([])
    # Not at the top: a fork's interpreter may be absent.
    from flag_gems.runtime.triton_adapter.interpreter import noting_writes

    return noting_writes()


# One result against what was expected of it.


@dataclass(frozen=True)
class Worst:
    index: list[int]
    got: str
    expected: str
    """Both are text, since JSON has no NaN."""
    tile: str | None


@dataclass(frozen=True)
class Comparison:
    result: int
    elements: int
    max_error: float
    mean_error: float
    """Both are absolute, over the elements that are finite on both sides."""
    mismatches: int
    unwritten: int
    worst: Worst
    right_tiles: int
    """How many programs wrote nothing wrong; 0 if that is not known."""
    only_last_tile: bool


def compare(result: int, got: Tensor, expected: Expected, owners: Tensor | None) -> Comparison:
    """`got` is on the CPU and has elements. `owners` says which program wrote each."""
    ours, exact = got.double(), expected.exact.double()
    error = (ours - exact).abs()
    right = _same(got, expected.native) | _same(got, expected.exact.to(got.dtype))
    if got.is_floating_point():
        right |= error <= expected.allowed
        if right.all():
            right = ~leaning(got, exact, expected.native, expected.allowed)
    unwritten = is_poison(got) & (~right if owners is None else ~right | (owners < 0))
    wrong = ~right | unwritten
    finite = error[error.isfinite()]
    severity = (error / (expected.allowed + 1e-300)).nan_to_num(nan=math.inf)
    ranking = severity.masked_fill(~wrong, -1) if wrong.any() else error.nan_to_num(nan=-1, posinf=-1)
    index = tuple(int(x) for x in torch.unravel_index(ranking.argmax(), got.shape)) if got.ndim else ()
    tile = None if owners is None else _tile(owners, index)
    return Comparison(
        result=result,
        elements=got.numel(),
        max_error=float(finite.max()) if finite.numel() else 0.0,
        mean_error=float(finite.mean()) if finite.numel() else 0.0,
        mismatches=int(wrong.sum()),
        unwritten=int(unwritten.sum()),
        worst=Worst(list(index), _spelled(got[index]), _spelled(expected.exact[index]), tile),
        right_tiles=0 if owners is None else len(owners.unique()) - len(owners[wrong].unique()),
        only_last_tile=owners is not None and bool(_in_last_tiles(owners)[wrong].all()),
    )


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _spelled(x: Tensor) -> str:
    return f"{x.item():.9g}" if x.is_floating_point() else str(x.item())


def _tile(owners: Tensor, index: tuple[int, ...]) -> str:
    if (program := int(owners[index])) < 0:
        return "which no program wrote"
    places = (owners == program).nonzero()
    first, last = places[0].tolist(), places[-1].tolist()
    return f"in the tile of program {program} of 0..{int(owners.max())}, from {first} to {last}"


def _in_last_tiles(owners: Tensor) -> Tensor:
    """The last program's tile, those that an edge cuts short, and what lies beyond them all."""
    covered = owners >= 0
    sizes = owners[covered].bincount()
    last = covered & ((owners == owners.max()) | (sizes[owners.clamp(min=0)] < sizes.max()))
    # Beyond them in memory, or along any dimension.
    places = torch.ones(owners.shape, dtype=torch.bool).nonzero()
    places = torch.cat([places, places @ torch.tensor(owners.stride(), dtype=torch.int64)[:, None]], 1)
    beyond = (places > places[covered.flatten()].amax(0)).any(1)
    return last | beyond.view(owners.shape)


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
    for place, (got, traced_result, expected) in enumerate(
        zip(ran.results, traced.results, trial.expected, strict=False)
    ):
        if expected is None:
            continue
        if fault := layout_difference(got, expected.native, subject.matches_strides):
            faults.append(f"result {place} {fault}")
        elif got is not None and traced_result is not None and got.numel():
            comparisons.append(compare(place, got.cpu(), expected, traced.owners(traced_result)))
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
