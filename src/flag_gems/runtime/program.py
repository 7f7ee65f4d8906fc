"""A plan made ready to run. Executors differ only in how they turn a launch into a callable."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from flag_gems.backends import Target
from flag_gems.runtime.plan import DrawSeed, Launch, Plan, Resize, Step

Action = Callable[[list[Any]], Any]
"""Does one step, given the call's slots."""


class Executor(Protocol):
    def target(self, device: torch.device) -> Target: ...

    def program(self, plan: Plan, device: torch.device) -> Action:
        """Raises KernelFailure if a kernel does not compile or fit."""


class KernelFailure(Exception):
    """A kernel that the planner expected to work did not compile, or does not fit the chip."""


def build_program(
    plan: Plan, device: torch.device, bind: Callable[[Launch], Action], allocate: Any = torch.empty_strided
) -> Action:
    buffers = [(buffer.shape, buffer.strides, buffer.dtype) for buffer in plan.buffers]
    actions = [_action(step, bind) for step in plan.steps]
    collect = _collector(plan)

    def program(slots: list[Any]) -> Any:
        for shape, strides, dtype in buffers:
            slots.append(allocate(shape, strides, dtype=dtype, device=device))
        for action in actions:
            action(slots)
        return collect(slots)

    return program


def _action(step: Step, bind: Callable[[Launch], Action]) -> Action:
    match step:
        case Resize(tensor):
            return lambda slots: slots[tensor.slot].resize_(tensor.shape)
        case DrawSeed(tensor):
            return lambda slots: slots[tensor.slot].random_()
        case _:
            return bind(step)


def _collector(plan: Plan) -> Action:
    outputs = plan.outputs
    if outputs is None:
        return lambda slots: None
    if isinstance(outputs, tuple):
        return lambda slots: tuple([None if spec is None else slots[spec.slot] for spec in outputs])
    return lambda slots: slots[outputs.slot]
