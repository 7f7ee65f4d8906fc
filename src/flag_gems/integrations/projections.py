"""An MLP's gate and up projections, held back so that one product can compute both and apply the gate."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.functional.library import needs_grad, will_be_recomputed
from flag_gems.functional.tracing import autocast, example, is_autocasting, is_traced, obstacle
from flag_gems.integrations import swaps
from flag_gems.integrations.postponed import Postponed, why_not_skippable
from flag_gems.ops.gemm.fused_planner import gated_gemm
from flag_gems.runtime import calls
from flag_gems.runtime.engine import Engine, Refusal, current_engine
from flag_gems.runtime.evidence import Evidence


class Projection(Postponed):
    def __init__(self, linear: nn.Linear, x: Tensor) -> None:
        self.linear, self.x = linear, x
        self._value: Tensor | None = None

    def value(self) -> Tensor:
        if self._value is None:
            self._value = self.linear(self.x)
        return self._value

    def __mul__(self, other: Any) -> Any:
        is_gate = isinstance(other, Postponed) and not isinstance(other, Projection)
        return NotImplemented if is_gate else self.value() * other


def should_fuse(layer: nn.Module, gate: Any, up: Any, x: Tensor, activation: str) -> bool:
    """A subclass, an adapter or a hook may compute anything, so only a bare `nn.Linear` is skipped."""
    if not swaps.is_wanted(gated_gemm.name, layer):
        return False
    if any(type(child) is not nn.Linear or why_not_skippable(child) for child in (gate, up)):
        return False
    tensors = _tensors(x, gate, up)
    if not _are_plain(tensors):
        return False
    if gated_gemm.name in swaps.selected and not calls.settings.routed:
        return True
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocasting(x) else None
    specs = (None if each is None else replace(example(each), dtype=dtype or each.dtype) for each in tensors)
    engine, args = current_engine(), (*specs, activation)
    if _measured_ahead(engine, engine.evidence, x.device, args):
        return True
    engine.note(gated_gemm, args)
    return False


def attempt_gated_product(gate: Projection, up: Projection, activation: str) -> Tensor | None:
    # The projections' input need not be the layer's own, which is all that `should_fuse` saw.
    tensors = _tensors(gate.x, gate.linear, up.linear)
    if gate.x is not up.x or not _are_plain(tensors):
        return None
    prepared = calls.prepare(gated_gemm, (*autocast(*tensors), activation), tentative=True)
    return None if prepared is None else prepared[0](prepared[1])


def _tensors(x: Tensor, gate: nn.Linear, up: nn.Linear) -> tuple[Any, ...]:
    return x, gate.weight, up.weight, gate.bias, up.bias


def _are_plain(tensors: tuple[Any, ...]) -> bool:
    return not (needs_grad(tensors) or obstacle(tensors) or is_traced(tensors[0]) or will_be_recomputed())


@functools.lru_cache(maxsize=1024)
def _measured_ahead(engine: Engine, evidence: Evidence, device: torch.device, args: tuple[Any, ...]) -> bool:
    """On every backend, since the fused product takes the place of two of the vendor's."""
    plan = engine.plan(gated_gemm, args, {}, device, routed=True)
    if isinstance(plan, Refusal):
        return False
    return evidence.verdict(engine.executor.target(device), gated_gemm.name, plan) is not None
