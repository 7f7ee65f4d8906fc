"""The facts of the device that FlagGems' callers read at start-up. None of them initialises it."""

import importlib
import sys
from typing import Any

from flag_gems.backends import active_backend, device_module, named_target


class DeviceDetector:
    """A dtype is supported if any of the backend's chips has it."""

    def __init__(self) -> None:
        backend = active_backend()
        dtypes = {dtype for target in backend.targets for dtype in named_target(target).dtypes}
        self.vendor_name, self.name, self.dispatch_key = backend.vendor, backend.device, backend.dispatch_key
        self.support_fp64 = "float64" in dtypes
        self.support_bf16 = "bfloat16" in dtypes
        self.support_int64 = "int64" in dtypes

    @property
    def device_count(self) -> int:
        return gen_torch_device_object().device_count()


def gen_torch_device_object() -> Any:
    """`torch.cuda` or its like."""
    return device_module(active_backend())


def set_torch_backend_device_fn(vendor_name: str) -> None:
    """A process has one backend, so this can only confirm it."""
    if vendor_name != (active := active_backend().vendor):
        raise ValueError(
            f"this process runs on {active}; start it with GEMS_VENDOR={vendor_name} to change that"
        )


def get_torch_backend_device_fn() -> Any:
    """`torch.backends.cuda` or its like, or None if the vendor has none."""
    gen_torch_device_object()  # The vendor's plugin adds it.
    return getattr(importlib.import_module("torch.backends"), active_backend().device, None)


# FlagGems has kept `DeviceDetector` in both of these.
device = device_finder = sys.modules[__name__]
sys.modules[f"{__name__}.device"] = sys.modules[f"{__name__}.device_finder"] = device
