"""Which vendor's hardware this machine has, learned from its management command. Needs no torch."""

import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass

from flag_gems.backends.backend import Backend
from flag_gems.backends.catalog import INTERPRETER, catalog
from flag_gems.backends.errors import DetectionError
from flag_gems.backends.override import override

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
