"""Runs plans on CPU tensors in Triton's interpreter. Any target's plans run here, Hopper's included."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch

from flag_gems.backends import Target
from flag_gems.runtime.plan import Launch, Plan
from flag_gems.runtime.program import Action, Pointer, build_program, pointer, resolve
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.triton_adapter.interpreter import interpret


@dataclass(frozen=True)
class InterpreterExecutor:
    chip: Target
    guarded: bool = False
    """Fills new buffers with NaN, and raises when a kernel touches memory outside its tensors."""

    def target(self, device: torch.device) -> Target:
        return self.chip

    def program(self, plan: Plan, device: torch.device) -> Action:
        return build_program(plan, device, self._bind, _poisoned if self.guarded else None)

    def _bind(self, launch: Launch) -> Action:
        def action(slots: list[Any]) -> None:
            bounds: list[range] = []

            def view(spec: TensorSpec, tensor: torch.Tensor) -> Pointer:
                found = pointer(spec, tensor.data_ptr())
                bounds.append(range(found.address, found.address + found.nbytes))
                return found

            interpret(
                launch.kernel,
                launch.programs,
                resolve(launch, slots, view),
                asserts=launch.options.get("debug", False),
                bounds=bounds if self.guarded else None,
                is_hopper=self.chip.is_hopper,
            )

        return action


def _poisoned(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    buffer = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    ctypes.memset(buffer.data_ptr(), 0xFF, buffer.nbytes)
    return buffer
