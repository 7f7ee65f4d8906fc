"""The norms, rotations and activations that we know, each written out as the ATen calls that make it up."""

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.integrations.recognition import first_match
from flag_gems.ops.gate.reference import ACTIVATIONS

_EPS = 3e-5  # Not a default anywhere, so the trace shows that the layer reads its own.


def _unit(x: Tensor) -> Tensor:
    wide = x.float()
    return wide * (wide.pow(2).mean(-1, keepdim=True) + _EPS).rsqrt()


@dataclass(frozen=True)
class RmsStyle:
    rounds_first: bool
    """Whether the normalised row is rounded to the input's dtype before it meets the weight."""
    offset: float = 0.0
    """Added to the weight."""


_NORMS: dict[RmsStyle, Callable[..., Tensor]] = {
    RmsStyle(rounds_first=True): lambda x, weight: weight * _unit(x).to(x.dtype),
    RmsStyle(rounds_first=False): lambda x, weight: (weight * _unit(x)).to(x.dtype),
    RmsStyle(rounds_first=False, offset=1.0): lambda x, weight: (_unit(x) * (weight.float() + 1.0)).to(
        x.dtype
    ),
}


@dataclass(frozen=True)
class KnownNorm:
    style: RmsStyle
    eps: str
    """The attribute that holds it."""


@functools.cache
def known_norm(layer_type: type, forward: Callable[..., Any]) -> KnownNorm | None:
    """It may read its weight and one other attribute, which must prove to be the epsilon."""
    read: set[str] = set()

    def look_up(self: Any, name: str) -> float:
        read.add(name)
        return _EPS

    def layer(x: Tensor, weight: Tensor) -> Tensor:
        methods = {
            name: value for base in reversed(layer_type.__mro__[:-2]) for name, value in vars(base).items()
        }
        scratch = type("Scratch", (), {**_functions(methods), "__getattr__": look_up, "weight": weight})()
        return forward(scratch, x)

    style = first_match(layer, [(2, 3, 16), (16,)], _NORMS)
    return KnownNorm(style, read.pop()) if style and len(read) == 1 else None


def _functions(members: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in members.items() if callable(value) and not name.startswith("__")}


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos.unsqueeze(1) + torch.cat((-x[..., half:], x[..., :half]), -1) * sin.unsqueeze(1)


def _partly_turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    return torch.cat((_turned(x[..., :width], cos, sin), x[..., width:]), -1)


@functools.cache
def known_rope(function: Callable[..., Any]) -> str | None:
    """ "whole" if it rotates the halves of every head; "partial" if those of the features that cos covers."""
    for name, turn, width in (("partial", _partly_turned, 8), ("whole", _turned, 16)):

        def both(q: Tensor, k: Tensor, *angles: Tensor, turn: Any = turn) -> tuple[Tensor, Tensor]:
            return turn(q, *angles), turn(k, *angles)

        if first_match(function, [(2, 4, 3, 16), (2, 2, 3, 16), (2, 3, width), (2, 3, width)], {name: both}):
            return name
    return None


def _spelled_gelu(x: Tensor) -> Tensor:
    return x * 0.5 * (((x + x.pow(3.0) * 0.044715) * math.sqrt(2 / math.pi)).tanh() + 1.0)


@functools.cache
def spells_out_gelu(forward: Callable[..., Any]) -> bool:
    """Whether a layer's `forward` builds GELU's tanh form from eight elementary ops, and reads no state."""
    return bool(first_match(functools.partial(forward, None), [(2, 3, 16)], {"gelu_tanh": _spelled_gelu}))


_activations: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()


def known_activation(layer: nn.Module) -> str | None:
    """By the layer and not by its class, since some hold their function as an attribute."""
    if layer not in _activations:
        stateless = not (layer._parameters or layer._buffers or layer._modules)
        _activations[layer] = first_match(layer.forward, [(2, 3, 16)], ACTIVATIONS) if stateless else None
    return _activations[layer]
