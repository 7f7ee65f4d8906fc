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
_SUBMODULES = ("authoring", "fused", "modules", "ops", "runtime", "testing")
_BACKEND_FIELDS = {"device": "device", "vendor_name": "vendor"}


def _ops() -> Any:
    return importlib.import_module("flag_gems.ops")


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return sorted([*_HOMES, *_SUBMODULES, *_BACKEND_FIELDS, *_ops().public_functions()])
    # `from flag_gems import backends` asks here before it imports that package.
    if name.startswith("__") or (name not in _SUBMODULES and os.path.isdir(os.path.join(__path__[0], name))):
        raise AttributeError(f"module 'flag_gems' has no attribute {name!r}")
    backends = importlib.import_module("flag_gems.backends")
    backends.require_stack()
    if name in _BACKEND_FIELDS:
        return getattr(backends.active_backend(), _BACKEND_FIELDS[name])
    if name in _SUBMODULES:
        return importlib.import_module(f"flag_gems.{name}")
    if name in _HOMES:
        globals()[name] = getattr(importlib.import_module(f"flag_gems.{_HOMES[name]}"), name)
    elif function := _ops().function_named(name):
        globals()[name] = function
    else:
        importlib.import_module("flag_gems.absent").refuse_name(__name__, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__getattr__("__all__"), *_ops().derived_names(), "__version__"})
