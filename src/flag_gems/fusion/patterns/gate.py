"""An activation with the product that it gates, and GELU spelled out in elementary ops."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.fusion import choices
from flag_gems.fusion.sites import Graph, Match, Pattern
from flag_gems.fusion.terms import (
    Term,
    either_way,
    factors,
    is_close,
    is_number,
    narrowest,
    plus_number,
    same_shape,
    scaled,
)
from flag_gems.ops.fp8.gate_ops import gate_producer
from flag_gems.ops.gate.ops import clamped_gated_op, gated_backward_and_product, gated_op
from flag_gems.ops.gemm.epilogue_ops import gated_gemm
from flag_gems.ops.linear.projections import Producer
from flag_gems.runtime import calls
from flag_gems.runtime.engine import Engine, Refusal, current_engine
from flag_gems.runtime.tracing import (
    autocast,
    example,
    is_autocasting,
    is_traced,
    obstacle,
    will_be_recomputed,
)
from flag_gems.runtime.tuning import Evidence

_GATE = "gated activation"


@dataclass(frozen=True)
class _Activation:
    name: str
    x: Term
    slope: float = 1.0
    """Of the sigmoid, in x * sigmoid(slope * x)."""


def _activations(term: Term) -> Iterator[tuple[_Activation, list[Any]]]:
    """Each way to read a product as an activation times the other factors."""
    number, parts = factors(term)
    for place, part in enumerate(parts):
        others, found = parts[:place] + parts[place + 1 :], None
        match plus_number(part):
            case Term("silu" | "gelu" | "gelu_tanh" as name, (x,)), 0 if number == 1:
                yield _Activation(name, narrowest(x)), others
            case Term("sigmoid", (inner,)), 0 if number == 1:
                slope, x = scaled(inner)
                found = _Activation("silu", x, slope)
            case Term("erf", (inner,)), 1 if number == 0.5 and is_close(scaled(inner)[0], math.sqrt(0.5)):
                found = _Activation("gelu", scaled(inner)[1])
            case Term("tanh", (inner,)), 1 if number == 0.5 and (x := _cubic_of(inner)):
                found = _Activation("gelu_tanh", x)
        if found and found.x in others:
            others.remove(found.x)
            yield found, others


def _cubic_of(term: Term) -> Term | None:
    """x, if the term is sqrt(2 / pi) * (x + 0.044715 * x^3), or that with x taken out of the sum."""
    number, parts = factors(term)
    if not is_close(number, math.sqrt(2 / math.pi)):
        return None
    for place, total in enumerate(parts):
        outside = parts[:place] + parts[place + 1 :]
        for first, second in either_way(total, "add"):
            (one, linear), (weight, cubic) = factors(first), factors(second)
            linear, cubic = linear + outside, _powers_apart(cubic + outside)
            if one == 1 and len(linear) == 1 and is_close(weight, 0.044715) and cubic == linear * 3:
                return linear[0]
    return None


def _powers_apart(parts: list[Any]) -> list[Any]:
    counts = [{"square": 2, "cube": 3}.get(getattr(part, "op", ""), 0) for part in parts]
    return [
        x
        for part, n in zip(parts, counts, strict=True)
        for x in ([narrowest(part.args[0])] * n if n else [part])
    ]


def _clamped(term: Any) -> tuple[Any, float, float]:
    match term:
        case Term("clamp", (x, low, high)) if all(each is None or is_number(each) for each in (low, high)):
            return narrowest(x), -math.inf if low is None else low, math.inf if high is None else high
    return term, -math.inf, math.inf


def _readings(term: Term) -> Iterator[tuple[_Activation, Any]]:
    product = term.args[0] if term.op == "round" else term
    for opened, up in either_way(product, "mul"):
        if isinstance(opened, Term):
            yield from ((found, narrowest(up)) for found, others in _activations(opened) if not others)
    yield from ((found, others[0]) for found, others in _activations(product) if len(others) == 1)


def _find_gate(graph: Graph, term: Term) -> Iterator[Match]:
    for activation, up in _readings(term) if term.op in ("mul", "round") else ():
        gate = activation.x
        if not all(
            isinstance(x, Term) and x.dtype == term.dtype and same_shape(x.shape, term.shape)
            for x in (gate, up)
        ):
            continue
        shifted, shift = plus_number(up)
        (free_gate, low, gate_max), (free_up, *up_range) = _clamped(gate), _clamped(shifted)
        free_gate, gate_max = (free_gate, gate_max) if low == -math.inf else (gate, math.inf)
        is_plain = free_gate is gate and free_up is shifted and activation.slope == 1
        if not is_plain and free_gate.dtype == free_up.dtype == term.dtype:
            clamp = tuple(map(float, (activation.slope, gate_max, *up_range, shift)))
            yield Match(
                _GATE,
                "clamped_gated",
                (free_gate, free_up),
                (term,),
                functools.partial(_run, clamped_gated_op, (activation.name, *clamp)),
                saves=(free_gate, free_up),
                fp8_producer=functools.partial(gate_producer, activation.name, clamp),
            )
        if activation.slope != 1:
            continue
        match gate, up:
            case Term("linear", (x, *of_gate)), Term("linear", (same, *of_up)) if x == same:
                if {"gated", "gated_gemm"} <= graph.ops and not term.value.requires_grad:
                    run = functools.partial(gated_product, activation.name)
                    yield Match(_GATE, "gated", (x, of_gate[0], of_up[0], of_gate[1], of_up[1]), (term,), run)
        run = functools.partial(_run, gated_op, (activation.name,))
        yield Match(
            _GATE,
            "gated",
            (gate, up),
            (term,),
            run,
            saves=(gate, up),
            producer=_producer(activation.name),
            fp8_producer=functools.partial(gate_producer, activation.name, ()),
        )


def _producer(activation: str) -> Producer:
    return Producer(
        lambda gate, up: gated_op(gate, up, activation),
        lambda grad, gate, up: (*gated_backward_and_product(grad, gate, up, activation), grad),
    )


def _run(op: Any, constants: tuple[Any, ...], gate: Tensor, up: Tensor) -> Any:
    result = op.attempt(gate, up, *constants)
    return result if result is None else [result]


def _find_gelu(graph: Graph, term: Term) -> Iterator[Match]:
    for activation, others in _activations(term) if term.op == "mul" else ():
        if activation.name != "silu" and not others:
            run = functools.partial(_gelu, "tanh" if activation.name == "gelu_tanh" else "none", term.dtype)
            yield Match("GELU as one op", "gelu", (activation.x,), (term,), run, saves=(activation.x,))


def _gelu(approximate: str, dtype: Any, x: Tensor) -> Any:
    return [F.gelu(x.to(dtype), approximate=approximate)]


GATE = Pattern(_find_gate, frozenset(["silu", "gelu", "sigmoid"]))
SPELLED_GELU = Pattern(_find_gelu, frozenset(["tanh", "erf"]))


# An MLP's two projections as one matmul with the gate in its epilogue, where no gradient is needed.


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
    if gated_gemm.name in choices.selected and not calls.settings.weighs_speed:
        return True
    x = tensors[0]
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocasting(x) else None
    specs = (None if each is None else replace(example(each), dtype=dtype or each.dtype) for each in tensors)
    engine, args = current_engine(), (*specs, activation)
    if _measured_ahead(engine, engine.evidence, x.device, args):
        return True
    engine.record(gated_gemm, args)
    return False


@functools.lru_cache(maxsize=1024)
def _measured_ahead(engine: Engine, evidence: Evidence, device: torch.device, args: tuple[Any, ...]) -> bool:
    """On every backend, since the fused matmul takes the place of two of the vendor's."""
    plan = engine.plan(gated_gemm, args, {}, device, weighs_speed=True)
    if isinstance(plan, Refusal):
        return False
    return evidence.verdict(engine.executor.target(device), gated_gemm.name, plan) is not None
