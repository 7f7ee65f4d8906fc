"""The ops, one folder for each family. Their public functions are also attributes here."""

import functools
import importlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any


def import_from_families(pattern: str) -> None:
    for file in sorted(Path(__file__).parent.glob(f"*/{pattern}")):
        importlib.import_module(f"{__name__}.{file.parent.name}.{file.stem}")


@functools.cache
def public_functions() -> dict[str, Callable[..., Any]]:
    """Importing a family's `ops.py`, or a `*_ops.py`, declares its ops."""
    import_from_families("*ops.py")
    return importlib.import_module("flag_gems.runtime.declaration").PUBLIC


def _is_submodule(name: str) -> bool:
    return any(Path(__file__).with_name(each).exists() for each in (name, f"{name}.py"))


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return sorted(itertools.filterfalse(_is_submodule, public_functions()))
    # `from flag_gems.ops import gemm` asks here before it imports that family.
    if (
        name.startswith("_")
        or not name.isidentifier()
        or _is_submodule(name)
        or name not in public_functions()
    ):
        raise AttributeError(f"module 'flag_gems.ops' has no attribute {name!r}")
    globals()[name] = public_functions()[name]
    return globals()[name]
