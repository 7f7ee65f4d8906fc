"""Triton kernels under an unchanged PyTorch script: call `flag_gems.enable()`.

Names load on first use, so importing this package needs neither torch nor a device.
"""

import importlib
import os
from typing import Any

__version__ = "0.1.0"

_NAMES = {
    "dispatch.activation": (
        "all_registered_keys",
        "all_registered_ops",
        "disable",
        "only_enable",
        "use_gems",
    ),
    "dispatch.report": ("report",),
    "fusion.patch": ("patch",),
    "ops.pointwise.custom": ("pointwise",),
    "runtime.calls": ("FallbackError",),
    "runtime.stats": ("reset_stats", "stats"),
    "toolkit.tune.entry": ("enable", "tune"),
}
"""Beside these are the ops' functions, which their declarations export."""
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
_SUBMODULES = ("authoring", "fused", "modules", "ops", "testing")
_BACKEND_FIELDS = {"device": "device", "vendor_name": "vendor"}


def _functions() -> dict[str, Any]:
    return importlib.import_module("flag_gems.ops").public_functions()


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return sorted([*_HOMES, *_SUBMODULES, *_BACKEND_FIELDS, *_functions()])
    missing = AttributeError(f"module 'flag_gems' has no attribute {name!r}")
    # `from flag_gems import backends` asks here before it imports that package.
    if name.startswith("_") or (name not in _SUBMODULES and os.path.isdir(os.path.join(__path__[0], name))):
        raise missing
    backends = importlib.import_module("flag_gems.backends")
    backends.require_stack()
    if name in _BACKEND_FIELDS:
        return getattr(backends.active_backend(), _BACKEND_FIELDS[name])
    if name in _SUBMODULES:
        return importlib.import_module(f"flag_gems.{name}")
    home = vars(importlib.import_module(f"flag_gems.{_HOMES[name]}")) if name in _HOMES else _functions()
    if name not in home:
        raise missing
    globals()[name] = home[name]
    return home[name]


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]
