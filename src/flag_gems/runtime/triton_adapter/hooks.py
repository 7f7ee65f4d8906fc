"""Specialises a kernel with `@triton.jit` hooks. Forks cannot take a function as a kernel argument."""

import types
from typing import Any

import triton

_bound: dict[Any, Any] = {}


def bind_hooks(kernel: Any, **hooks: Any) -> Any:
    """A copy of `kernel` in which it, and the helpers of its module, see `hooks` as globals."""
    key = (kernel.fn, *((name, hook.fn) for name, hook in hooks.items()))
    if key not in _bound:
        original = kernel.fn.__globals__
        namespace = {**original, **hooks}
        for name, value in list(original.items()):
            if name not in hooks and isinstance(value, type(kernel)) and value.fn.__globals__ is original:
                namespace[name] = _clone(value, namespace)
        _bound[key] = namespace[kernel.fn.__name__]
    return _bound[key]


def _clone(function: Any, namespace: dict[str, Any]) -> Any:
    source = function.fn
    copy = types.FunctionType(source.__code__, namespace, source.__name__, source.__defaults__)
    copy.__annotations__ = source.__annotations__
    return triton.jit(copy, do_not_specialize=getattr(function, "do_not_specialize", None))
