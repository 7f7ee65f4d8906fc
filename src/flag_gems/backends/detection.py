"""Which backend this process runs on, learned from torch and the machine."""

import dataclasses
import functools
import importlib.util
import os
import re
import warnings
from typing import Any

from flag_gems.backends.backend import Backend
from flag_gems.backends.catalog import FILE_VARIABLE, INTERPRETER, catalog
from flag_gems.backends.devices import device_module
from flag_gems.backends.errors import DetectionError
from flag_gems.backends.machine import Detection, accelerators, has_command, run_command
from flag_gems.backends.override import override
from flag_gems.backends.stack import closest_to_installed, installed_version, require_stack

_WAY_OUT = "Run `flaggems doctor` for details, or set GEMS_VENDOR=cpu to use Triton's interpreter."


@functools.cache
def active_backend() -> Backend:
    backend = detect().backend
    if backend.stock_triton and installed_version("flagtree"):
        return dataclasses.replace(backend, stock_triton=False)
    return backend


def detect() -> Detection:
    if named := override():
        return Detection(closest_to_installed(named.backends), named.setting)
    require_stack()
    torch = _import_torch()
    signed = [(backend, sign) for backend in accelerators() if (sign := _sign_in_stack(backend, torch))]
    for backend, sign in signed:
        if _why_unusable(backend) is None:
            return _found(backend, sign)
    # A vendor's stack that does not work must not pass for NVIDIA's.
    cuda_problem = "torch.cuda finds no device" if signed else _why_unavailable(torch.cuda, "cuda")
    if cuda_problem is None:
        return _behind_cuda(torch)
    return _without_device(signed, cuda_problem)


def _import_torch() -> Any:
    try:
        return importlib.import_module("torch")
    except Exception as error:  # A plugin that misses its SDK makes torch's own import raise anything.
        raise DetectionError(
            f"torch cannot be imported: {error}. Activate the environment, so that the vendor's variables "
            "are set, and run `flaggems doctor`."
        ) from error


def _found(backend: Backend, reason: str) -> Detection:
    return Detection(closest_to_installed(catalog().of_vendor(backend.vendor)), reason)


def _sign_in_stack(backend: Backend, torch: Any) -> str | None:
    signs = backend.signs
    if signs.torch_attribute:
        parts = signs.torch_attribute.split(".")
        if functools.reduce(lambda owner, name: getattr(owner, name, None), parts, torch):
            return f"torch.{signs.torch_attribute} is set"
    if signs.torch_version and re.search(signs.torch_version, torch.__version__):
        return f"torch's version is {torch.__version__}"
    if backend.plugin and importlib.util.find_spec(backend.plugin.partition(".")[0]):
        return f"{backend.plugin} is installed"
    if signs.distribution and installed_version(signs.distribution):
        return f"{signs.distribution} is installed"
    return None


def _why_unusable(backend: Backend) -> str | None:
    try:
        return _why_unavailable(device_module(backend), backend.device)
    except DetectionError as error:
        return str(error)


def _why_unavailable(module: Any, device: str) -> str | None:
    # torch gives the cause, such as a driver that is too old, only as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if module.is_available():
                return None
        except Exception as error:  # Vendors' runtimes raise types of their own.
            return f"torch.{device} fails ({error})"
    return f"torch.{device} finds no device" + "".join(f" ({warning.message})" for warning in caught)


def _behind_cuda(torch: Any) -> Detection:
    """Several vendors answer to torch.cuda, so an answer alone identifies none."""
    candidates = [backend for backend in accelerators() if backend.device == "cuda"]
    commanded = [backend for backend in candidates if has_command(backend) and not backend.plugin]
    # Asking for the name starts CUDA, after which a forked child cannot use it: ask only when in doubt.
    if len({backend.vendor for backend in commanded}) == 1 and commanded[0].signs.device_name:
        return _found(commanded[0], f"torch.cuda works and {commanded[0].signs.command[0]} is on PATH")
    try:
        name = torch.cuda.get_device_name(0)
    except RuntimeError as error:
        raise DetectionError(f"torch.cuda has a device but cannot start ({error}). {_WAY_OUT}") from error
    for backend in candidates:
        if backend.signs.device_name and re.search(backend.signs.device_name, name):
            return _found(backend, f"the device is named {name!r}")
    if commanded:
        return _found(commanded[0], f"torch.cuda works and {commanded[0].signs.command[0]} is on PATH")
    raise DetectionError(
        f"torch.cuda offers a device named {name!r}, which no backend describes. Set GEMS_VENDOR to its "
        f"vendor, or describe it in a file of your own and point {FILE_VARIABLE} at that."
    )


def _without_device(signed: list[tuple[Backend, str]], cuda_problem: str) -> Detection:
    """The interpreter, unless something shows that a device should have been there."""
    interpreter = catalog().backend(INTERPRETER)
    suspects = [backend for backend, _ in signed if not backend.stock_triton]
    suspects += filter(has_command, accelerators())
    if not suspects:
        return Detection(interpreter, "torch finds no accelerator, and no vendor's command is on PATH")
    backend = suspects[0]
    for variable in backend.visible_devices:
        if os.environ.get(variable) in ("", "-1"):
            return Detection(interpreter, f"{variable} hides every device")
    evidence = [sign for other, sign in signed if other is backend]
    problem = _why_unusable(backend) if evidence or backend.device != "cuda" else cuda_problem
    if has_command(backend):
        evidence.append(run_command(backend).summary)
    raise DetectionError(
        f"This looks like a machine for {backend.vendor} ({'; '.join(evidence)}), but {problem}. "
        f"The driver is broken, or torch is not the build for it. {_WAY_OUT}"
    )
