"""Runs one trial with a fence of poison around each tensor, and poison in each new buffer."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flag_gems.runtime.context import Conditions
from flag_gems.runtime.plan import Decline, DrawSeed
from flag_gems.runtime.planning import make_plan
from flag_gems.runtime.program import Executor
from flag_gems.runtime.signature import call_key
from flag_gems.runtime.specs import ALIGNMENT, TensorSpec
from flag_gems.toolkit.verify.subject import Subject
from flag_gems.toolkit.verify.trials import Trial, call_on, outputs, written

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
