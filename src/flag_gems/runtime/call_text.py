"""A call's arguments as JSON values, with each type kept. Reading them back runs no code."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch

from flag_gems.runtime.specs import GeneratorSpec, TensorSpec

_NAMED = (torch.dtype, torch.layout, torch.memory_format)


def encode_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Raises TypeError for a value that has no such form."""
    return {"args": encode(args), "kwargs": {name: encode(value) for name, value in kwargs.items()}}


def decode_arguments(call: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple(decode(call["args"])), {name: decode(value) for name, value in call["kwargs"].items()}


def encode(value: Any) -> Any:
    match value:
        case list() | tuple():
            return [encode(item) for item in value]
        case TensorSpec():
            fields = asdict(value) | {"dtype": str(value.dtype).removeprefix("torch.")}
            return {"tensor": {name: x for name, x in fields.items() if name != "slot"}}
        case GeneratorSpec():
            return {"generator": value.slot}
        case torch.device():
            return {"device": str(value)}
        case None | bool() | int() | float() | str():
            return value
    if isinstance(value, _NAMED):
        return {"torch": str(value).removeprefix("torch.")}
    raise TypeError(f"an argument of type {type(value).__name__} cannot be written to a file")


def decode(value: Any) -> Any:
    """Raises ValueError, TypeError or KeyError for what `encode` did not write."""
    match value:
        case list():
            return [decode(item) for item in value]
        case {"tensor": fields}:
            sizes = {name: tuple(fields[name]) for name in ("shape", "strides")}
            return TensorSpec(**fields | sizes | {"dtype": decode({"torch": fields["dtype"]})})
        case {"generator": slot}:
            return GeneratorSpec(slot)
        case {"device": name}:
            return torch.device(name)
        case {"torch": name} if isinstance(vars(torch).get(name), _NAMED):
            return vars(torch)[name]
        case dict():
            raise ValueError(f"{value} is not an argument that this version knows")
    return value
