"""Puts off importing what `enable()` does not need: device code, and the workloads that tools run."""

import functools
import importlib
from collections.abc import Callable
from typing import Any


class _Kernels:
    """`triton.jit` reads each function's source, so these are imported when a planner first uses one."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._path), name)


class _Workloads(_Kernels):
    """A declaration names its cases, which are imported when they are first called."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        find = super().__getattr__
        return lambda *args, **kwargs: find(name)(*args, **kwargs)


def submodules(package: str) -> Callable[[str], Any]:
    """A package's `__getattr__`, by which `from package import kernels, workloads` imports nothing yet."""

    @functools.cache
    def attribute(name: str) -> Any:
        if name != "workloads" and not name.endswith("kernels"):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return (_Workloads if name == "workloads" else _Kernels)(f"{package}.{name}")

    return attribute
