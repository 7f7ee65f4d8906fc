"""A plan made ready to run. Executors differ only in how they turn a launch into a callable."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from flag_gems.backends import Target
from flag_gems.runtime.plan import BumpVersions, DrawSeed, Launch, Plan, Resize, Step
from flag_gems.runtime.reuse import reusing
from flag_gems.runtime.specs import DescriptorSpec, DoubleBits, GeneratorSpec, ScalarSpec, TensorSpec
from flag_gems.runtime.triton_adapter.gluon import gluon_descriptor
from flag_gems.runtime.unrolling import Source

Action = Callable[[list[Any]], Any]
"""Does one step, given the call's slots."""


class Executor(Protocol):
    """One that compiles may also have `compile_ahead(launches, device)`."""

    def target(self, device: torch.device) -> Target: ...

    def program(self, plan: Plan, device: torch.device) -> Action:
        """Raises KernelFailure if a kernel does not compile or fit."""


class KernelFailure(Exception):
    """A kernel that the planner expected to work did not compile, or does not fit the chip."""


def build_program(
    plan: Plan,
    device: torch.device,
    bind: Callable[[Launch], Action],
    allocate: Any = None,
    current_device: Callable[[], int] | None = None,
) -> Action:
    """`allocate(shape, strides, dtype)` makes a buffer on `device`, which is made current if it is not."""
    allocate = allocate or (
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
    )
    source, lines = Source(), []

    def on_device(slots: list[Any]) -> Any:
        with torch.get_device_module(device).device(device.index or 0):
            return program(slots)

    def output(spec: TensorSpec | None) -> str:
        return "None" if spec is None else f"slots[{spec.slot}]"

    if current_device:
        elsewhere = f"{source.named(current_device)}() != {device.index or 0}"
        lines.append(f"if {elsewhere}: return {source.named(on_device)}(slots)")
    for buffer in plan.buffers:
        layout = ", ".join(map(source.named, (buffer.shape, buffer.strides, buffer.dtype)))
        lines.append(f"slots.append({source.named(allocate)}({layout}))")
    lines += [f"{source.named(_action(step, bind))}(slots)" for step in plan.steps]
    if isinstance(plan.outputs, tuple):
        lines.append(f"return ({''.join(f'{output(spec)}, ' for spec in plan.outputs)})")
    else:
        lines.append(f"return {output(plan.outputs)}")
    return (program := source.function("slots", *lines))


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
            return bind(step) if step.fills is None else reusing(step, step.fills, bind(step))


# Turns a launch's specs into values that Triton accepts.

# Values on which Triton does not specialise, so that one compilation serves whatever a call brings.
_UNREMARKABLE = {bool: True, int: 2**40 + 1, DoubleBits: 2**40 + 1, float: 0.5}


@dataclass(frozen=True, slots=True)
class Pointer:
    """All that Triton asks of a tensor."""

    address: int
    dtype: torch.dtype
    nbytes: int

    def data_ptr(self) -> int:
        return self.address

    def ptr_range(self) -> int:
        return self.nbytes


def pointer(tensor: TensorSpec, slot_address: int) -> Pointer:
    size = tensor.dtype.itemsize
    return Pointer(slot_address + tensor.offset * size, tensor.dtype, tensor.span * size)


def descriptor(spec: DescriptorSpec, base: Any) -> Any:
    if spec.swizzle is not None:
        return gluon_descriptor(base, *spec.geometry, spec.swizzle)
    # Not at the top: forks with no TMA lack this module, and never get here.
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor(base, *spec.geometry)


def placeholders(launch: Launch) -> dict[str, Any]:
    """Arguments with the types and alignment of the real ones, for compiling."""

    def stand_in(value: Any) -> Any:
        match value:
            case TensorSpec():
                return pointer(value, value.address)
            case DescriptorSpec():
                return descriptor(value, stand_in(value.tensor))
            case ScalarSpec():
                return _UNREMARKABLE[value.kind]
        return value

    return {name: stand_in(value) for name, value in launch.arguments.items()}


def resolve(launch: Launch, slots: list[Any], view: Any) -> dict[str, Any]:
    """The arguments of one call; `view(spec, tensor)` makes what is passed for a tensor."""

    def actual(value: Any) -> Any:
        match value:
            case TensorSpec():
                return view(value, slots[value.slot])
            case DescriptorSpec():
                return descriptor(value, actual(value.tensor))
            case ScalarSpec():
                return value.kind(slots[value.slot])
        return value

    return {name: actual(value) for name, value in launch.arguments.items()}
