"""Runs plans on an accelerator: compiles each launch once, then only allocates and launches."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from flag_gems.backends import Backend, Target, device_target
from flag_gems.runtime.compiling_ahead import compile_together, progress
from flag_gems.runtime.context import Conditions, Context
from flag_gems.runtime.launch_check_kernels import echo_arguments
from flag_gems.runtime.packs import precompiled
from flag_gems.runtime.plan import Launch, Plan
from flag_gems.runtime.program import Action, KernelFailure, build_program
from flag_gems.runtime.specs import ScalarSpec, TensorSpec
from flag_gems.runtime.torch_adapter import cuda_current_device, cuda_empty_strided
from flag_gems.runtime.triton_adapter.compiler import compile_launch, load, looking_first
from flag_gems.runtime.triton_adapter.launchers import direct_launch, public_launch

# Finds out whether a way of launching that relies on stock Triton's conventions works on a fork.

Launcher = Callable[[Launch, Any, torch.device], Action]
"""From a launch, its compiled kernel and its device."""


def launcher_works(launcher: Launcher, device: torch.device, target: Target) -> bool:
    """Launches a kernel that has one argument of every kind, and reads back what arrived."""
    ctx = Context(Conditions(target), first_buffer=2)
    ctx.launch(
        echo_arguments,
        2,
        absent=None,
        one=1,
        CONSTANT=3,
        out=TensorSpec((8,), (1,), torch.float32, slot=0, offset=4),
        number=7,
        scalar=ScalarSpec(1, float),
    )
    (launch,) = (step for step in ctx.steps if isinstance(step, Launch))
    try:
        out = torch.zeros(12, dtype=torch.float32, device="cpu").to(device)
        compiled = compile_launch(launch)
        load(compiled)
        launcher(launch, compiled, device)([out, 0.25])
        return out.tolist() == [0] * 4 + [1, 3, 7, 0.25] * 2
    except Exception:
        logging.getLogger("flag_gems").debug("direct launch failed; using Triton's own", exc_info=True)
        return False


def _precompiled_first() -> contextlib.AbstractContextManager[None]:
    return looking_first(precompiled.find) if precompiled.has_any() else contextlib.nullcontext()


class DeviceExecutor:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._targets: dict[torch.device, Target] = {}
        self._checked: dict[Launcher, bool] = {}

    def target(self, device: torch.device) -> Target:
        if device not in self._targets:
            self._targets[device] = device_target(self.backend, device.index or 0)
        return self._targets[device]

    def program(self, plan: Plan, device: torch.device) -> Action:
        current_device, allocate = triton.runtime.driver.active.get_current_device, None
        if self.backend.stock_triton and device.type == "cuda":
            current_device, allocate = cuda_current_device or current_device, cuda_empty_strided
        with torch.get_device_module(device).device(device.index or 0):
            return build_program(
                plan, device, functools.partial(self._bind, device), allocate, current_device
            )

    def compile_ahead(self, launches: Sequence[Launch], device: torch.device) -> None:
        if self.backend.stock_triton:  # A fork's compiler may not bear threads.
            with _precompiled_first():
                compile_together(launches, device)

    def loaded(self, launch: Launch) -> Any:
        """The compiled kernel, on the current device; None if TRITON_INTERPRET is set."""
        try:
            with _precompiled_first(), progress.compiling(1):
                if (compiled := compile_launch(launch)) is not None:
                    load(compiled)
            return compiled
        except Exception as error:  # Each compiler, and each of its passes, raises types of its own.
            raise KernelFailure(f"{launch.kernel.fn.__name__}: {error}") from error

    def trusts(self, launcher: Launcher, device: torch.device) -> bool:
        """On a fork, a launcher is tried once, on the current device, before it gets real work."""
        if launcher not in self._checked:
            works = self.backend.stock_triton or launcher_works(launcher, device, self.target(device))
            self._checked[launcher] = works
        return self._checked[launcher]

    def _bind(self, device: torch.device, launch: Launch) -> Action:
        compiled = self.loaded(launch)
        if compiled is None or not self.trusts(direct_launch, device):
            return public_launch(launch)
        return direct_launch(launch, compiled, device)
