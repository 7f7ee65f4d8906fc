"""Reduces a call to a cache key and its slots, and on a miss to the specs that a planner reads."""

import functools
import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.runtime.plan import Transfer, require
from flag_gems.runtime.registry import Op
from flag_gems.runtime.specs import ALIGNMENT, EDGES, GeneratorSpec, ScalarSpec, TensorSpec, scalar_spec
from flag_gems.runtime.torch_adapter import TENSOR_GUARDS, TensorGuards, storage_id, unavailable
from flag_gems.runtime.tracing import REAL_TYPES

_NUMBERS = (bool, int, float)
_SEQUENCES = (list, tuple)
_PLAIN = frozenset([*_NUMBERS, str, torch.dtype])
"""Tested first, because `isinstance(value, Tensor)` is slow to say no."""
_HAS_NAMES = hasattr(Tensor, "has_names")
"""Recent versions of torch have dropped named tensors."""
_LONG_LIST, _RECENT_LISTS = 32, 16
_recent_lists: list[tuple[int, Any, object]] = []


def call_key(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
    """The parts of the key, and the tensors and run-time scalars in slot order."""
    key: list[Any] = []
    slots: list[Any] = []
    written: list[Tensor] = []
    _extend(key, slots, written, enumerate(args), op)
    if kwargs:
        key += kwargs
        _extend(key, slots, written, kwargs.items(), op)
    if written and _needs_placement(slots, written):
        key.append(_placement(slots, written))
    return key, slots


def _extend(
    key: list[Any], slots: list[Any], written: list[Tensor], named: Iterable[tuple[Any, Any]], op: Op
) -> None:
    for name, value in named:
        kind = type(value)
        if value is None:
            key.append(None)
        elif kind not in _PLAIN and isinstance(value, Tensor):
            slots.append(value)
            dtype, address = value.dtype, value.data_ptr()
            misalignment = address % ALIGNMENT if address else None
            key += (value.shape, value.stride(), dtype, value.device, misalignment, value.is_neg())
            if _HAS_NAMES and value.has_names():  # type: ignore[attr-defined]
                key.append(value.names)  # type: ignore[attr-defined]
            if dtype.is_complex:
                key.append(value.is_conj())
            if name in op.writes:
                written.append(value)
        elif name in op.runtime_scalars and isinstance(value, _NUMBERS):
            slots.append(value)
            key += (kind, bisect_left(EDGES, value), bisect_right(EDGES, value))
        elif kind not in _PLAIN and isinstance(value, _SEQUENCES):
            key += (list, len(value))
            if len(value) >= _LONG_LIST and (layout := _layout_of_list(value, op)):
                key.append(layout)
                slots += value
                written += value if name in op.writes else ()
            else:
                _extend(key, slots, written, zip(itertools.repeat(name), value), op)
        elif kind is torch.Generator:
            slots.append(value)
            key += (kind, value.device)
        else:
            # True, 1 and 1.0 hash alike, as do 0.0 and -0.0; NaN equals nothing.
            key += (kind, value.hex() if isinstance(value, float) else value)


def _layout_of_list(values: Sequence[Any], op: Op) -> object:
    """One part that stands for the parts of many aligned tensors, or None if they are not that.

    An optimizer brings the same shapes at every step, and PyTorch's guards recognise them in one call.
    """
    global _recent_lists
    if not REAL_TYPES.issuperset(map(type, values)):
        return None
    addresses = list(map(Tensor.data_ptr, values))
    if not all(addresses) or math.gcd(*addresses) % ALIGNMENT:
        return None
    for count, guard, layout in _recent_lists:
        if count == len(values) and guard(*values):
            return layout
    parts: list[Any] = []
    _extend(parts, [], [], zip(itertools.repeat(None), values), op)
    layout = _name_of_layout(tuple(parts))
    _recent_lists = [(len(values), guard_of(values), layout), *_recent_lists[: _RECENT_LISTS - 1]]
    return layout


def guard_of(tensors: Iterable[Tensor]) -> Callable[..., bool]:
    """Accepts distinct tensors with these classes, dtypes, devices, shapes, strides and dispatch keys."""
    if TENSOR_GUARDS in unavailable:
        return lambda *others: False
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.lru_cache(maxsize=256)
def _name_of_layout(parts: tuple[Any, ...]) -> object:
    """It hashes in no time."""
    return object()


def _written(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    written: list[Tensor] = []
    for name in op.writes:
        value = kwargs.get(name) if isinstance(name, str) else args[name] if name < len(args) else None
        if value is not None:
            written += value if isinstance(value, _SEQUENCES) else (value,)
    return written


def _needs_placement(slots: list[Any], written: list[Tensor]) -> bool:
    """A tensor that has elements, and its storage to itself, is placed by the rest of the key."""
    tensors = [x for x in slots if type(x) in REAL_TYPES or (type(x) not in _PLAIN and isinstance(x, Tensor))]
    return len(set(map(storage_id, tensors))) < len(tensors) or not all(map(Tensor.numel, written))


def _placement(slots: list[Any], written: list[Tensor]) -> tuple[tuple[int, int | None, int], ...]:
    """(slot, storage, address) of each tensor that is written or shares storage with one that is.

    Addresses come from the storage, because a tensor with no elements reports none.
    """
    storages = {id(tensor.untyped_storage()) for tensor in written}
    sharers: dict[int, list[int]] = {}
    for slot, value in enumerate(slots):
        if isinstance(value, Tensor) and (storage := id(value.untyped_storage())) in storages:
            sharers.setdefault(storage, []).append(slot)
    placement: list[tuple[int, int | None, int]] = []
    for group in sharers.values():
        base = slots[group[0]].untyped_storage().data_ptr()
        starts = [base + slots[slot].storage_offset() * slots[slot].element_size() for slot in group]
        origin = min(starts) - min(starts) % ALIGNMENT
        shared = group[0] if len(group) > 1 else None
        placement += [(slot, shared, start - origin) for slot, start in zip(group, starts, strict=True)]
    return tuple(placement)


def call_device(slots: Sequence[Any]) -> torch.device:
    """The one device of a call; 0-dim CPU tensors may stand beside tensors on any."""
    devices = {t.device for t in slots if isinstance(t, Tensor) and (t.ndim or not t.is_cpu)}
    if len(devices) > 1:
        raise Transfer("tensors are on different devices")
    return devices.pop() if devices else torch.device("cpu")


def describe(
    op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any], list[TensorSpec | ScalarSpec | GeneratorSpec]]:
    """The call with specs for its tensors and run-time scalars, and those specs in slot order.

    Tensors may be given as specs already, which is how tools plan with no device.
    """
    found: list[Any] = []

    def walk(name: int | str, value: Any, visit: Any) -> Any:
        if isinstance(value, _SEQUENCES):
            return [walk(name, item, visit) for item in value]
        is_scalar = name in op.runtime_scalars and isinstance(value, _NUMBERS)
        has_slot = is_scalar or isinstance(value, Tensor | TensorSpec) or type(value) is torch.Generator
        return visit(value) if has_slot else value

    def rebuild(visit: Any) -> tuple[list[Any], dict[str, Any]]:
        positional = [walk(position, value, visit) for position, value in enumerate(args)]
        return positional, {name: walk(name, value, visit) for name, value in kwargs.items()}

    rebuild(found.append)
    device = call_device(found)
    specs = [_spec(slot, value, device) for slot, value in enumerate(found)]
    written = [tensor for tensor in _written(op, args, kwargs) if isinstance(tensor, Tensor)]
    for slot, storage, address in _placement(found, written):
        specs[slot] = replace(specs[slot], storage=storage, address=address)
    remaining = iter(specs)
    return *rebuild(lambda value: next(remaining)), specs


def _spec(slot: int, value: Any, device: torch.device) -> Any:
    if isinstance(value, TensorSpec):
        return replace(value, slot=slot)
    if type(value) is torch.Generator:
        require(value.device.type == device.type, "the generator is for another device")
        return GeneratorSpec(slot)
    if not isinstance(value, Tensor):
        require(type(value) is float or -(2**63) <= value < 2**63, "an integer has more than 64 bits")
        return scalar_spec(slot, value)
    require(value.data_ptr() or not value.numel(), "a tensor has no memory")
    require(not value.is_neg() and not value.is_conj(), "a lazily negated or conjugated tensor")
    require(not (_HAS_NAMES and value.has_names()), "a named tensor")  # type: ignore[attr-defined]
    address = value.data_ptr() % ALIGNMENT
    on_host = value.device != device
    return TensorSpec(tuple(value.shape), value.stride(), value.dtype, slot, address=address, on_host=on_host)
