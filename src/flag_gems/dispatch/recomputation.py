"""Makes a checkpoint's recomputation repeat its forward pass, whatever has been enabled or tuned since.

Both of PyTorch's kinds keep the function to run again in an attribute. While anything is enabled, that is a
property which ties the function to the patches that hold when it is stored. The tie outlives the property.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from flag_gems.runtime.torch_adapter import CHECKPOINTED_FUNCTIONS

Scope = Callable[[], AbstractContextManager[None]]


class _Tied:
    def __init__(self, function: Callable[..., Any], scope: Scope) -> None:
        self._function, self._scope = function, scope

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._scope():
            return self._function(*args, **kwargs)


def _tying(name: str, capture: Callable[[bool], Scope]) -> property:
    def store(holder: Any, function: Any) -> None:
        vars(holder)[name] = function and _Tied(function, capture(False))

    def load(holder: Any) -> Any:
        function = vars(holder)[name]
        # One that is not tied was stored while nothing was enabled.
        return function if isinstance(function, _Tied | None) else _Tied(function, capture(True))

    return property(load, store)


def watch(capture: Callable[[bool], Scope] | None) -> None:
    """`capture(stock)` gives a scope with the present patches, or with none."""
    for owner, name in CHECKPOINTED_FUNCTIONS:
        if capture and name not in vars(owner):
            setattr(owner, name, _tying(name, capture))
        elif not capture and name in vars(owner):
            delattr(owner, name)
