"""Finds the compiled extension, or says why it cannot be used."""

import functools
import importlib
import importlib.util
import os
import warnings
from typing import Any

import torch

from flag_gems.backends import active_backend

VARIABLE = "USE_C_EXTENSION"
PLAN_FORMAT = 2
_PACKAGE = "flag_gems_cpp"

_warned: set[str] = set()


def build_facts() -> Any:
    """What the extension was built for; see cpp/src/python/__init__.py.in."""
    return importlib.import_module(_PACKAGE)


@functools.cache
def native() -> Any:
    return importlib.import_module(f"{_PACKAGE}._native")


def is_asked_for() -> bool:
    return os.environ.get(VARIABLE, "0") not in ("", "0")


def should_dispatch() -> bool:
    """Whether the layer is asked for and usable. If it is only asked for, says so once."""
    if not is_asked_for():
        return False
    reason = problem()
    if reason and reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"flag_gems dispatches in Python, because {reason}", stacklevel=4)
    return not reason


def problem() -> str | None:
    """Why the layer cannot be used, and what mends that."""
    if (value := os.environ.get(VARIABLE, "")) not in ("", "0", "1"):
        return f"{VARIABLE} is {value!r}; it must be 0 or 1."
    if (fault := _fault()) is None:
        return None
    backend = active_backend()
    if not (backend.cmake_backend or backend.interpreted):
        return f"{backend.name} has no C++ layer."
    return f"the C++ layer {fault}. Build it in a checkout with `ENABLE_CPP=1 ./setup.sh {backend.name}`."


def launches_without_python() -> bool:
    built_for = build_facts().BACKEND
    return built_for in ("CUDA", "IX") and built_for == active_backend().cmake_backend


def layer_name(active: bool) -> str:
    """For `report()` and `flaggems doctor`."""
    if active:
        return f"C++, launching through {_launcher_name()}."
    return f"Python, because {reason}" if is_asked_for() and (reason := problem()) else "Python."


def _launcher_name() -> str:
    if not launches_without_python():
        return "Triton's interpreter" if active_backend().interpreted else "Triton's launcher"
    return "libtriton_jit" if build_facts().USES_TRITON_JIT else "the driver"


@functools.cache
def _fault() -> str | None:
    found = importlib.util.find_spec(_PACKAGE)
    if found is None or found.origin is None:
        return "is not installed"
    # Before it is loaded: under another torch, it may load and then crash.
    built = build_facts()
    if str(torch.__version__) != built.TORCH_VERSION:
        return f"was built for torch {built.TORCH_VERSION}, and this is {torch.__version__}"
    if built.PLAN_FORMAT != PLAN_FORMAT:
        return "was built for another version of flag_gems"
    try:
        native()
    except ImportError as error:
        return f"does not load ({error})"
    return None
