"""What a layer's Python may use and still be captured.

Dynamo compiles all that it can, and departs from eager Python to do so: it looks through caches, freezes
generators, and drops handlers and profiler ranges. So what is not listed here is refused.
"""

import contextlib
import dis
import functools
import inspect
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_VETTED_LIBRARIES = ("flag_gems", "kernels", "einops")
"""Their code is written for tracing, and their caches are pure."""
_STANDARD_MODULES = frozenset(
    {"abc", "builtins", "collections", "copy", "copyreg", "dataclasses", "enum", "functools", "inspect"}
    | {"itertools", "math", "numbers", "operator", "re", "string", "sys", "types", "typing", "weakref"}
)
_TORCH_PARTS = (
    *("_C", "_VF", "_dynamo", "_jit_internal", "_library", "_ops", "_subclasses", "_tensor", "_utils", "amp"),
    *("autograd.function", "autograd.grad_mode", "compiler", "cpu.amp", "cuda.amp", "distributions", "fft"),
    *("functional", "fx", "jit", "linalg", "nn", "overrides", "return_types", "special", "torch_version"),
    *("utils._contextlib", "utils._device", "utils._pytree", "utils.checkpoint"),
)
_TORCH_MODULES = tuple(f"torch.{part}" for part in _TORCH_PARTS)
_QUERIES = frozenset(
    {"is_tensor", "is_floating_point", "is_complex", "is_grad_enabled", "get_default_dtype"}
    | {"is_autocast_enabled", "is_autocast_cpu_enabled", "is_autocast_available", "get_autocast_dtype"}
    | {"get_autocast_cpu_dtype", "get_autocast_gpu_dtype", "are_deterministic_algorithms_enabled"}
    | {"is_compiling", "is_dynamo_compiling", "is_exporting", "is_scripting", "is_tracing", "is_fx_tracing"}
    | {"is_in_onnx_export", "is_available", "device_count", "get_device_capability", "get_device_properties"}
)
"""torch's answers to these are guarded, or never change."""
_GUARDED_PROPERTIES = frozenset(
    {
        "shape",
        "ndim",
        "dtype",
        "device",
        "layout",
        "itemsize",
        "nbytes",
        "requires_grad",
        "data",
        "real",
        "imag",
    }
    | {"T", "mT", "H", "mH", "is_cpu", "is_cuda", "is_xpu", "is_mps", "is_meta", "is_nested", "is_quantized"}
    | {"is_sparse", "is_mkldnn"}
)
_STATE_METHODS = ("register_", "retain_grad", "backward", "is_inference", "data_ptr", "untyped_storage")
_PYTHONS_ERRORS = (
    "AssertionError",
    "AttributeError",
    "ImportError",
    "KeyError",
    "StopIteration",
    "TypeError",
)
"""These depend on no tensor's values, so tracing meets them if the call would."""
_SPELLS_CLASSES = frozenset(
    {"DUP_TOP", "BUILD_TUPLE", "EXTENDED_ARG", "LOAD_ATTR", "LOAD_DEREF", "LOAD_FAST", "LOAD_GLOBAL"}
    | {"LOAD_FAST_BORROW", "LOAD_FAST_CHECK"}
)
_CACHED = type(functools.cache(int))


def is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == each or module.startswith(f"{each}.") for each in packages)


def is_vetted(module: str) -> bool:
    return is_within(module, _VETTED_LIBRARIES)


def why_not_value(value: Any, user: str) -> str | None:
    """For each object that tracing meets. `user` is the module whose code meets it."""
    if is_vetted(user) or isinstance(value, Tensor | nn.Module | types.ModuleType):
        return None
    if value is os.environ or value is os.getenv or _is_of_the_environment(value):
        return None  # A graph's first call learns which variables to guard.
    if isinstance(value, types.MethodType):
        return why_not_value(value.__self__, user) or why_not_value(value.__func__, user)
    if isinstance(value, _CACHED):
        # What is installed does not change, nor which functions take a default device.
        is_pure = value.__module__.endswith((".import_utils", "torch.utils._device")) or is_vetted(
            value.__module__
        )
        return None if is_pure else f"it calls {value.__name__}, which is cached"
    if inspect.isroutine(value):
        return _why_not_function(value, user)
    kind = value if isinstance(value, type) else type(value)
    if kind is contextlib.nullcontext or issubclass(kind, Tensor | nn.Module):
        return None
    is_stateful = issubclass(kind, torch.Generator) or isinstance(value, Iterator)
    # Its `__exit__` would not see an error, which comes only when the graph runs.
    is_context = hasattr(kind, "__exit__") and not is_within(kind.__module__, ("torch", "builtins"))
    if is_stateful or is_context or not all(_is_understood(x.__module__, user) for x in kind.__mro__):
        return f"it uses {kind.__module__}.{kind.__name__}, which a graph cannot follow"
    return None


def _is_of_the_environment(value: Any) -> bool:
    is_function = inspect.isfunction(value) and value.__globals__ is vars(os)
    return is_function and value.__qualname__.startswith(("_Environ.", "_createenviron."))


def _why_not_function(function: Any, user: str) -> str | None:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if owner is not None and not isinstance(owner, types.ModuleType) and not function.__module__:
        return why_not_value(owner, user)
    # A wrapper copies `__module__`, but not the globals.
    home = function.__globals__.get("__name__") if inspect.isfunction(function) else None
    home = home or getattr(function, "__module__", None) or "builtins"
    if is_within(home, ("torch",)) and name.startswith(("is_", "get_", "are_")):
        is_understood = name in _QUERIES or is_within(user, ("torch",))
    elif getattr(function, "_dynamo_marked_constant", False):
        is_understood = home.endswith(".import_utils") or is_vetted(home)
    else:
        is_understood = _is_understood(home, user)
    return None if is_understood else f"it calls {home}.{name}, which a graph cannot follow"


def _is_understood(home: str, user: str) -> bool:
    """Python outside torch and the standard library is traced, and meets these rules in its turn."""
    package = home.partition(".")[0]
    if package == "torch":
        return home == "torch" or is_within(home, _TORCH_MODULES) or is_within(user, ("torch",))
    return package not in sys.stdlib_module_names or package.lstrip("_") in _STANDARD_MODULES


def why_not_attribute(name: str, user: str) -> str | None:
    """Of a tensor. No guard sees its place in the autograd graph, or in memory."""
    is_property = inspect.isgetsetdescriptor(inspect.getattr_static(Tensor, name, None))
    is_state = (is_property and name not in _GUARDED_PROPERTIES) or name.startswith(_STATE_METHODS)
    if is_state and not (name.startswith("__") or is_vetted(user)):
        return f"it uses a tensor's {name}, which a graph cannot follow"
    return None


@functools.lru_cache(maxsize=1024)
def catches(code: types.CodeType) -> bool:
    """Whether it has an `except` that an op's error could reach. A graph has none."""
    steps = list(dis.get_instructions(code))
    places = {step.offset: place for place, step in enumerate(steps)}
    clauses = [place + 1 for place, step in enumerate(steps) if step.opname == "PUSH_EXC_INFO"]
    clauses += [places[step.argval] for step in steps if step.opname == "SETUP_FINALLY"]  # Python 3.10.
    for start in clauses:
        if steps[start].opname == "POP_TOP":  # A bare one.
            return True
        end = next((x for x in range(start, len(steps)) if steps[x].opname not in _SPELLS_CLASSES), start)
        if "_MATCH" in steps[end].opname:
            if any(x.argval not in _PYTHONS_ERRORS for x in steps[start:end] if "LOAD" in x.opname):
                return True
            clauses.append(places[next(x.argval for x in steps[end:] if "JUMP" in x.opname)])
    return False
