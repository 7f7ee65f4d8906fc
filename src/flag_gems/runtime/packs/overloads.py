"""Which ATen overloads a pack may take over, and the arguments that its planner gets for them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from flag_gems.backends.errors import UnknownNameError
from flag_gems.runtime.registry import aten_overload


def _variants(name: str) -> list[str]:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    variants = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    spelled = (name if variant == "default" else f"{name}.{variant}" for variant in variants)
    # The rest exist only in TorchScript.
    return [overload for overload in spelled if torch._C._dispatch_has_kernel(f"aten::{overload}")]


def _is_composed(overload: str) -> bool:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, f"aten::{overload}")
    return has("CompositeImplicitAutograd") and not has("CPU")


def overridable(written: str) -> str:
    """The overload's name as ops declare it. Raises ValueError if a pack cannot take it over."""
    overload = written.removeprefix("torch.ops.").removeprefix("aten::").removeprefix("aten.")
    overload = overload.removesuffix(".default")
    if overload not in (variants := _variants(overload.partition(".")[0])):
        others = f"; it has {', '.join(variants)}" if variants else ""
        raise UnknownNameError(f"ATen has no overload {written!r}{others}")
    schema = aten_overload(overload)._schema
    if any(argument.alias_info for argument in schema.arguments):
        raise ValueError(
            f"{overload} writes or views an argument. Name an overload that returns new tensors; "
            "its in-place and out= forms follow"
        )
    if _is_composed(overload):
        raise ValueError(f"PyTorch composes {overload} from other ops, with their gradients; override those")
    if not (schema.returns and all(str(result.type) == "Tensor" for result in schema.returns)):
        raise ValueError(f"{overload} returns something other than tensors")
    return overload


def forms_of(overload: str) -> tuple[str, ...]:
    """`overload`, then the `out=` and in-place overloads that take the same arguments."""

    def inputs(of: str) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in aten_overload(of)._schema.arguments if not x.is_out]

    name = overload.partition(".")[0]
    others = (each for each in (*_variants(name), *_variants(f"{name}_")) if each != overload)
    return overload, *(x for x in others if inputs(x) == inputs(overload) and not _is_composed(x))


def in_full(overload: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Each of the schema's arguments with its value. The Python dispatcher omits those at their defaults."""
    arguments = aten_overload(overload)._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | dict(kwargs)
    if unknown := [*args[len(arguments) :], *(given.keys() - {argument.name for argument in arguments})]:
        raise TypeError(f"{overload} takes no argument {unknown[0]!r}")
    if missing := [x.name for x in arguments if x.name not in given and not x.has_default_value()]:
        raise TypeError(f"{overload} needs the argument {missing[0]!r}")
    return [(argument, given.get(argument.name, argument.default_value)) for argument in arguments]
