"""Finds where a layer's `forward` could fuse two steps that belong to different children.

It runs the method on symbols. Each child is opaque, and the only other steps that a symbol allows are +, *,
halving, and taking the first of a pair, so a method that does anything else has no sites.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sites:
    gate: str | None = None
    """A child whose result is only multiplied by another tensor."""
    addend: str | None = None
    """A child whose result is only added to another tensor."""
    norm: str | None = None
    """The child that takes that sum."""
    projections: tuple[str, ...] = ()
    """The children that make the gate's input and the other factor, of one tensor and for nothing else."""


@dataclass(eq=False)
class _Symbol:
    step: str
    operands: tuple[Any, ...] = ()
    users: list["_Symbol"] = field(default_factory=list)

    def __post_init__(self) -> None:
        for operand in self.operands:
            if isinstance(operand, _Symbol):
                operand.users.append(self)

    def __add__(self, other: Any) -> "_Symbol":
        return _Symbol("+", (self, other))

    def __mul__(self, other: Any) -> "_Symbol":
        return _Symbol("*", (self, other))

    def chunk(self, chunks: int, dim: int = 0) -> list["_Symbol"]:
        return [_Symbol("chunk", (self,)) for _ in range(chunks)]

    def __iter__(self) -> Iterator[Any]:
        return iter([self, _Symbol("second")])

    def __bool__(self) -> bool:
        raise TypeError("a branch on a tensor")


class _Child:
    def __init__(self, name: str, calls: list[_Symbol]) -> None:
        self._name, self._calls = name, calls

    def __call__(self, *args: Any, **kwargs: Any) -> _Symbol:
        self._calls.append(_Symbol(self._name, (*args, *kwargs.values())))
        return self._calls[-1]

    def __bool__(self) -> bool:
        raise TypeError("a branch on a setting")


@functools.cache
def find_sites(method: Callable[..., Any]) -> Sites:
    calls: list[_Symbol] = []
    layer = type("Layer", (), {"__slots__": (), "__getattr__": lambda self, name: _Child(name, calls)})()
    with contextlib.suppress(Exception):
        parameters = list(inspect.signature(method).parameters.values())[1:]
        required = [x for x in parameters if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD]
        result = method(layer, *(_Symbol("argument") for _ in required))
        _Symbol("return", result if isinstance(result, tuple) else (result,))
        names = [call.step for call in calls]
        return _sites([call for call in calls if names.count(call.step) == 1])
    return Sites()


def _sites(calls: list[_Symbol]) -> Sites:
    def only_use(call: _Symbol, step: str) -> _Symbol | None:
        (use,) = call.users if len(call.users) == 1 else (None,)
        fits = use is not None and use.step == step and all(isinstance(x, _Symbol) for x in use.operands)
        return use if fits else None

    def is_unary(call: _Symbol) -> bool:
        return call in calls and len(call.operands) == 1

    # In `act(gate(x)) * up(x)` both factors are children's results. The activation's input is one too.
    factors = [call for call in calls if is_unary(call) and only_use(call, "*") is not None]
    opened = next((x for x in factors if getattr(x.operands[0], "step", "argument") != "argument"), None)
    gate, projections = None, []
    if opened is not None:
        gate = opened.step
        pair = [opened.operands[0], *(x for x in opened.users[0].operands if x is not opened)]
        if all(is_unary(x) and len(x.users) == 1 and x.operands[0] is pair[0].operands[0] for x in pair):
            projections = [x.step for x in pair]
    for call in calls:
        if (total := only_use(call, "+")) is not None:
            for user in filter(is_unary, total.users):
                return Sites(gate, call.step, user.step)
    return Sites(gate, projections=tuple(projections))
