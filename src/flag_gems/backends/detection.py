"""Which backend this process runs on, and which target fits each of its devices."""

import dataclasses
import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import warnings
from dataclasses import dataclass
from typing import Any

from flag_gems.backends.backend import (
    Backend,
    Target,
    closest_to_installed,
    installed_version,
    is_blackwell,
    require_stack,
)
from flag_gems.backends.catalog import FILE_VARIABLE, INTERPRETER, catalog, named_target
from flag_gems.backends.files import DetectionError, not_among

# GEMS_VENDOR: the user's word on which backend to use.


@dataclass(frozen=True)
class Override:
    setting: str
    backends: list[Backend]
    """All of the named vendor's, or the one named in full."""


def override() -> Override | None:
    for variable in ("GEMS_VENDOR", "FLAGGEMS_VENDOR"):
        if value := os.environ.get(variable, "").strip().lower():
            known = catalog().backends
            backends = [known[value]] if value in known else catalog().of_vendor(value)
            if not backends:
                vendors = dict.fromkeys(backend.vendor for backend in known.values())
                raise DetectionError(f"{variable}={value} names no vendor; {not_among(value, vendors)}")
            return Override(f"{variable}={value}", backends)
    return None


# Which vendor's hardware this machine has, learned from its management command. Needs no torch.

_COMMAND_SECONDS = 30


@dataclass(frozen=True)
class Detection:
    backend: Backend
    reason: str


@dataclass(frozen=True)
class CommandResult:
    works: bool
    output: str
    summary: str
    """For messages: "`nvidia-smi` works", or how it failed."""


def accelerators() -> list[Backend]:
    """Forks first: they imitate NVIDIA's or AMD's signs, and never the other way round."""
    backends = (backend for backend in catalog().backends.values() if not backend.interpreted)
    return sorted(backends, key=lambda backend: backend.stock_triton)


def has_command(backend: Backend) -> bool:
    return bool(backend.signs.command) and shutil.which(backend.signs.command[0]) is not None


def run_command(backend: Backend) -> CommandResult:
    command = backend.signs.command
    shown = f"`{shlex.join(command)}`"
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_COMMAND_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return CommandResult(False, "", f"{shown} gave no answer in {_COMMAND_SECONDS} seconds")
    except OSError as error:
        return CommandResult(False, "", f"{shown} cannot be run ({error.strerror})")
    if done.returncode:
        said = " ".join(done.stdout.split())[:300] or f"exit status {done.returncode}"
        return CommandResult(False, done.stdout, f"{shown} fails ({said})")
    return CommandResult(True, done.stdout, f"{shown} works")


def detect_hardware() -> Detection:
    """The backend to install."""
    if named := override():
        first = named.backends[0]
        output = run_command(first).output if len(named.backends) > 1 and has_command(first) else ""
        return Detection(_by_sdk_version(named.backends, output, named.setting), named.setting)
    failures = []
    for backend in {b.signs.command: b for b in accelerators() if has_command(b)}.values():
        result = run_command(backend)
        if result.works:
            backends = catalog().of_vendor(backend.vendor)
            return Detection(_by_sdk_version(backends, result.output, result.summary), result.summary)
        failures.append(result.summary)
    if failures:
        raise DetectionError(
            f"A driver is installed but broken: {'; '.join(failures)}. "
            f"Repair it, or name a backend: {INTERPRETER} needs no driver."
        )
    return Detection(catalog().backend(INTERPRETER), "no vendor's management command is on PATH")


def _by_sdk_version(backends: list[Backend], output: str, evidence: str) -> Backend:
    for backend in backends:
        if len(backends) == 1 or (backend.sdk_version and re.search(backend.sdk_version, output)):
            return backend
    raise DetectionError(
        f"{evidence}, but nothing shows which {backends[0].vendor} backend fits. Name the one for your SDK: "
        + ", ".join(f"{backend.name} ({backend.hardware})" for backend in backends)
    )


# A backend's live devices: their module in torch, and the target that fits each.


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
    if (arch := live_arch.get(target.compiler) or target.arch) != target.arch:
        has_tensor_memory = target.has_warpgroups and is_blackwell(arch)
        target = dataclasses.replace(target, arch=arch, has_tensor_memory=has_tensor_memory)
    return dataclasses.replace(
        target,
        device_name=labels[0] or unnamed,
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


# Which backend this process runs on, learned from torch and the machine.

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
