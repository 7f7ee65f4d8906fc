"""Recognises a model's eager attention function, with or without a soft cap."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flag_gems.integrations.recognition import first_match

_SCALE, _CAP, _GROUP = 0.37, 1.9, 2
_SHAPES = ((2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8), (2, 1, 3, 5))


def _known(caps: bool, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    k, v = (x[:, :, None, :, :].expand(2, 2, _GROUP, 5, 8).reshape(2, 4, 5, 8) for x in (k, v))
    scores = q @ k.transpose(2, 3) * _SCALE
    if caps:
        scores = torch.tanh(scores / _CAP) * _CAP
    weights = (scores + mask).softmax(-1, dtype=torch.float32).to(q.dtype)
    return (weights @ v).transpose(1, 2).contiguous()


_KNOWN = {caps: functools.partial(_known, caps) for caps in (False, True)}


def applies_softcap(function: Callable[..., Any]) -> bool | None:
    """Whether it is attention that applies a `softcap`, or attention that ignores one; None if neither."""
    layer = types.SimpleNamespace(num_key_value_groups=_GROUP, training=False)
    options = {"dropout": 0.0, "scaling": _SCALE, "softcap": _CAP, "sliding_window": 2}
    return first_match(lambda *inputs: function(layer, *inputs, **options)[0], _SHAPES, _KNOWN)
