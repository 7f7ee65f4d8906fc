"""The calls outside a model's layers, such as its last norm, that can be given the packed rows instead."""

from typing import Any

from torch import Tensor

from flag_gems.fusion.tokens import is_pointwise
from flag_gems.fusion.unpadding.padded import Padded, tensors_in

_CASTS = frozenset(["to", "float", "type_as", "contiguous", "detach"])
_OPERATORS = {
    "__rsub__": "sub",
    "__rdiv__": "div",
    "__rtruediv__": "div",
    "__pow__": "pow",
    "__rpow__": "pow",
}
_WHOLE = (slice(None), slice(0, None), Ellipsis)


def changes_nothing(name: str, args: Any, kwargs: Any) -> bool:
    """Whether its result has the values and the shape of its first argument."""
    if not args or type(x := args[0]) is not Padded:
        return False
    if name == "__getitem__":
        return all(isinstance(each, slice | type(...)) and each in _WHOLE for each in _indices(args[1]))
    if name in ("view", "reshape") and not kwargs:
        shape = args[1] if isinstance(args[1], tuple | list) else args[1:]
        return len(shape) == x.ndim and all(a in (b, -1) for a, b in zip(shape, x.shape, strict=True))
    return name == "dropout" and (kwargs.get("p") == 0 or kwargs.get("training") is False)


def picks_one_position(name: str, args: Any) -> bool:
    """As a pooler does."""
    return name == "__getitem__" and [type(x) for x in _indices(args[1])[:2]] == [slice, int]


def _indices(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def is_row_wise(name: str, args: Any, kwargs: Any) -> bool:
    tensors = tensors_in((args, kwargs))
    if any(type(x) is Padded and (x.ndim != 3 or x.is_read) for x in tensors) or "out" in kwargs:
        return False
    others: list[Tensor] = [x for x in tensors if type(x) is not Padded]
    if name in _CASTS:
        return type(args[0]) is Padded and "memory_format" not in kwargs
    if name == "linear":
        return len(others) == len(tensors) - 1 and type(tensors[0]) is Padded and others[0].ndim == 2
    if any(x.ndim > 1 for x in others) or kwargs.get("inplace") or name.endswith("_") != name.startswith("_"):
        return False
    second = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("normalized_shape"))
    if name in ("layer_norm", "rms_norm"):
        return len(second) == 1
    if name == "mean":
        return second in (-1, 2) and kwargs.get("keepdim") is True
    return name in ("gelu", "silu", "relu") or is_pointwise(_OPERATORS.get(name, name))
