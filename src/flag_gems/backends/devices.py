"""A backend's live devices: their module in torch, and the target that fits each."""

import dataclasses
import importlib.util
import re
from typing import Any

from flag_gems.backends.backend import Backend
from flag_gems.backends.catalog import catalog, named_target
from flag_gems.backends.errors import DetectionError
from flag_gems.backends.target import Target


def device_module(backend: Backend) -> Any:
    """`torch.cuda`, `torch.npu` and so on, once the vendor's plugin has added it."""
    torch = importlib.import_module("torch")
    mend = f"`flaggems-setup {backend.name}` adds it"
    if backend.plugin:
        if importlib.util.find_spec(backend.plugin.partition(".")[0]) is None:
            raise DetectionError(f"{backend.plugin} is not installed ({mend})")
        try:
            importlib.import_module(backend.plugin)
        except Exception as error:  # A plugin that misses its SDK can raise anything.
            raise DetectionError(f"{backend.plugin} cannot be imported ({error})") from error
    if not hasattr(torch, backend.device):
        raise DetectionError(f"torch.{backend.device} is missing ({mend})")
    return getattr(torch, backend.device)


def device_target(backend: Backend, index: int) -> Target:
    """The first of the backend's targets that matches the device, with the limits that the device reports."""
    if backend.interpreted:
        return named_target(backend.targets[-1])
    return dataclasses.replace(_live_target(backend, index), needs_evidence=backend.needs_evidence)


def _live_target(backend: Backend, index: int) -> Target:
    last = named_target(backend.targets[-1])
    read_properties = getattr(device_module(backend), "get_device_properties", None)
    unnamed = f"{backend.vendor} {last.name}"
    if read_properties is None:
        return dataclasses.replace(last, device_name=unnamed)
    properties = read_properties(index)
    capability = _first(properties, "major") * 10 + _first(properties, "minor")
    gfx = getattr(properties, "gcnArchName", "").partition(":")[0]
    labels = (getattr(properties, "name", ""), gfx, f"sm_{capability}")
    target = next((named_target(name) for name in backend.targets if _matches(name, labels)), last)
    live_arch: dict[str | None, int | str] = {"cuda": capability, "hip": gfx}
    return dataclasses.replace(
        target,
        device_name=labels[0] or unnamed,
        arch=live_arch.get(target.compiler) or target.arch,
        processors=_first(properties, "multi_processor_count", "vector_core_num") or target.processors,
        shared_memory=_first(properties, "shared_memory_per_block_optin", "shared_memory_per_block")
        or target.shared_memory,
        warp_size=_first(properties, "warp_size") or target.warp_size,
    )


def _matches(target: str, labels: tuple[str, ...]) -> bool:
    pattern = catalog().device_patterns[target]
    return pattern is None or any(re.search(pattern, label) for label in labels)


def _first(properties: Any, *names: str) -> int:
    """Vendors report different subsets of CUDA's properties; 0 where none of these is there."""
    return next(filter(None, (getattr(properties, name, 0) for name in names)), 0)
