"""Runs a copy of a model on fake tensors, to learn what would be fused. The model itself is not touched."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from flag_gems.backends import active_backend
from flag_gems.fusion import layers, structure
from flag_gems.runtime import stats

_TOKENS = (2, 8)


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
    with mode, stats.uncounted(), torch.enable_grad(), mock.patch.object(layers, "rehearsing", True):
        _run_outermost(twin)
    yield twin


def _run_outermost(module: nn.Module) -> None:
    """Each module that takes one tensor: tokens, or rows as wide as its first parameter."""
    first = next((x for x in module.modules() if any(p is not None for p in x._parameters.values())), None)
    if first is not None:
        weight = next(first.parameters())
        with contextlib.suppress(Exception):  # It takes something else.
            if isinstance(first, nn.Embedding):
                module(weight.new_zeros(_TOKENS, dtype=torch.long))
            else:
                module(weight.new_zeros(*_TOKENS, weight.shape[-1]))
            return
    for child in module.children():
        _run_outermost(child)
