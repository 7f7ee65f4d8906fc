"""An MLP's two projections as one product with the gate in its epilogue, where no gradient is needed."""

import functools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.functional.gate import gated_op
from flag_gems.functional.library import will_be_recomputed
from flag_gems.functional.tracing import autocast, example, is_autocasting, is_traced, obstacle
from flag_gems.fusion import choices
from flag_gems.ops.gemm.fused_planner import gated_gemm
from flag_gems.runtime import calls
from flag_gems.runtime.engine import Engine, Refusal, current_engine
from flag_gems.runtime.evidence import Evidence


def gated_product(activation: str, *tensors: Any) -> list[Tensor]:
    x, gate_weight, up_weight, gate_bias, up_bias = tensors
    is_plain = not (obstacle(tensors) or is_traced(x) or will_be_recomputed())
    is_chosen = is_plain and _is_chosen(tensors, activation)
    if is_chosen and (
        prepared := calls.prepare(gated_gemm, (*autocast(*tensors), activation), tentative=True)
    ):
        program, slots = prepared
        return [program(slots)]
    return [gated_op(F.linear(x, gate_weight, gate_bias), F.linear(x, up_weight, up_bias), activation)]


def _is_chosen(tensors: tuple[Any, ...], activation: str) -> bool:
    if gated_gemm.name in choices.selected and not calls.settings.routed:
        return True
    x = tensors[0]
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocasting(x) else None
    specs = (None if each is None else replace(example(each), dtype=dtype or each.dtype) for each in tensors)
    engine, args = current_engine(), (*specs, activation)
    if _measured_ahead(engine, engine.evidence, x.device, args):
        return True
    engine.note(gated_gemm, args)
    return False


@functools.lru_cache(maxsize=1024)
def _measured_ahead(engine: Engine, evidence: Evidence, device: torch.device, args: tuple[Any, ...]) -> bool:
    """On every backend, since the fused product takes the place of two of the vendor's."""
    plan = engine.plan(gated_gemm, args, {}, device, routed=True)
    if isinstance(plan, Refusal):
        return False
    return evidence.verdict(engine.executor.target(device), gated_gemm.name, plan) is not None
