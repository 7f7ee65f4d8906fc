"""Runs plans on an accelerator: compiles each launch once, then only allocates and launches."""

import functools
from typing import Any

import torch
import triton

from flag_gems.backends import Backend, Target, device_target
from flag_gems.runtime.launch_check import direct_launch_works
from flag_gems.runtime.plan import Launch, Plan
from flag_gems.runtime.program import Action, KernelFailure, build_program
from flag_gems.runtime.triton_adapter.compiler import compile_launch, load
from flag_gems.runtime.triton_adapter.launchers import direct_launch, public_launch


class DeviceExecutor:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._targets: dict[torch.device, Target] = {}
        self._direct: bool | None = True if backend.stock_triton else None

    def target(self, device: torch.device) -> Target:
        if device not in self._targets:
            self._targets[device] = device_target(self._backend, device.index or 0)
        return self._targets[device]

    def program(self, plan: Plan, device: torch.device) -> Action:
        index = device.index or 0
        current_device = triton.runtime.driver.active.get_current_device

        def on_device(action: Any, *args: Any) -> Any:
            if current_device() == index:
                return action(*args)
            with torch.get_device_module(device).device(index):
                return action(*args)

        program = on_device(build_program, plan, device, functools.partial(self._bind, device))
        return functools.partial(on_device, program)

    def _bind(self, device: torch.device, launch: Launch) -> Action:
        if self._direct is None:
            self._direct = direct_launch_works(device, self.target(device))
        try:
            compiled = compile_launch(launch)
            if compiled is None:  # TRITON_INTERPRET is set.
                return public_launch(launch)
            load(compiled)
            return direct_launch(launch, compiled, device) if self._direct else public_launch(launch)
        except Exception as error:  # Each compiler, and each of its passes, raises types of its own.
            raise KernelFailure(f"{launch.kernel.fn.__name__}: {error}") from error
