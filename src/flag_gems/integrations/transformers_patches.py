"""Applies the fusions to transformers' models while `enable()` holds, whenever they are imported."""

import sys
from collections.abc import Collection
from types import ModuleType

from flag_gems.integrations import loss_fusion, swaps, transformers_attention
from flag_gems.integrations.fusions import fusions_of
from flag_gems.integrations.import_watch import ImportWatch
from flag_gems.integrations.layer_fusions import rope_fusion
from flag_gems.integrations.swaps import Fusion

_ATTENTION, _ATTENTION_MODULE = "attention", "transformers.modeling_utils"

OPS = frozenset(
    [_ATTENTION, "rms_norm", "rope", "gated", "gated_gemm", "gelu", "skip_layer_norm", *loss_fusion.OPS]
)
FAMILIES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("gemma", "gemma2", "gemma3", "phi3", "gpt2", "bert"),
)
_MODULES = (
    _ATTENTION_MODULE,
    "transformers.activations",
    *(f"transformers.models.{name}.modeling_{name}" for name in FAMILIES),
)
_applied: frozenset[str] | None = frozenset()
"""None in the middle of a change."""


def select(ops: Collection[str], fused_loss: bool | None) -> None:
    """Makes these, and no others, the ops that transformers' models get from us."""
    global _applied
    loss_fusion.fused_loss = fused_loss
    wanted = OPS.intersection(ops)
    if wanted == _applied:
        return
    _applied, swaps.selected = None, wanted
    swaps.remove_unwanted()
    transformers_attention.uninstall()
    (_watch.start if wanted else _watch.stop)()
    for name in _MODULES if wanted else ():
        if name in sys.modules:
            _patch(sys.modules[name])
    _applied = wanted


def _patch(module: ModuleType) -> None:
    if module.__name__ == _ATTENTION_MODULE:
        if _ATTENTION in swaps.selected:
            transformers_attention.install()
        return
    classes = (
        x for x in list(vars(module).values()) if isinstance(x, type) and x.__module__ == module.__name__
    )
    fusions: list[Fusion | None] = [fusion for owner in classes for fusion in fusions_of(owner)]
    for fusion in (*fusions, rope_fusion(module)):
        if fusion and fusion.ops & swaps.selected:
            swaps.install(fusion)


_watch = ImportWatch(_MODULES, _patch)
