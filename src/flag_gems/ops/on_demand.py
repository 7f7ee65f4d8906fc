"""Puts off importing device code until a planner uses it: `triton.jit` reads each function's source."""

import functools
import importlib
from collections.abc import Callable
from typing import Any


class _KernelModule:
    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._path), name)


def kernel_modules(family: str) -> Callable[[str], Any]:
    """A family's `__getattr__`, by which `from family import kernels` imports nothing yet."""

    @functools.cache
    def attribute(name: str) -> Any:
        if not name.endswith("kernels"):
            raise AttributeError(f"module {family!r} has no attribute {name!r}")
        return _KernelModule(f"{family}.{name}")

    return attribute
