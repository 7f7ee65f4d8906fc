"""Turns plans into programs that the extension runs."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from flag_gems.backends import Target
from flag_gems.dispatch.cpp.extension import launches_without_python, native
from flag_gems.runtime.device_executor import DeviceExecutor
from flag_gems.runtime.plan import BumpVersions, DrawSeed, Launch, Plan, Resize, Step
from flag_gems.runtime.program import Action, Executor
from flag_gems.runtime.specs import DoubleBits, ScalarSpec, TensorSpec
from flag_gems.runtime.triton_adapter.launchers import TensorMap, machine_parameters, map_layout, plain_kernel

# Writes a launch down as the extension's CUDA launcher takes it.

_REALS = {"fp32": ctypes.c_float, "fp64": ctypes.c_double}
_INTEGERS = {f"{sign}{bits}" for sign in "iu" for bits in (1, 8, 16, 32, 64)}
_SCALARS = {(bool, "i1"): "u1", (bool, "u1"): "u1", (int, "i64"): "i64", (DoubleBits, "i64"): "fp64"}
_SCALARS |= {(float, kind): kind for kind in _REALS}


def cuda_launcher(
    launch: Launch, compiled: Any, device: torch.device, warp_size: int, scratch: Callable[[int], int]
) -> Any:
    """None for a launch that only Triton's launcher gets right. `scratch(bytes)` gives a new slot."""
    cpp, kernel = native(), plain_kernel(compiled)
    if kernel is None:
        return None
    parameters = [_parameter(kind, value) for kind, value in machine_parameters(launch, compiled)]
    if None in parameters:
        return None
    # Triton ends every kernel's parameters with these two. The driver ignores those that a fork lacks.
    null = cpp.Constant(0)
    parameters += [
        cpp.Pointer(scratch(kernel.scratch * launch.programs), 0) if kernel.scratch else null,
        null,
    ]
    facts = cpp.KernelFacts(
        kernel.name,
        kernel.folder,
        kernel.function,
        device.index or 0,
        kernel.warps,
        warp_size,
        kernel.shared_memory,
    )
    try:
        return cpp.cuda_launcher(facts, launch.programs, parameters, compiled)
    except ValueError:  # Too many parameters, or a launch that libtriton_jit would get wrong.
        return None


def _parameter(kind: str, value: Any) -> Any:
    cpp = native()
    match value:
        case TensorSpec():
            return _pointer(value)
        case TensorMap():
            return cpp.Descriptor(_pointer(value.spec.tensor), cpp.TensorMapLayout(*map_layout(value)))
        case ScalarSpec() if (value.kind, kind) in _SCALARS:
            return cpp.Scalar(value.slot, getattr(cpp.ScalarType, _SCALARS[value.kind, kind]))
        case int() | float() if kind in _REALS:
            return cpp.Constant(int.from_bytes(_REALS[kind](value), "little"))
        case int() if kind in _INTEGERS:
            return cpp.Constant(value % 2**64)
    return None


def _pointer(tensor: TensorSpec) -> Any:
    return native().Pointer(tensor.slot, tensor.offset * tensor.dtype.itemsize)


class ReplayExecutor:
    """`python` compiles the kernels, and makes the launches that the CUDA launcher cannot."""

    def __init__(self, python: Executor) -> None:
        self._python = python

    def target(self, device: torch.device) -> Target:
        return self._python.target(device)

    def compile_ahead(self, launches: Sequence[Launch], device: torch.device) -> None:
        if isinstance(self._python, DeviceExecutor):
            self._python.compile_ahead(launches, device)

    def program(self, plan: Plan, device: torch.device) -> Action:
        cpp = native()
        buffers = [cpp.Buffer(buffer.shape, buffer.strides, buffer.dtype) for buffer in plan.buffers]

        def scratch(size: int) -> int:
            buffers.append(cpp.Buffer([size], [1], torch.uint8))
            return plan.first_buffer + len(buffers) - 1

        def step(step: Step) -> Any:
            match step:
                case Resize(tensor):
                    return cpp.Resize(tensor.slot, tensor.shape, tensor.strides)
                case DrawSeed(tensor, generator):
                    return cpp.DrawSeed(tensor.slot, generator and generator.slot)
                case BumpVersions(slots):
                    return cpp.BumpVersions(slots)
                case _:
                    return self._on_driver(step, device, scratch) or self._general(step, plan, device)

        steps = list(map(step, plan.steps))
        several = isinstance(plan.outputs, tuple)
        outputs: Any = plan.outputs if several else (plan.outputs,)
        return cpp.Program(str(device), buffers, steps, [spec and spec.slot for spec in outputs], several)

    def _general(self, launch: Launch, plan: Plan, device: torch.device) -> Any:
        alone = replace(plan, buffers=(), steps=(launch,), outputs=None)
        return native().general_launcher(self._python.program(alone, device))

    def _on_driver(self, launch: Launch, device: torch.device, scratch: Callable[[int], int]) -> Any:
        python = self._python
        if not (isinstance(python, DeviceExecutor) and launches_without_python()):
            return None
        with torch.cuda.device(device):
            compiled = python.loaded(launch)
            if compiled is None or not python.trusts(self._for_self_check, device):
                return None
        return cuda_launcher(launch, compiled, device, self.target(device).warp_size, scratch)

    def _for_self_check(self, launch: Launch, compiled: Any, device: torch.device) -> Action:
        def no_scratch(size: int) -> int:
            raise ValueError("the self-check's kernel asks for scratch memory")

        launcher = cuda_launcher(launch, compiled, device, self.target(device).warp_size, no_scratch)
        if launcher is None:
            raise ValueError("this Triton compiles kernels that need its own launcher")
        return native().Program(str(device), [], [launcher], [None], False)
