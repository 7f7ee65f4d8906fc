"""Turns plans into programs that the extension runs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from flag_gems.backends import Target
from flag_gems.dispatch.cpp.cuda_launch import cuda_launcher
from flag_gems.dispatch.cpp.extension import launches_without_python, native
from flag_gems.runtime.device_executor import DeviceExecutor
from flag_gems.runtime.plan import BumpVersions, DrawSeed, Launch, Plan, Resize, Step
from flag_gems.runtime.program import Action, Executor


class ReplayExecutor:
    """`python` compiles the kernels, and makes the launches that the CUDA launcher cannot."""

    def __init__(self, python: Executor) -> None:
        self._python = python

    def target(self, device: torch.device) -> Target:
        return self._python.target(device)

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
