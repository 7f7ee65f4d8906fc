"""`flag_gems.patch`: the fusions for one model, of any library, with or without `enable()`."""

import functools
import inspect

from torch import nn

from flag_gems.fusion import account, choices, discovery, structure
from flag_gems.fusion.rehearsal import rehearsed
from flag_gems.fusion.transformers import loss_fusion


class Patched:
    """By each layer's name in `named_modules()`. A model that has not run is rehearsed on fake tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    @property
    def changed(self) -> dict[str, str]:
        """What runs fused."""
        return self._verdicts()[0]

    @property
    def left(self) -> dict[str, str]:
        """Why nothing does. PyTorch's own layers and mere containers are not listed."""
        return self._verdicts()[1]

    def __repr__(self) -> str:
        return f"Patched(changed={self.changed}, left={self.left})"

    def _verdicts(self) -> tuple[dict[str, str], dict[str, str]]:
        has_run = any(account.outcome_of(x) is not None for x in self._model.modules())
        return _verdicts_of(self._model) if has_run else self._rehearsed

    @functools.cached_property
    def _rehearsed(self) -> tuple[dict[str, str], dict[str, str]]:
        with rehearsed(self._model) as twin:
            return _verdicts_of(twin)


def patch(model: nn.Module, *, fused_loss: bool | None = None) -> Patched:
    """Fuses the layers of `model` that compute something we know. Its parameters and hooks are untouched."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not {type(model).__name__}")
    choices.check_fused_loss(fused_loss)
    for layer in model.modules():
        vars(layer)[choices.MARK] = fused_loss
    discovery.discover(model, pinned=True)
    return Patched(model)


def _verdicts_of(model: nn.Module) -> tuple[dict[str, str], dict[str, str]]:
    changed: dict[str, dict[str, None]] = {}
    left: dict[str, str] = {}
    for name, layer in model.named_modules():
        outcome = account.outcome_of(layer)
        for description, path, reason in account.credits(outcome):
            place = ".".join(filter(None, (name, path)))
            if reason:
                left[place] = reason
            else:
                changed.setdefault(place, {})[description] = None
        if isinstance(outcome, str):
            left[name] = outcome
        elif outcome is None and loss_fusion.is_for(layer):
            unwanted = vars(layer).get(choices.MARK) is False
            forward = inspect.unwrap(type(layer).forward)
            if reason := loss_fusion.UNWANTED if unwanted else loss_fusion.why_not_fusable(forward, layer):
                left[name] = reason
            else:
                changed[name] = {loss_fusion.DESCRIPTION: None}
        elif not (structure.is_stock(type(layer)) or layer._modules or _is_activation(layer, name, changed)):
            left.setdefault(name, "it is not a layer that we know")
    return {name: ", ".join(x) for name, x in changed.items()}, {
        name: x for name, x in left.items() if name not in changed
    }


def _is_activation(layer: nn.Module, name: str, changed: dict[str, dict[str, None]]) -> bool:
    """It has no state, and its parent's fusion takes it in."""
    return not (layer._parameters or layer._buffers) and name.rpartition(".")[0] in changed
