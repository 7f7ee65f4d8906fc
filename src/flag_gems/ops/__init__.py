"""The ops, one folder for each family. Their public functions are also attributes here."""

import functools
import importlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flag_gems.absent import refuse_name


def import_from_families(pattern: str) -> None:
    for file in sorted(Path(__file__).parent.glob(f"*/{pattern}")):
        importlib.import_module(f"{__name__}.{file.parent.name}.{file.stem}")


@functools.cache
def public_functions() -> dict[str, Callable[..., Any]]:
    """Importing a family's `ops.py`, or a `*_ops.py`, declares its ops."""
    import_from_families("*ops.py")
    return importlib.import_module("flag_gems.runtime.declaration").PUBLIC


def _is_submodule(name: str) -> bool:
    return Path(__file__).with_name(name).is_dir() or Path(__file__).with_name(f"{name}.py").exists()


def derived_names() -> list[str]:
    """No `__all__` lists these: `import *` would replace Python's own `sum`, `max` and `round`."""
    return [*importlib.import_module(f"{__name__}.derived").names()]


def function_named(name: str) -> Callable[..., Any] | None:
    if name in public_functions():
        return public_functions()[name]
    if name in derived_names():
        return importlib.import_module(f"{__name__}.derived").function(name)
    return None


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return sorted(itertools.filterfalse(_is_submodule, public_functions()))
    # `from flag_gems.ops import gemm` asks here before it imports that family.
    if name.startswith("__") or not name.isidentifier() or _is_submodule(name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = function_named(name) or refuse_name(__name__, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__getattr__("__all__"), *derived_names()})
