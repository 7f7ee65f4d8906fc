"""Gives transformers' mixtures of experts to our fused op, where they would take its grouped matmuls."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from flag_gems.fusion import bypass, swaps
from flag_gems.fusion.transformers import adapter
from flag_gems.ops.moe.expert_ops import fused_experts_op, trained_experts_op
from flag_gems.runtime import calls
from flag_gems.runtime.tracing import needs_grad, will_be_recomputed

OP = "fused_experts"
_GELU = torch._C._nn.gelu
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: F.silu(x),  # Looked up at each call, as the modules do.
    "gelu": _GELU,
    "gelu_tanh": functools.partial(_GELU, approximate="tanh"),
}

_forward: Any = None
_gate: Any = None
"""transformers' own, once it is installed."""


def install(model: nn.Module) -> None:
    global _forward, _gate
    if any(map(adapter.is_experts, model.modules())) and (stock := adapter.experts()):
        _forward, _gate = stock.forward, stock.gate
        for owner, name in stock.places:
            swap = swaps.swap_of(owner, name, lambda: _run)
            if swap and swap.original is _forward:  # Else it is the script's own.
                swap.install()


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


def _why_patched(*modules: nn.Module) -> str | None:
    return bypass.why_not((_forward, _gate, "torch.nn.functional.silu"), modules)


def _why_not(experts: Any) -> str | None:
    if not adapter.are_plain_experts(experts, _gate):
        return "the experts have a bias, a norm or a gate of their own"
    if _activation(function := experts.act_fn) is None:
        return "no kernel for the experts' activation"
    return _why_patched(function) if isinstance(function, nn.Module) else _why_patched()


def _run(original: Callable[..., Tensor], experts: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    # In a layer that we capture, Dynamo is told that nothing is being compiled.
    if torch.compiler.is_compiling() or kwargs or len(args) != 3:
        return original(experts, *args, **kwargs)
    is_captured = torch.compiler.is_dynamo_compiling()
    if reason := _why_not(experts):
        if not is_captured:
            calls.fall_back(fused_experts_op, reason, by_policy=True)
        return original(experts, *args)
    w1, w2 = experts.gate_up_proj, experts.down_proj  # Read once, since a parametrization computes them.
    if w1.shape[0] != experts.num_experts:
        return original(experts, *args)
    options = _activation(experts.act_fn), experts.is_transposed, adapter.is_expert_parallel(experts)
    call: Any = (*args, w1, w2, *options)
    found = None if is_captured else _fused(*call)
    return stock_experts(*call) if found is None else found


def stock_experts(
    x: Tensor, ids: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, activation: str, *options: bool
) -> Tensor:
    """Stays one call in a captured graph, for a pattern to replace. By itself it runs transformers' code."""
    if is_fake(x):
        return torch.empty_like(x).requires_grad_(needs_grad((x, weights, w1, w2)))
    return _forward(adapter.plain_experts(_gate, w1, w2, _FUNCTIONS[activation], *options), x, ids, weights)


def attempt(*call: Any) -> Tensor | None:
    """`stock_experts` in a graph, which has no guard on the code that it stands for."""
    if reason := _why_patched():
        calls.fall_back(fused_experts_op, reason, by_policy=True)
        return None
    return _fused(*call)


def _fused(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    w1: Tensor,
    w2: Tensor,
    activation: str,
    transposed: bool,
    _: bool,
) -> Tensor | None:
    matrices = (w1.mT, w2.mT) if transposed else (w1, w2)
    args = x.to(w1.dtype), *matrices, weights, ids, None, activation, False
    if needs_grad(args) or will_be_recomputed():
        out, _saved = trained_experts_op.attempt(*args, routed=calls.settings.routed) or (None, None)
        fused_experts_op.counter.triton += out is not None  # The name by which it is selected.
    else:
        out = fused_experts_op.attempt(*args, routed=calls.settings.routed)
    return out if out is None else out.to(x.dtype)
