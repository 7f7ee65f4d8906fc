"""Compiles what a plan launches, for the current device or for a chip that is not there."""

from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from flag_gems.backends import Target
from flag_gems.runtime.arguments import placeholders
from flag_gems.runtime.plan import Launch
from flag_gems.runtime.triton_adapter import language_lock


def compile_launch(launch: Launch) -> Any:
    """Specialises and caches exactly as `kernel[grid](...)` would, and launches nothing."""
    with language_lock:
        return launch.kernel.run(
            grid=(launch.programs,), warmup=True, **placeholders(launch), **launch.options
        )


def load(compiled: Any) -> None:
    """Puts a kernel on the current device; raises if it does not fit."""
    compiled._init_handles()


@dataclass(frozen=True)
class _AbsentDevice:
    """As much of a Triton driver as compiling needs."""

    target: Target

    def get_current_target(self) -> GPUTarget:
        return GPUTarget(self.target.compiler, self.target.arch, self.target.warp_size)

    def get_current_device(self) -> str:
        return self.target.name  # Triton keeps one kernel cache for each value.

    def get_current_stream(self, device: object = None) -> int:
        return 0


def compile_offline(launch: Launch, target: Target) -> Any:
    """Triton's active driver is swapped meanwhile, so no other thread may be launching."""
    drivers = triton.runtime.driver
    with language_lock:
        before = dict(vars(drivers))
        drivers.set_active(_AbsentDevice(target))
        try:
            return compile_launch(launch)
        finally:
            vars(drivers).update(before)
