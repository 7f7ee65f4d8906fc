"""Runs a copy of a model on fake tensors, to learn what would be fused. The model itself is not touched."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from flag_gems.backends import active_backend
from flag_gems.fusion import discovery, layers, structure
from flag_gems.runtime import stats

_TOKENS = (2, 8)
_LIBRARIES = ("torch.", "transformers.", "peft.", "kernels.")
"""Their code is run. Any other is only traced, so it never meets a fake tensor."""


@contextlib.contextmanager
def rehearsed(model: nn.Module) -> Iterator[nn.Module]:
    mode, device = FakeTensorMode(allow_non_fake_inputs=True), active_backend().device
    copies: dict[int, Any] = {}
    with mode:
        for x in itertools.chain(model.parameters(), model.buffers()):
            fake = torch.empty(x.shape, dtype=x.dtype, device=device)
            copies[id(x)] = nn.Parameter(fake, x.requires_grad) if isinstance(x, nn.Parameter) else fake
    for module in model.modules():  # The script's hooks must not see fake tensors, but still be in the way.
        for hooks in (getattr(module, name) for name in structure.HOOKS):
            copies[id(hooks)] = type(hooks).fromkeys(hooks, lambda *args, **kwargs: None)
    twin = copy.deepcopy(model, copies)
    discovery.discover(twin, pinned=True)
    with mode, stats.uncounted(), torch.enable_grad(), mock.patch.object(layers, "rehearsing", True):
        _run_outermost(twin)
    yield twin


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
        elif layer and layer.rehearse(swap.original, module, x):
            return
    for child in module.children():
        _run_outermost(child)


def _is_of_a_library(module: nn.Module) -> bool:
    home = getattr(inspect.unwrap(type(module).forward), "__globals__", {}).get("__name__", "")
    return home.startswith(_LIBRARIES) and "forward" not in vars(module)
