"""`flag_gems.patch`: the fusions for one model, of any library, with or without `enable()`."""

import contextlib
import copy
import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from flag_gems.backends import active_backend
from flag_gems.fusion import account, bypass, choices, discovery, layers, structure
from flag_gems.fusion.transformers import loss_fusion
from flag_gems.runtime import stats
from flag_gems.runtime.calls import turn_off
from flag_gems.runtime.torch_adapter import FUSION, FakeTensorMode, why_unavailable


class Patched:
    """By each layer's name in `named_modules()`. A model that has not run gets a dry run on fake tensors."""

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
        if cause := why_unavailable(FUSION):
            return {}, {"": cause}
        has_run = any(account.outcome_of(x) is not None for x in self._model.modules())
        return _verdicts_of(self._model) if has_run else self._dry_run_verdicts

    @functools.cached_property
    def _dry_run_verdicts(self) -> tuple[dict[str, str], dict[str, str]]:
        with dry_run(self._model) as replica:
            return _verdicts_of(replica, is_dry_run=True)


def patch(
    model: nn.Module,
    *,
    fused_loss: bool | None = None,
    unpad: bool | None = None,
    precision: str | None = None,
) -> Patched:
    """Fuses the layers of `model` that compute something we know. Its parameters and hooks are untouched."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not {type(model).__name__}")
    choices.check(fused_loss=fused_loss, unpad=unpad)
    choices.check_precision(precision)
    if cause := why_unavailable(FUSION):
        turn_off(FUSION, cause)
        return Patched(model)
    for layer in model.modules():
        vars(layer).update(
            {choices.MARK: fused_loss, choices.UNPAD_MARK: unpad, choices.PRECISION_MARK: precision}
        )
    discovery.prepare(model, pinned=True)
    return Patched(model)


def _verdicts_of(model: nn.Module, is_dry_run: bool = False) -> tuple[dict[str, str], dict[str, str]]:
    changed: dict[str, dict[str, None]] = {}
    left: dict[str, str] = {}
    for name, layer in model.named_modules():
        outcome, credits = account.outcome_of(layer), account.credits_of(layer)
        if is_dry_run:  # It passes no labels.
            credits = [x for x in credits if x[0] != loss_fusion.DESCRIPTION]
        for description, path, reason in credits:
            place = account.joined(name, path)
            if reason:
                left[place] = reason
            else:
                changed.setdefault(place, {})[description] = None
        if isinstance(outcome, str):
            left[name] = outcome
        elif not credits and loss_fusion.is_for(layer):
            unwanted = vars(layer).get(choices.MARK) is False
            forward = inspect.unwrap(type(layer).forward)
            if reason := loss_fusion.UNWANTED if unwanted else loss_fusion.why_not_fusable(forward, layer):
                left[name] = reason
            else:
                changed[name] = {loss_fusion.DESCRIPTION: None}
        elif not (
            credits
            or structure.is_stock(type(layer))
            or layer._modules
            or _is_activation(layer, name, changed)
        ):
            left.setdefault(name, "it is not a layer that we know")
    return {name: ", ".join(x) for name, x in changed.items()}, {
        name: x for name, x in left.items() if name not in changed
    }


def _is_activation(layer: nn.Module, name: str, changed: dict[str, dict[str, None]]) -> bool:
    """It has no state, and its parent's fusion takes it in."""
    return not (layer._parameters or layer._buffers) and name.rpartition(".")[0] in changed


# Runs a copy of a model on fake tensors, to learn what would be fused. The model itself is not touched.

_TOKENS = (2, 8)
_LIBRARIES = ("torch.", "transformers.", "peft.", "kernels.")
"""Their code is run. Any other is only traced, so it never meets a fake tensor."""


@contextlib.contextmanager
def dry_run(model: nn.Module) -> Iterator[nn.Module]:
    mode, device = FakeTensorMode(allow_non_fake_inputs=True), active_backend().device
    copies: dict[int, Any] = {}
    with mode:
        for x in itertools.chain(model.parameters(), model.buffers()):
            fake = torch.empty(x.shape, dtype=x.dtype, device=device)
            copies[id(x)] = nn.Parameter(fake, x.requires_grad) if isinstance(x, nn.Parameter) else fake
    for module in model.modules():  # The script's hooks must not see fake tensors, but still be in the way.
        for hooks in (getattr(module, name) for name in bypass.HOOKS):
            copies[id(hooks)] = type(hooks).fromkeys(hooks, lambda *args, **kwargs: None)
    replica = copy.deepcopy(model, copies)
    discovery.prepare(replica, pinned=True)
    with mode, stats.uncounted(), torch.enable_grad(), mock.patch.object(layers, "is_dry_run", True):
        _run_outermost(replica)
    yield replica
    account.forget(replica)


def _run_outermost(module: nn.Module) -> None:
    """Each module that takes one tensor: tokens, or rows as wide as its first parameter."""
    first = next((x for x in module.modules() if any(p is not None for p in x._parameters.values())), None)
    if first is not None:
        weight = next(first.parameters())
        x = (
            weight.new_zeros(_TOKENS, dtype=torch.long)
            if isinstance(first, nn.Embedding)
            else weight.new_zeros(*_TOKENS, *weight.shape[-1:])
        )
        swap, layer = discovery.method_of(module, "forward")
        if all(map(_is_of_a_library, module.modules())):
            with contextlib.suppress(Exception):  # It takes something else.
                module(x)
                return
        elif layer and layer.capture_in_dry_run(swap.original, module, x):
            return
    for child in module.children():
        _run_outermost(child)


def _is_of_a_library(module: nn.Module) -> bool:
    home = getattr(inspect.unwrap(type(module).forward), "__globals__", {}).get("__name__", "")
    return home.startswith(_LIBRARIES) and "forward" not in vars(module)
