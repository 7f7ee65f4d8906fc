"""Layers that are replaced whole: RMSNorm, RoPE and a GELU spelled out."""

import functools
import inspect
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flag_gems.functional.library import leave_to_pytorch
from flag_gems.functional.norm import rms_norm_op
from flag_gems.functional.rope import rope_op
from flag_gems.integrations import swaps
from flag_gems.integrations.known_layers import KnownNorm, known_norm, known_rope, spells_out_gelu
from flag_gems.integrations.swaps import Fusion
from flag_gems.runtime import calls

ROPE = "apply_rotary_pos_emb"


def _is_for_the_compiler() -> bool:
    """Under `policy="auto"` a compiler gets the original, which it can fuse with its neighbours."""
    return calls.settings.routed and torch.compiler.is_compiling()


def attempt_norm(known: KnownNorm, layer: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    weight, style = layer.weight, known.style
    if style.offset:
        weight = weight.float() + style.offset
    return rms_norm_op.attempt(x, residual, weight, 1, float(getattr(layer, known.eps)), style.rounds_first)


def norm_fusion(owner: type, forward: Callable[..., Any]) -> Fusion | None:
    if (known := known_norm(owner, forward)) is None:
        return None
    helpers = {
        name: getattr(owner, name) for name in forward.__code__.co_names if callable(vars(owner).get(name))
    }

    def obstacle(layer: nn.Module) -> str | None:
        same = all(getattr(type(layer), name) is helper for name, helper in helpers.items())
        return None if same and layer.weight is not None else "it differs from the norm of its class"

    def run(original: Any, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        ours = swaps.is_wanted("rms_norm", layer) and not _is_for_the_compiler() and not obstacle(layer)
        results = attempt_norm(known, layer, *args) if ours and len(args) == 1 and not kwargs else None
        return original(layer, *args, **kwargs) if results is None else results[0]

    return Fusion(owner, "forward", frozenset(["rms_norm"]), "RMSNorm", run, obstacle)


def gelu_fusion(owner: type, forward: Callable[..., Any]) -> Fusion | None:
    def run(original: Any, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if swaps.is_wanted("gelu", layer) and len(args) == 1 and args[0].is_floating_point():
            return F.gelu(*args, approximate="tanh")
        return original(layer, *args, **kwargs)

    return (
        Fusion(owner, "forward", frozenset(["gelu"]), "GELU as one op", run)
        if spells_out_gelu(forward)
        else None
    )


class _Thread(threading.local):
    in_patched_layer = False


_thread = _Thread()


def rope_fusion(module: ModuleType) -> Fusion | None:
    """RoPE is a function of the model's Python module, not a layer."""
    function = swaps.original(vars(module).get(ROPE))
    if not callable(function) or (extent := known_rope(function)) is None:
        return None

    def attempt(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
        covered = cos.shape[-1] == q.shape[-1] or (extent == "partial" and cos.shape[-1] % 2 == 0)
        if not (
            q.dtype == k.dtype
            and cos.dtype == sin.dtype
            and unsqueeze_dim in (1, 2)
            and cos.ndim == 3
            and covered
        ):
            return leave_to_pytorch(rope_op.op, "not the shapes and dtypes that Llama passes")
        dtype = torch.promote_types(q.dtype, cos.dtype)
        return rope_op.attempt(q, k, cos, sin, None, False, unsqueeze_dim == 1, dtype)

    def run(original: Any, *args: Any, **kwargs: Any) -> Any:
        marked = not torch.compiler.is_compiling() and _thread.in_patched_layer
        ours = (marked or "rope" in swaps.selected) and not _is_for_the_compiler()
        plain = len(args) == 4 and kwargs.keys() <= {"unsqueeze_dim"}
        results = attempt(*args, **kwargs) if ours and plain else None
        return original(*args, **kwargs) if results is None else results

    return Fusion(module, ROPE, frozenset(["rope"]), "RoPE", run)


def calls_rope(forward: Callable[..., Any]) -> bool:
    return ROPE in getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_names", ())


@functools.cache
def rope_caller_fusion(owner: type) -> Fusion:
    """Tells the function, which has no layer to ask, that `patch(model)` chose its caller."""

    def run(original: Any, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if swaps.MARK not in layer.__dict__ or torch.compiler.is_compiling():
            return original(layer, *args, **kwargs)
        before, _thread.in_patched_layer = _thread.in_patched_layer, True
        try:
            return original(layer, *args, **kwargs)
        finally:
            _thread.in_patched_layer = before

    return Fusion(owner, "forward", frozenset(), "RoPE", run)
