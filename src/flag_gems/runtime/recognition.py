"""Recognises a call that was seen before, by PyTorch's tensor guards, in a fraction of the time of its key.

A recogniser accepts only calls to which `signature.call_key` would give the same plan.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.runtime.registry import Op
from flag_gems.runtime.signature import guard_of
from flag_gems.runtime.specs import ALIGNMENT, EDGES
from flag_gems.runtime.tracing import REAL_TYPES
from flag_gems.runtime.unrolling import Source

Recogniser = Callable[[Sequence[Any], Mapping[str, Any]], list[Any] | None]
"""From a call's arguments to its slots, or to None for another kind of call."""

_SINGLETONS = (type(None), bool, torch.dtype, torch.layout, torch.memory_format)
_BOUNDS = (-math.inf, *EDGES, math.inf)


class _Unusual(Exception):
    """Such a call is known by its key alone."""


class _Writer(Source):
    """Gathers the tests of one call."""

    def __init__(self) -> None:
        super().__init__()
        self.tests: list[str] = []
        self.slots: list[str] = []
        self.tensors: dict[str, Tensor] = {}
        self.written: set[str] = set()

    def tensor(self, name: str, value: Tensor, is_written: bool) -> None:
        self.slots.append(name)
        first = next((other for other, x in self.tensors.items() if x is value), name)
        self.tensors[first] = value
        if first != name:
            self.tests.append(f"{name} is {first}")
        if is_written:
            self.written.add(first)

    def runtime_scalar(self, name: str, value: float) -> None:
        self.slots.append(name)
        below, above = bisect_left(EDGES, value), bisect_right(EDGES, value)
        low, high = _BOUNDS[below : below + 2]
        within = f"{self.named(low)} < {name} < {self.named(high)}"
        test = within if below == above else f"{name} == {self.named(value)}"
        self.tests.append(f"type({name}) is {type(value).__name__} and {test}")

    def constant(self, name: str, value: Any) -> None:
        kind = type(value)
        if kind in _SINGLETONS:
            self.tests.append(f"{name} is {self.named(value)}")
        elif kind is float and not value:  # It equals the zero of the other sign.
            self.tests.append(f"type({name}) is float and {name}.hex() == {self.named(value.hex())}")
        elif kind in (int, float, str, torch.device):
            self.tests.append(f"type({name}) is {self.named(kind)} and {name} == {self.named(value)}")
        elif kind in (list, tuple):
            self.tests.append(f"type({name}) is {kind.__name__} and len({name}) == {len(value)}")
            for place, item in enumerate(value):
                self.constant(f"{name}[{place}]", item)
        else:
            raise _Unusual

    def memory(self) -> None:
        """Every tensor is aligned and has memory, and no other shares the storage of a written one."""
        self.tests.append(f"{self.named(guard_of(self.tensors.values()))}({', '.join(self.tensors)})")
        for name, tensor in self.tensors.items():
            if tensor.numel() or name in self.written:
                self.tests.append(f"(address := {name}.data_ptr()) and not address % {ALIGNMENT}")
        for name in sorted(self.written):
            self.tests.append(f"(storage := {name}.untyped_storage()) is not None")
            self.tests += [f"storage is not {x}.untyped_storage()" for x in self.tensors if x != name]


def recogniser(
    op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], settings: Mapping[Callable[[], Any], Any]
) -> Recogniser | None:
    """`settings` are functions that must go on giving those values."""
    writer = _Writer()
    places: list[int | str] = [*range(len(args)), *kwargs]
    names = [f"x{number}" for number in range(len(places))]
    try:
        for place, name, value in zip(places, names, (*args, *kwargs.values()), strict=True):
            if type(value) in REAL_TYPES:
                writer.tensor(name, value, place in op.writes)
            elif place not in op.runtime_scalars or value is None:
                writer.constant(name, value)
            elif type(value) in (bool, int, float):
                writer.runtime_scalar(name, value)
            else:
                raise _Unusual
    except _Unusual:
        return None
    writer.memory()
    tests = [*writer.tests, *(f"{writer.named(read)}() == {writer.named(x)}" for read, x in settings.items())]
    keywords = zip(names[len(args) :], kwargs, strict=True)
    recognise = writer.function(
        "args, kwargs",
        f"if len(args) != {len(args)} or {f'len(kwargs) != {len(kwargs)}' if kwargs else 'kwargs'}: return",
        f"[{', '.join(names[: len(args)])}] = args",
        *(f"{name} = kwargs.get({writer.named(keyword)}, ...)" for name, keyword in keywords),
        f"if {' and '.join(tests)}: return [{', '.join(writer.slots)}]",
    )
    # It refuses even this call if a tensor is unaligned, or overlaps one that is written.
    return recognise if recognise(args, kwargs) else None
