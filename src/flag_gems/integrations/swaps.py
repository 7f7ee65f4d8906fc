"""Replaces methods and functions of another library, and puts them back.

A swap is made on a class or on a Python module, so it reaches models built before or after, leaves state
dicts and hooks as they are, and survives `deepcopy`. Each call then asks whether it is wanted.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

MARK = "_flag_gems_patch"
"""An attribute of the layers that `patch(model)` chose."""

selected: frozenset[str] = frozenset()
"""The ops that `enable()` gives to every model."""


@dataclass(frozen=True)
class Fusion:
    owner: Any
    attribute: str
    ops: frozenset[str]
    """Those that it may run."""
    description: str
    run: Callable[..., Any]
    """Takes the original function and then its arguments."""
    obstacle: Callable[[nn.Module], str | None] = lambda layer: None
    """Why it would leave this layer as it is."""


@dataclass
class _Swap:
    fusion: Fusion
    holder: Any
    name: str
    original: Any
    replacement: Any
    pinned: bool = False

    @property
    def holds(self) -> bool:
        """False once another library has patched over it."""
        return getattr(self.holder, self.name) is self.replacement


_swaps: dict[tuple[int, str], _Swap] = {}


def is_wanted(op: str, layer: nn.Module) -> bool:
    return op in selected or MARK in layer.__dict__


def original(function: Any) -> Any:
    """What was there before any swap of ours."""
    is_ours = function is not None and getattr(function, "_flag_gems_swap", None) is function
    return function.__wrapped__ if is_ours else function


def _place(fusion: Fusion) -> tuple[Any, str] | None:
    """A decorated method is replaced where its innermost decorator keeps it. Outside, it would change the
    method's identity, by which transformers decides whether to checkpoint a layer.
    """
    function = original(vars(fusion.owner)[fusion.attribute])
    innermost = inspect.unwrap(function)
    if innermost is function or not isinstance(fusion.owner, type):
        return fusion.owner, fusion.attribute
    while function.__wrapped__ is not innermost:
        function = function.__wrapped__
    cells = getattr(function, "__closure__", None) or ()
    return next(
        ((cell, "cell_contents") for cell in cells if original(cell.cell_contents) is innermost), None
    )


def install(fusion: Fusion, pinned: bool = False) -> bool:
    """A pinned swap outlives `disable()`. False if a decorator hides the method."""
    if (place := _place(fusion)) is None:
        return False
    key, present = (id(place[0]), place[1]), getattr(*place)
    if key not in _swaps or not _swaps[key].holds:

        @functools.wraps(present, updated=())
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return fusion.run(present, *args, **kwargs)

        vars(replacement)["_flag_gems_swap"] = replacement
        _swaps[key] = _Swap(fusion, *place, present, replacement)
        setattr(*place, replacement)
    _swaps[key].pinned |= pinned
    return True


def remove_unwanted() -> None:
    for key, swap in list(_swaps.items()):
        if not (swap.pinned or swap.fusion.ops & selected):
            if swap.holds:
                setattr(swap.holder, swap.name, swap.original)
            del _swaps[key]
