"""Gives transformers' mixtures of experts to our fused op, where they would take its grouped matmuls."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flag_gems.fusion import account, bypass, checkpoints, choices, swaps
from flag_gems.fusion.transformers import adapter
from flag_gems.ops.fp8.experts import Options, fp8_experts
from flag_gems.ops.moe.biased_ops import biased_experts_op, with_output_bias
from flag_gems.ops.moe.expert_ops import fused_experts_op, trained_experts_op
from flag_gems.runtime import calls
from flag_gems.runtime.torch_adapter import is_fake, native_gelu
from flag_gems.runtime.tracing import needs_grad, will_be_recomputed

OP = "fused_experts"
DESCRIPTION = "experts"
TENSORS = 7
"""How many of `stock_experts`' arguments are tensors or None."""
_GELU = native_gelu
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: F.silu(x),  # Looked up at each call, as the modules do.
    "gelu": _GELU,
    "gelu_tanh": functools.partial(_GELU, approximate="tanh"),
}

_forward: Any = None
_gate: Any = None
"""transformers' own, once it is installed."""


def swaps_for(model: nn.Module) -> list[swaps.Swap]:
    global _forward, _gate
    layers = list(filter(adapter.is_experts, model.modules()))
    if not (layers and (stock := adapter.experts())):
        return []
    _forward, _gate = stock.forward, stock.gate
    for layer in layers:  # A captured graph runs these with no call of ours to count them.
        if reason := adapter.why_not_grouped(layer) or _why_not(layer):
            account.note(layer, DESCRIPTION, reason, account.OWN_CODE)
    found = (swaps.swap_of(owner, name, lambda: _run) for owner, name in stock.places)
    ours = [swap for swap in found if swap and swap.original is _forward]  # Else it is the script's own.
    if len(ours) == len(stock.places) and stock.chooser:
        ours += filter(None, [swaps.swap_of(*stock.chooser, lambda: _choose)])
    return ours


def _activation(function: Any) -> str | None:
    if not isinstance(function, nn.Module):
        return "silu" if function is F.silu else None
    kind = type(function).__name__
    if kind in ("SiLU", "SiLUActivation"):
        return "silu"
    if kind == "GELUActivation" and getattr(function, "act", None) is _GELU:
        return "gelu"
    if kind == "GELUTanh" and isinstance(act := getattr(function, "act", None), functools.partial):
        return "gelu_tanh" if act.func is _GELU and act.keywords.get("approximate") == "tanh" else None
    return None


def _why_patched(gate: Callable[..., Tensor], *modules: nn.Module) -> str | None:
    return bypass.why_not((_forward, gate, "torch.nn.functional.silu"), modules)


def _why_not(experts: Any) -> str | None:
    if (gate := adapter.gate_of(experts)) is None:
        return "the experts have a norm, or no gate of their class's"
    if gate is not _gate:
        is_known = adapter.name_of_clamped_gate(gate) is not None
        return _why_patched(gate) if is_known else "no kernel for the experts' own gate"
    if _activation(function := experts.act_fn) is None:
        return "no kernel for the experts' activation"
    return _why_patched(gate, function) if isinstance(function, nn.Module) else _why_patched(gate)


def _gate_options(experts: Any) -> tuple[Any, float, float | None]:
    """The name of an activation or of a clamped gate, and the latter's slope and limit."""
    gate = adapter.gate_of(experts)
    if gate is _gate:
        return _activation(experts.act_fn), 1.0, None
    name: Any = adapter.name_of_clamped_gate(gate)
    known = adapter.CLAMPED_GATES[name]
    return name, float(getattr(experts, known.slope)), float(getattr(experts, known.limit))


def _is_wanted(experts: Any, args: Any, kwargs: Any) -> bool:
    # In a layer that we capture, Dynamo is told that nothing is being compiled.
    return not (torch.compiler.is_compiling() or kwargs) and len(args) == 3 and OP in choices.ops_for(experts)


def _choose(original: Callable[..., Tensor], experts: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """transformers' choice asks about the device and its stream, which a graph cannot follow."""
    if torch.compiler.is_dynamo_compiling() and _is_wanted(experts, args, kwargs) and not _why_not(experts):
        return _run(_forward, experts, *args)
    return original(experts, *args, **kwargs)


def _run(original: Callable[..., Tensor], experts: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    if not _is_wanted(experts, args, kwargs):
        return original(experts, *args, **kwargs)
    is_captured = torch.compiler.is_dynamo_compiling()
    if not (reason := _why_not(experts)):
        w1, w2 = experts.gate_up_proj, experts.down_proj  # Read once, since a parametrization computes them.
        reason = None if w1.shape[0] == experts.num_experts else "it holds only some of its experts"
    if reason:
        if not is_captured:
            account.note(experts, DESCRIPTION, reason)
            calls.fall_back(fused_experts_op, reason, by_policy=True)
        return original(experts, *args)
    options = *_gate_options(experts), experts.is_transposed, adapter.is_expert_parallel(experts)
    call: Any = (*args, w1, w2, *adapter.biases_of(experts), *options)
    if is_captured:
        return stock_experts(*call)
    found = _fused(*call)
    account.note(experts, DESCRIPTION, "its kernel declined the call" if found is None else None)
    return stock_experts(*call) if found is None else found


def _gate_named(name: str) -> Callable[..., Tensor]:
    return _gate if name in _FUNCTIONS else adapter.clamped_gate(name)


def stock_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    gate: str,
    slope: float,
    limit: float | None,
    *options: bool,
) -> Tensor:
    """Stays one call in a captured graph, for a pattern to replace. By itself it runs transformers' code."""
    if is_fake(x):
        return torch.empty_like(x).requires_grad_(needs_grad((x, weights, w1, w2, b1, b2)))
    known = adapter.CLAMPED_GATES.get(gate)
    attributes: Any = {known.slope: slope, known.limit: limit} if known else {"act_fn": _FUNCTIONS[gate]}
    layer = adapter.plain_experts(_gate_named(gate), attributes, w1, w2, b1, b2, *options)
    return _forward(layer, x, ids, weights)


def attempt(*call: Any, in_fp8: bool = False) -> Tensor | None:
    """`stock_experts` in a graph, which has no guard on the code that it stands for."""
    if reason := _why_patched(_gate_named(call[TENSORS])):
        calls.fall_back(fused_experts_op, reason, by_policy=True)
        return None
    return (_in_fp8 if in_fp8 else _fused)(*call)


def _in_fp8(
    x: Tensor, ids: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, b1: Any, b2: Any, *rest: Any
) -> Tensor:
    gate, slope, limit, transposed, _ = rest
    known, trains = adapter.CLAMPED_GATES.get(gate), needs_grad((x, weights, w1, w2, b1))
    options = Options(gate, (), False, transposed, trains, checkpoints.saves_activations())
    if known:
        clamp = slope, limit, -limit, limit, 1.0
        options = options._replace(activation="silu", clamp=clamp, interleaved=known.is_interleaved)
    out = fp8_experts(x, w1, w2, b1, weights, ids, options)
    return out if b2 is None else with_output_bias(out, b2, weights, ids)


def _fused(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    w1: Tensor,
    w2: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    gate: str,
    slope: float,
    limit: float | None,
    transposed: bool,
    _: bool,
) -> Tensor | None:
    tensors = x.to(w1.dtype), *((w1.mT, w2.mT) if transposed else (w1, w2)), weights, ids
    weighs_speed, known = calls.settings.weighs_speed, adapter.CLAMPED_GATES.get(gate)
    if known or b1 is not None:
        shape = ("silu", known.is_interleaved) if known else (gate, False)
        results = biased_experts_op.attempt(*tensors, b1, *shape, slope, limit, weighs_speed=weighs_speed)
    elif needs_grad(tensors) or will_be_recomputed():
        results = trained_experts_op.attempt(*tensors, None, gate, False, weighs_speed=weighs_speed)
    else:
        out = fused_experts_op.attempt(*tensors, None, gate, False, weighs_speed=weighs_speed)
        return out if out is None else out.to(x.dtype)
    if results is None:
        return None
    fused_experts_op.counter.triton += 1  # The name by which it is selected.
    return (results[0] if b2 is None else with_output_bias(results[0], b2, weights, ids)).to(x.dtype)
