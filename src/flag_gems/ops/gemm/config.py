"""`gemm(config=...)`. It travels as text, which a cache key, a schema and a shapes file can all hold."""

from collections.abc import Mapping
from typing import Any

_SIDES = (16, 32, 64, 128, 256, 512)
_ACCEPTED: dict[str, Any] = {
    "block_m": _SIDES,
    "block_n": _SIDES,
    "block_k": _SIDES,
    "stages": range(1, 9),
    "warps": (1, 2, 4, 8, 16),
    "splits": range(1, 65),
    "group": range(1, 65),
    "tma": (False, True),
    "persistent": (False, True),
    "halve_store": (False, True),
}


def as_text(config: Mapping[str, int] | None) -> str | None:
    if config is None:
        return None
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict such as {{'block_m': 64}}; found {type(config).__name__}")
    for name, value in config.items():
        if name not in _ACCEPTED:
            raise ValueError(f"config has no field {name!r}; the fields are {', '.join(_ACCEPTED)}")
        if not isinstance(value, int) or value not in _ACCEPTED[name]:
            accepted = _ACCEPTED[name]
            choices = f"from 1 to {accepted[-1]}" if isinstance(accepted, range) else f"one of {accepted}"
            raise ValueError(f"config[{name!r}] is {value!r}; it must be {choices}")
    return " ".join([f"{name}={int(value)}" for name, value in config.items()]) or None


def from_text(text: str | None) -> dict[str, int] | None:
    if text is None:
        return None
    return {name: int(value) for name, value in (field.split("=") for field in text.split())}
