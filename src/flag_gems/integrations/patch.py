"""`flag_gems.patch`: the fusions for one model, of any library, with or without `enable()`."""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from flag_gems.integrations import swaps
from flag_gems.integrations.fusions import fusions_of
from flag_gems.integrations.known_layers import known_activation
from flag_gems.integrations.layer_fusions import calls_rope, rope_caller_fusion, rope_fusion
from flag_gems.integrations.swaps import Fusion

_UNWANTED = "fused_loss is False"


@dataclass(frozen=True)
class Patched:
    """By each layer's name in `named_modules()`."""

    changed: dict[str, str]
    """What is now fused."""
    left: dict[str, str]
    """Why nothing is. PyTorch's own layers and mere containers are not listed."""


def patch(model: nn.Module, *, fused_loss: bool | None = None) -> Patched:
    """Fuses the layers of `model` that compute something we know. Its parameters and hooks are untouched."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not {type(model).__name__}")
    check_fused_loss(fused_loss)
    report = Patched({}, {})
    for name, layer in model.named_modules():
        fusions, reason = _verdict(layer, fused_loss)
        if not all(swaps.install(fusion, pinned=True) for fusion in fusions):
            fusions, reason = [], "a decorator hides its forward"
        if fusions or reason == _UNWANTED:
            vars(layer)[swaps.MARK] = fused_loss
        if fusions:
            report.changed[name] = fusions[0].description
        elif reason:
            report.left[name] = reason
    return report


def check_fused_loss(fused_loss: object) -> None:
    if fused_loss is not None and not isinstance(fused_loss, bool):
        raise ValueError(f"fused_loss is {fused_loss!r}; it must be None, True or False")


def _fusions(layer: nn.Module) -> Iterator[Fusion]:
    """Those of the methods that this layer really runs, which it may inherit."""
    for base in type(layer).__mro__:
        for fusion in fusions_of(base):
            used, found = (inspect.unwrap(getattr(owner, fusion.attribute)) for owner in (type(layer), base))
            if used is found:
                yield fusion


def _verdict(layer: nn.Module, fused_loss: bool | None) -> tuple[list[Fusion], str | None]:
    owner: Any = next(base for base in type(layer).__mro__ if "forward" in vars(base))
    for fusion in _fusions(layer):
        if "forward" in vars(layer) and fusion.attribute == "forward":
            return [], "it has a forward of its own"
        if fused_loss is False and "cross_entropy" in fusion.ops:
            return [], _UNWANTED
        reason = fusion.obstacle(layer)
        return [] if reason else [fusion], reason
    if calls_rope(owner.forward):
        rope = rope_fusion(sys.modules[inspect.unwrap(owner.forward).__module__])
        return (
            ([rope, rope_caller_fusion(owner)], None)
            if rope
            else ([], "its rotation is not one that we know")
        )
    is_foreign_leaf = not owner.__module__.startswith("torch.") and not layer._modules
    is_foreign_leaf = is_foreign_leaf and not known_activation(layer)
    return [], "it is not a layer that we know" if is_foreign_leaf else None
