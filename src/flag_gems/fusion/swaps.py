"""Replaces methods and functions of another library, and puts them back.

A swap is made on a class or on a Python module, so it reaches models built before or after, leaves state
dicts and hooks as they are, and survives `deepcopy`. Each call then asks whether it is wanted.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from flag_gems.runtime.tracing import hidden_from_dynamo

Run = Callable[..., Any]
"""Takes the original function and then its arguments. If it has an `is_bypassed()`, that is asked first."""


class Swap:
    def __init__(self, holder: Any, name: str, run: Run) -> None:
        self._holder, self._name, self.run = holder, name, run
        self.original = getattr(holder, name)
        self.replacement = _replacement(self.original, run)
        self.pinned = False
        """Whether it outlives `disable()`."""

    def install(self) -> None:
        _installed.add(self)
        self._change(self.original, self.replacement)

    def remove(self) -> None:
        self._change(self.replacement, self.original)
        _installed.discard(self)

    def rebind(self, module: Any) -> None:
        """accelerate's hooks keep the bound method that they wrap."""
        for name, value in vars(module).items():
            if isinstance(value, types.MethodType) and value.__func__ is self.original:
                vars(module)[name] = types.MethodType(self.replacement, value.__self__)

    def _change(self, old: Any, new: Any) -> None:
        if getattr(self._holder, self._name) is old:  # Else another library has patched it since.
            setattr(self._holder, self._name, new)


_installed: set[Swap] = set()
_swaps: weakref.WeakKeyDictionary[Any, dict[Any, Swap]] = weakref.WeakKeyDictionary()
"""By owner and original. One is made once, since bound methods and guards remember the replacement."""


def _replacement(function: Any, run: Run) -> Any:
    # Dynamo can follow only functions into a closure, so the replacement holds nothing else.
    def ours(args: Any, kwargs: Any) -> Any:
        return run(function, *args, **kwargs)

    is_bypassed = getattr(run, "is_bypassed", lambda: False)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if is_bypassed() else ours(args, kwargs)

    hidden_from_dynamo(ours, recursively=False)
    # TorchScript reads the original's source, and looks its names up in the replacement's globals.
    clone = types.FunctionType(replacement.__code__, function.__globals__, closure=replacement.__closure__)
    functools.update_wrapper(clone, function)
    vars(clone)["_flag_gems_swap"] = clone
    return hidden_from_dynamo(clone, recursively=False)


def original(function: Any) -> Any:
    """What was there before any swap of ours."""
    is_ours = function is not None and getattr(function, "_flag_gems_swap", None) is function
    return function.__wrapped__ if is_ours else function


def _place(owner: Any, attribute: str) -> tuple[Any, str]:
    """A decorated method is replaced where its innermost decorator keeps it. Outside, it would change the
    method's identity, by which transformers decides whether to checkpoint a layer.
    """
    function = original(vars(owner)[attribute])
    innermost = inspect.unwrap(function)
    if innermost is not function and isinstance(owner, type):
        while function.__wrapped__ is not innermost:
            function = function.__wrapped__
        for cell in getattr(function, "__closure__", None) or ():
            if original(cell.cell_contents) is innermost:
                return cell, "cell_contents"
    return owner, attribute


def swap_of(owner: Any, attribute: str, make_run: Callable[[], Run]) -> Swap | None:
    """Not yet installed. None unless `owner` has, or inherits, a Python function of that name."""
    owner = next((base for base in getattr(owner, "__mro__", ()) if attribute in vars(base)), owner)
    if not inspect.isfunction(vars(owner).get(attribute)):
        return None
    place = _place(owner, attribute)
    function = original(getattr(*place))
    if not inspect.isfunction(function):
        return None
    # transformers decorates an inherited method again in each subclass, so classes may share a place.
    for swap in (
        swaps.get(function) for base in getattr(owner, "__mro__", [owner]) if (swaps := _swaps.get(base))
    ):
        if swap and swap._holder is place[0]:
            return swap
    if function is not getattr(*place):
        return None  # A script has copied our replacement from another class.
    swap = _swaps.setdefault(owner, {})[function] = Swap(*place, make_run())
    return swap


def are_any_pinned() -> bool:
    return any(swap.pinned for swap in _installed)


def unpinned() -> list[Swap]:
    """Those that are installed."""
    return [swap for swap in _installed if not swap.pinned]
