"""Gives transformers' mixtures of experts to our fused op, where they would take its grouped products."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from flag_gems.fusion import swaps
from flag_gems.ops.moe.expert_ops import fused_experts_op, trained_experts_op
from flag_gems.runtime import calls
from flag_gems.runtime.tracing import needs_grad, will_be_recomputed

OP = "fused_experts"
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh", "GELUActivation": "gelu"}


_layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def install(model: nn.Module) -> None:
    moe: Any = sys.modules.get("transformers.integrations.moe")
    layers = [x for x in model.modules() if "has_gate" in vars(x) and "is_transposed" in vars(x)]
    if moe and layers:
        _layers.update(layers)
        for owner, name in ((_table(moe), "grouped_mm"), (moe, "grouped_mm_experts_forward")):
            swap = swaps.swap_of(owner, name, lambda: _run)
            if swap and swap.original.__globals__ is vars(moe):  # Else it is the script's own.
                swap.install()


class _Entries:
    """A dict, as an object whose attributes can be swapped."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.__dict__ = entries


@functools.cache
def _table(moe: Any) -> _Entries:
    return _Entries(moe.ExpertsInterface._global_mapping)


def _activation(experts: Any) -> str | None:
    """If the layer is activation(gate) * up between two products, and no more."""
    moe = sys.modules["transformers.integrations.moe"]
    gate = swaps.original(type(experts)._apply_gate)
    if experts.has_bias or not experts.has_gate or getattr(experts, "has_post_expert_norm", False):
        return None
    if gate is not moe._default_apply_gate or "_apply_gate" in experts.__dict__:
        return None
    function = experts.act_fn
    if not isinstance(function, nn.Module):
        return "silu" if function is F.silu else None
    is_stock = type(function).__module__ in ("torch.nn.modules.activation", "transformers.activations")
    is_watched = function._forward_hooks or function._forward_pre_hooks or "forward" in function.__dict__
    return _ACTIVATIONS.get(type(function).__name__) if is_stock and not is_watched else None


def _run(original: Callable[..., Tensor], experts: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    # In a layer that we capture, Dynamo is told that nothing is being compiled.
    activation = None if torch.compiler.is_compiling() or kwargs or len(args) != 3 else _activation(experts)
    if activation is None or nn.modules.module._global_forward_hooks:
        return original(experts, *args, **kwargs)
    call: Any = (*args, experts.gate_up_proj, experts.down_proj, activation, experts.is_transposed)
    if torch.compiler.is_dynamo_compiling():
        return stock_experts(*call)
    found = attempt(*call)
    return original(experts, *args) if found is None else found


def stock_experts(
    x: Tensor, ids: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, activation: str, transposed: bool
) -> Tensor:
    """Stays one call in a captured graph, for a pattern to replace. By itself it runs transformers' code."""
    if is_fake(x):
        return torch.empty_like(x).requires_grad_(needs_grad((x, weights, w1, w2)))
    forward = swaps.original(sys.modules["transformers.integrations.moe"].grouped_mm_experts_forward)
    return forward(
        next(layer for layer in _layers if getattr(layer, "gate_up_proj", None) is w1), x, ids, weights
    )


def attempt(
    x: Tensor, ids: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, activation: str, transposed: bool
) -> Tensor | None:
    matrices = (w1.mT, w2.mT) if transposed else (w1, w2)
    args = x.to(w1.dtype), *matrices, weights, ids, None, activation, False
    if needs_grad(args) or will_be_recomputed():
        out, _ = trained_experts_op.attempt(*args, routed=calls.settings.routed) or (None, None)
        fused_experts_op.counter.triton += out is not None  # The name by which it is selected.
    else:
        out = fused_experts_op.attempt(*args, routed=calls.settings.routed)
    return out if out is None else out.to(x.dtype)
