"""What `flaggems doctor` checks. It must get to the end on a machine where anything is broken."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import Literal

from flag_gems import __version__
from flag_gems.backends import Backend, DetectionError, device_module, device_target
from flag_gems.backends.backend import VERIFICATION, installed_version
from flag_gems.backends.catalog import catalog
from flag_gems.backends.detection import accelerators, detect, has_command, run_command
from flag_gems.install.choice import read_receipt
from flag_gems.install.environment import (
    Environment,
    are_intact,
    block,
    conflicts,
    distributions,
    expand,
    read_script,
    sdk_paths,
)
from flag_gems.install.setup import missing_sdk
from flag_gems.install.transaction import known_compilers

_KERNEL_SECONDS = 300
# Small integers, whose products and sums are exact in fp32 and in TF32 alike.
_KERNEL_RUN = """
import sys, torch, flag_gems
a, b = (torch.randint(-4, 5, shape).float() for shape in ((64, 48), (48, 32)))
product = flag_gems.mm(a.to(flag_gems.device), b.to(flag_gems.device)).cpu()
record = flag_gems.stats()["mm"]
if not record.triton:
    sys.exit(f"mm fell back to PyTorch: {record.reasons}")
if not torch.equal(product, a @ b):
    sys.exit(f"mm is wrong by up to {(product - a @ b).abs().max().item()}")
"""


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str | None = None
    """A command, or a sentence where no command can do it."""


def examine() -> list[Check]:
    environment = Environment.current()
    detection, running = _detection()
    # The stack can be a vendor's while its device is hidden, absent or broken.
    receipt = read_receipt(environment.prefix)
    installed = catalog().backends.get(receipt.backend) if receipt else None
    expected = running if running and not (running.interpreted and installed) else installed
    if installed and expected and installed.vendor == expected.vendor:
        expected = installed
    checks = [
        Check("python", "ok", f"{platform.python_version()} in {sys.prefix}, with flag_gems {__version__}"),
        detection,
        *_drivers(running),
        *_packages(expected, environment),
    ]
    if expected:
        checks += _sdk(expected, environment)
    if running is None:
        return [*checks, Check("kernel", "skipped", "there is no backend to run it on")]
    return [*checks, *_devices(running), *_host_compiler(running), _dispatch(), _kernel(running)]


def _detection() -> tuple[Check, Backend | None]:
    try:
        found = detect()
    except ImportError as error:
        return Check("backend", "failed", str(error), "flaggems-setup"), None
    except DetectionError as error:
        fix = "export GEMS_VENDOR=cpu  # to use the interpreter meanwhile"
        return Check("backend", "failed", str(error), fix), None
    backend = found.backend
    detail = f"{backend.name}, because {found.reason}. Verified: {VERIFICATION[backend.verified]}."
    return Check("backend", "ok", detail), backend


def _drivers(running: Backend | None) -> list[Check]:
    checks = []
    for backend in {b.signs.command: b for b in accelerators() if has_command(b)}.values():
        result = run_command(backend)
        if result.works:
            checks.append(Check("driver", "ok", result.summary))
        else:
            fix = f"Load or reinstall the {backend.vendor} driver, until {backend.signs.command[0]} works."
            checks.append(Check("driver", "warning" if running else "failed", result.summary, fix))
    return checks


def _packages(backend: Backend | None, environment: Environment) -> list[Check]:
    setup = f"flaggems-setup {backend.name}" if backend else "flaggems-setup"
    installed = distributions(environment.site)
    names = known_compilers() | {d.name for d in installed.values() if d.is_compiler}
    compilers = {name: version for name in sorted(names) if (version := installed_version(name))}
    torch = installed_version("torch")
    checks = [
        Check("torch", "ok", torch) if torch else Check("torch", "failed", "not installed", setup),
        _compiler(compilers, environment, setup),
    ]
    if not torch or not compilers:
        return checks
    # A fork's version says nothing about which torch it suits; there, the backend's pins do.
    forked = backend is not None and not backend.stock_triton
    problems = conflicts(installed, {"torch"} if forked else {"torch", *compilers})
    if backend and forked:
        stacks = backend.compilers.values()
        layers = max(stacks, key=lambda layers: sum(package.name in compilers for package in layers))
        problems += [
            f"{backend.name} has {package.requirement}, and {version or 'none'} is installed"
            for package in (*backend.packages, *layers)
            if not (version := installed_version(package.name)) or not package.accepts(version)
        ]
    if problems:
        return [*checks, Check("versions", "warning", "; ".join(problems), setup)]
    basis = f"are those of {backend.name}" if backend and forked else "meet each other's requirements"
    return [*checks, Check("versions", "ok", f"torch and the compiler {basis}")]


def _compiler(versions: dict[str, str], environment: Environment, setup: str) -> Check:
    if not versions:
        return Check("compiler", "failed", "no Triton is installed", setup)
    found = ", ".join(f"{name} {version}" for name, version in versions.items())
    stacks = [
        [p.name for p in layers] for b in catalog().backends.values() for layers in b.compilers.values()
    ]
    order = next((stack for stack in stacks if set(stack) == versions.keys()), None)
    if order is None and len(versions) > 1:
        return Check("compiler", "failed", f"{found}: each overwrites the other's files", setup)
    installed = distributions(environment.site)
    if not are_intact(installed[name] for name in order or versions if name in installed):
        return Check("compiler", "warning", f"{found}: some of its files are missing or changed", setup)
    return Check("compiler", "ok", found)


def _sdk(backend: Backend, environment: Environment) -> list[Check]:
    if backend.stock_triton:
        return []
    prefix, script = environment.prefix, environment.activation_script
    checks = []
    if missing := missing_sdk(backend, prefix):
        fix = (
            f"Install the SDK for {backend.hardware}. If it lies elsewhere, give its paths in a file of "
            f"your own (FLAGGEMS_BACKENDS_FILE) and run: flaggems-setup {backend.name}"
        )
        checks.append(Check("sdk", "warning", f"missing: {', '.join(missing)}", fix))
    elif paths := sdk_paths(backend, prefix):
        checks.append(Check("sdk", "ok", f"found: {', '.join(paths)}"))
    unset = [f"{name} is not set" for name in backend.variables if name not in os.environ]
    unset += [
        f"{name} lacks {folder}"
        for name, folders in backend.prepend.items()
        for folder in (expand(folder, prefix) for folder in folders)
        if folder not in os.environ.get(name, "").split(os.pathsep)
    ]
    fix = f"source {quote(str(script))}"
    if block(backend, prefix) not in read_script(script):
        unset.append(f"{script} does not set up {backend.name}")
        fix = f"flaggems-setup {backend.name} && {fix}"
    if unset:
        checks.append(Check("variables", "warning", "; ".join(unset), fix))
    elif names := [*backend.variables, *backend.prepend]:
        checks.append(Check("variables", "ok", f"set: {', '.join(names)}"))
    return checks


def _devices(backend: Backend) -> list[Check]:
    if backend.interpreted:
        return [Check("devices", "ok", "the CPU, through Triton's interpreter: for checking, not for speed")]
    masks = [name for name in backend.visible_devices if name in os.environ]
    note = "".join(f" ({name}={os.environ[name]})" for name in masks)
    try:
        module = device_module(backend)
        lines = [_describe(backend, index) for index in range(module.device_count())]
    except Exception as error:  # Vendors' runtimes raise types of their own.
        return [Check("devices", "failed", f"{error}{note}")]
    if not lines:
        return [
            Check(
                "devices", "failed", f"none is visible{note}", f"unset {' '.join(masks)}" if masks else None
            )
        ]
    return [Check("devices", "ok", line + note) for line in lines]


def _describe(backend: Backend, index: int) -> str:
    module, target = device_module(backend), device_target(backend, index)
    name = f" {module.get_device_name(index)}" if hasattr(module, "get_device_name") else ""
    limits = f"{target.processors} processors, {target.shared_memory // 1024} KiB of shared memory"
    return f"{backend.device}:{index}{name}: target {target.name}, {limits}"


def _host_compiler(backend: Backend) -> list[Check]:
    """Triton builds a small C extension before its first launch on a device."""
    if backend.interpreted:
        return []
    missing = []
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        missing.append(("a C compiler", "gcc"))
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append(("Python.h", f"python{sysconfig.get_python_version()}-dev"))
    if not missing:
        return [Check("c compiler", "ok", "a C compiler and Python.h are there")]
    needs, packages = zip(*missing, strict=True)
    fix = f"sudo apt-get install {' '.join(packages)}  # or your system's equivalent"
    return [Check("c compiler", "warning", f"Triton's launcher needs {' and '.join(needs)}", fix)]


def _dispatch() -> Check:
    try:
        from flag_gems.dispatch.cpp import extension  # It imports torch.

        problem, asked_for = extension.problem(), extension.is_asked_for()
        layer = extension.layer_name(active=asked_for and not problem)
    except Exception as error:  # A broken torch can raise anything.
        return Check("dispatch", "skipped", f"torch does not work: {error}")
    if asked_for:
        return Check("dispatch", "warning" if problem else "ok", layer)
    hint = "" if problem else f" The C++ layer is built, and {extension.VARIABLE}=1 turns it on."
    return Check("dispatch", "ok", layer + hint)


def _kernel(backend: Backend) -> Check:
    """In a process of its own, since a broken driver may crash or hang it."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", _KERNEL_RUN],
            env=os.environ | {"FLAGGEMS_POLICY": "triton"},
            capture_output=True,
            errors="replace",
            timeout=_KERNEL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Check("kernel", "failed", f"mm did not finish in {_KERNEL_SECONDS} seconds")
    if done.returncode < 0:
        return Check("kernel", "failed", f"the process that ran mm died of signal {-done.returncode}")
    if done.returncode:
        return Check(
            "kernel", "failed", done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        )
    return Check("kernel", "ok", f"mm ran as a Triton kernel on {backend.device} and equals PyTorch's result")
