"""Swaps RMSNorm and RoPE in transformers' Llama family, and puts them back.

The swap is made on the class and on the model's Python module, so it reaches models built before or after.
"""

import functools
import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

import torch

from flag_gems.integrations import transformers_layers as layers
from flag_gems.integrations.import_watch import ImportWatch
from flag_gems.runtime import calls

OPS = ("rms_norm", "rope")
FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_MODULES = tuple(f"transformers.models.{family}.modeling_{family}" for family in FAMILIES)

_selected: frozenset[str] = frozenset()
_swaps: list[tuple[Any, str, Any, Any]] = []
"""Owner, attribute, what was there, and what we put."""


def select(ops: Collection[str]) -> None:
    """Makes these, and no others, the ops that transformers' models get from us."""
    global _selected
    wanted = frozenset(ops).intersection(OPS)
    if wanted == _selected:
        return
    while _swaps:
        owner, name, original, replacement = _swaps.pop()
        if vars(owner).get(name) is replacement:  # Else another library has patched it since.
            setattr(owner, name, original)
    _selected = wanted
    if not wanted:
        _watch.stop()
        return
    _watch.start()
    for name in _MODULES:
        if name in sys.modules:
            _patch(sys.modules[name])


def _patch(module: ModuleType) -> None:
    if "rms_norm" in _selected:
        for layer in _norm_classes(module):
            if layers.is_llama_norm(layer, vars(layer)["forward"]):
                _swap(layer, "forward", "rms_norm", layers.attempt_norm)
    rope = getattr(module, "apply_rotary_pos_emb", None)
    if "rope" in _selected and rope is not None and layers.is_llama_rope(rope):
        _swap(module, "apply_rotary_pos_emb", "rope", layers.attempt_rope)


def _norm_classes(module: ModuleType) -> list[type]:
    named = (value for name, value in vars(module).items() if name.endswith("Norm"))
    return [layer for layer in named if isinstance(layer, type) and "forward" in vars(layer)]


def _swap(owner: Any, name: str, op: str, attempt: Callable[..., Any]) -> None:
    original = vars(owner)[name]

    @functools.wraps(original, updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        # Hooks keep bound methods, so this may be called after `disable()`. And under `policy="auto"`
        # a compiler gets the original, which it can fuse with its neighbours.
        ours = op in _selected and not (calls.settings.routed and torch.compiler.is_compiling())
        result = attempt(*args, **kwargs) if ours else None
        return original(*args, **kwargs) if result is None else result

    setattr(owner, name, replacement)
    _swaps.append((owner, name, original, replacement))


_watch = ImportWatch(_MODULES, _patch)
