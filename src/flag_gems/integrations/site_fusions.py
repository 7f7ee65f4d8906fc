"""Fusions across a layer's children: an activation with its product, and a residual add with its norm."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.functional.gate import gated_op
from flag_gems.functional.layer_norm import skip_layer_norm_op
from flag_gems.functional.tracing import is_autocasting
from flag_gems.integrations import swaps
from flag_gems.integrations.known_layers import KnownNorm, known_activation, known_norm
from flag_gems.integrations.layer_fusions import attempt_norm
from flag_gems.integrations.postponed import Postponed, why_not_skippable, with_children
from flag_gems.integrations.projections import Projection, attempt_gated_product, should_fuse
from flag_gems.integrations.sites import find_sites
from flag_gems.integrations.swaps import Fusion
from flag_gems.runtime import calls

_LEAST_ROUTED_ELEMENTS = 2**20
"""Under `policy="auto"`. Below this, one of PyTorch's launches costs less than the Python that saves it."""


def _is_worth_fusing(args: tuple[Any, ...]) -> bool:
    if torch.compiler.is_compiling() or not args or not isinstance(args[0], Tensor):
        return False  # A compiler fuses these for itself.
    return not calls.settings.routed or args[0].numel() >= _LEAST_ROUTED_ELEMENTS


def _are_alike(x: Tensor, other: Any) -> bool:
    return isinstance(other, Tensor) and x.dtype == other.dtype and x.shape == other.shape


class _Gate(Postponed):
    def __init__(self, activation: nn.Module, x: Any) -> None:
        self._activation, self._x = activation, x

    def value(self) -> Tensor:
        return self._activation(self._x.value() if isinstance(self._x, Projection) else self._x)

    def __mul__(self, up: Any) -> Tensor:
        gate, name = self._x, known_activation(self._activation) or ""
        if isinstance(gate, Projection) and isinstance(up, Projection):
            if (fused := attempt_gated_product(gate, up, name)) is not None:
                return fused
            gate, up = gate.value(), up.value()
        fused = gated_op.attempt(gate, up, name) if _are_alike(gate, up) else None
        return self.value() * up if fused is None else fused

    __rmul__ = __mul__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("mul", "__mul__") and not kwargs and isinstance(args[1], cls):
            return args[1] * args[0]
        return super().__torch_function__(function, types, args, kwargs)


def gate_fusion(owner: type, attribute: str, method: Callable[..., Any]) -> Fusion | None:
    sites = find_sites(method)
    if (name := sites.gate) is None:
        return None

    def obstacle(layer: nn.Module) -> str | None:
        activation = getattr(layer, name)
        reason = why_not_skippable(activation) or (
            None if known_activation(activation) else "is not SiLU or GELU"
        )
        return reason and f"its {name} {reason}"

    def run(original: Any, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if swaps.is_wanted("gated", layer) and _is_worth_fusing(args) and not obstacle(layer):
            activation = getattr(layer, name)
            children: dict[str, Callable[..., Any]] = {name: functools.partial(_Gate, activation)}
            if linears := {child: getattr(layer, child) for child in sites.projections}:
                gate, up = linears.values()
                if should_fuse(layer, gate, up, args[0], known_activation(activation) or ""):
                    children |= {child: functools.partial(Projection, own) for child, own in linears.items()}
            layer = with_children(layer, **children)
        return original(layer, *args, **kwargs)

    return Fusion(owner, attribute, frozenset(["gated"]), "gated activation", run, obstacle)


class _Residual(Postponed):
    """One call's addend. Adding it computes the norm too, which is kept until the norm is asked for."""

    def __init__(self, child: Callable[..., Any], norm: nn.Module) -> None:
        self._child, self._norm = child, norm
        self._normalised = self._total = None

    def call_child(self, *args: Any, **kwargs: Any) -> Any:
        result = self._child(*args, **kwargs)
        self._x = result[0] if type(result) is tuple else result
        if not isinstance(self._x, Tensor):
            return result
        return (self, *result[1:]) if type(result) is tuple else self

    def call_norm(self, x: Any) -> Any:
        normalised, total = self._normalised, self._total
        self._normalised = self._total = None
        is_current = normalised is not None and x is total and (x.is_inference() or x._version == 0)
        return normalised if is_current else self._norm(x)

    def value(self) -> Tensor:
        return self._x

    def __add__(self, other: Any) -> Any:
        results = _add_and_normalise(self._norm, self._x, other) if _are_alike(self._x, other) else None
        if results is None:
            return self._x + other
        self._normalised, self._total = results[:2]
        return self._total

    __radd__ = __add__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("add", "__add__") and not kwargs and isinstance(args[1], cls):
            return args[1] + args[0]
        return super().__torch_function__(function, types, args, kwargs)


def _known_rms_norm(norm: nn.Module) -> KnownNorm | None:
    kind: Any = type(norm)
    return None if kind is nn.LayerNorm else known_norm(kind, swaps.original(kind.forward))


def _norm_op(norm: nn.Module) -> str | None:
    return "skip_layer_norm" if type(norm) is nn.LayerNorm else "rms_norm" if _known_rms_norm(norm) else None


def _add_and_normalise(norm: Any, x: Tensor, residual: Tensor) -> Any:
    if known := _known_rms_norm(norm):
        return attempt_norm(known, norm, x, residual)
    dims, widen = len(norm.normalized_shape), is_autocasting(x) and not x.is_cpu
    if x.shape[-dims:] != norm.normalized_shape:
        return None
    return skip_layer_norm_op.attempt(x, residual, norm.weight, norm.bias, dims, float(norm.eps), widen, True)


def residual_fusion(owner: type, forward: Callable[..., Any]) -> Fusion | None:
    sites = find_sites(forward)
    if (addend := sites.addend) is None or (name := sites.norm) is None:
        return None

    def obstacle(layer: nn.Module) -> str | None:
        norm = getattr(layer, name)
        reason = why_not_skippable(norm) or (None if _norm_op(norm) else "is not a norm that we know")
        return reason and f"its {name} {reason}"

    def run(original: Any, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _is_worth_fusing(args) and not obstacle(layer):
            norm = getattr(layer, name)
            if swaps.is_wanted(_norm_op(norm) or "", layer):
                residual = _Residual(getattr(layer, addend), norm)
                layer = with_children(layer, **{addend: residual.call_child, name: residual.call_norm})
        return original(layer, *args, **kwargs)

    ops = frozenset(["rms_norm", "skip_layer_norm"])
    return Fusion(owner, "forward", ops, "residual add with its norm", run, obstacle)
