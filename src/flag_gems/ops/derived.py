"""A function for each ATen op that we serve, under ATen's name and under FlagGems'.

It calls the op as a script would, so autograd, autocast and version counters are PyTorch's. A dispatch mode,
which holds for this call and this thread alone, then puts our kernel where the device's would run.
"""

import functools
from collections.abc import Callable
from importlib import resources
from typing import Any

import torch

from flag_gems.ops.catalog import OPS
from flag_gems.runtime import calls
from flag_gems.runtime.registry import Op, aten_overload, has_overload
from flag_gems.runtime.torch_adapter import (
    DispatchKey,
    TorchDispatchMode,
    dispatch_mode_count,
    kernel_at,
    schema_of,
    schemas_named,
)
from flag_gems.runtime.tracing import hidden_from_dynamo, obstacle
from flag_gems.templates.forms import form

_COMPOSITES = (DispatchKey.CompositeImplicitAutograd, DispatchKey.CompositeExplicitAutograd)


@functools.cache
def flaggems_names() -> dict[str, list[str]]:
    """Those that are not ATen's, each with the overloads that it stands for."""
    lines = resources.files(__package__).joinpath("flaggems_names.txt").read_text("utf-8").splitlines()
    return {name: overloads for name, *overloads in map(str.split, lines) if name != "#"}


@functools.cache
def _served() -> dict[str, Op]:
    """By overload. An adapter's op has a function of its own."""
    return {overload: op for op in OPS.values() if not op.adapter for overload in op.aten}


@functools.cache
def _packets() -> dict[str, Op]:
    return {_packet(overload): op for overload, op in _served().items()}


def _packet(overload: str) -> str:
    return overload.partition(".")[0]


@functools.cache
def names() -> dict[str, str]:
    """From a function's name to the overload that it stands for, or to a packet of them."""
    found = {packet: packet for packet in _packets() if hasattr(torch.ops.aten, packet)}
    for name, overloads in flaggems_names().items():
        if served := [x for x in overloads if _packet(x) in _packets() and has_overload(x)]:
            found[name] = served[0]
    return found


class _OnTriton(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import Dynamo, which takes seconds.

    @hidden_from_dynamo
    def __torch_dispatch__(self, overload: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = overload.name().removeprefix("aten::"), kwargs or {}
        if op := _served().get(name):
            # An op that is also enabled meets the call again, and accounts for it there.
            is_enabled = op.name in calls.settings.patched
            if prepared := calls.prepare(form(op, name), args, kwargs, tentative=is_enabled):
                return prepared[0](prepared[1])
        elif op := _packets().get(_packet(name)):
            # `sum`, say, is written with `sum.dim_IntList`.
            for key in filter(overload.has_kernel_for_dispatch_key, _COMPOSITES):
                with self:
                    return kernel_at(overload, key)(*args, **kwargs)
            calls.fall_back(op, f"no kernel for {name}")
        else:
            return overload(*args, **kwargs)
        # A number that stands for a tensor needs the sibling overload that takes one.
        pairs = zip(schema_of(overload).arguments, args, strict=False)
        has_number = any(
            str(x.type) == "Tensor" and not isinstance(value, torch.Tensor) for x, value in pairs
        )
        return (overload.overloadpacket if has_number else overload)(*args, **kwargs)


def _schema_of(name: str) -> Any:
    """The one that the function's arguments follow, or None if they choose among several."""
    if name in flaggems_names():
        return schema_of(aten_overload(names()[name]))
    schemas = (x for x in schemas_named(f"aten::{name}") if x.arguments)
    plain = [x for x in schemas if "Tensor" in str(x.arguments[0].type) and not x.arguments[-1].is_out]
    return plain[0] if len(plain) == 1 else None


@functools.cache
def function(name: str) -> Callable[..., Any]:
    """As FlagGems' do, it takes keyword arguments by position too, and lets flags and Nones be left out."""
    packet_name, schema = _packet(names()[name]), _schema_of(name)
    packet, op = getattr(torch.ops.aten, packet_name), _packets()[packet_name]
    parameters = schema.arguments if schema else []
    by_position = sum(not x.kwarg_only for x in parameters)
    keywords = [x.name for x in parameters[by_position:]]
    defaults = [
        (place, x.name, False if str(x.type) == "bool" else None)
        for place, x in enumerate(parameters)
        if not x.has_default_value() and str(x.type).startswith(("bool", "Optional"))
    ]

    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs = {key: value for place, key, value in defaults if place >= len(args)} | kwargs
        if by_position < len(args) <= by_position + len(keywords):
            args, kwargs = args[:by_position], kwargs | dict(zip(keywords, args[by_position:]))  # noqa: B905
        if torch.compiler.is_compiling():
            return packet(*args, **kwargs)
        if reason := "under a dispatch mode" if dispatch_mode_count() else obstacle(args):
            calls.fall_back(op, reason)
            return packet(*args, **kwargs)
        with _OnTriton():
            return packet(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.__module__ = "flag_gems.ops"
    call.__doc__ = f"`torch.ops.aten.{names()[name]}` on Triton, with or without `enable()`."
    return call
