"""A plan made ready to run. Executors differ only in how they turn a launch into a callable."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from flag_gems.backends import Target
from flag_gems.runtime.plan import BumpVersions, DrawSeed, Launch, Plan, Resize, Step
from flag_gems.runtime.specs import GeneratorSpec, TensorSpec

Action = Callable[[list[Any]], Any]
"""Does one step, given the call's slots."""


class Executor(Protocol):
    def target(self, device: torch.device) -> Target: ...

    def program(self, plan: Plan, device: torch.device) -> Action:
        """Raises KernelFailure if a kernel does not compile or fit."""


class KernelFailure(Exception):
    """A kernel that the planner expected to work did not compile, or does not fit the chip."""


def build_program(
    plan: Plan, device: torch.device, bind: Callable[[Launch], Action], allocate: Any = None
) -> Action:
    """`allocate(shape, strides, dtype)` makes a buffer on `device`."""
    allocate = allocate or (
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
    )
    buffers = [(buffer.shape, buffer.strides, buffer.dtype) for buffer in plan.buffers]
    actions = [_action(step, bind) for step in plan.steps]
    outputs = plan.outputs
    single = outputs.slot if isinstance(outputs, TensorSpec) else None
    several = (
        [None if spec is None else spec.slot for spec in outputs] if isinstance(outputs, tuple) else None
    )

    def program(slots: list[Any]) -> Any:
        for shape, strides, dtype in buffers:
            slots.append(allocate(shape, strides, dtype))
        for action in actions:
            action(slots)
        if several is not None:
            return tuple([None if slot is None else slots[slot] for slot in several])
        return None if single is None else slots[single]

    return program


def resize(tensor: torch.Tensor, wanted: TensorSpec) -> None:
    if tensor.resize_(wanted.shape).stride() != wanted.strides:
        tensor.as_strided_(wanted.shape, wanted.strides)


def _action(step: Step, bind: Callable[[Launch], Action]) -> Action:
    match step:
        case Resize(tensor):
            return lambda slots: resize(slots[tensor.slot], tensor)
        case DrawSeed(tensor, GeneratorSpec(generator)):
            return lambda slots: slots[tensor.slot].random_(generator=slots[generator])
        case DrawSeed(tensor):
            return lambda slots: slots[tensor.slot].random_()
        case BumpVersions(written):
            return lambda slots: torch.autograd.graph.increment_version([slots[slot] for slot in written])
        case _:
            return bind(step)
