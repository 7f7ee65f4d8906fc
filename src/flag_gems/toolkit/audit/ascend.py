"""Takes a kernel through the Ascend compiler's memory planning. Making a binary would need CANN."""

import importlib.metadata
import importlib.resources
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import platformdirs
from filelock import FileLock
from packaging.requirements import Requirement

from flag_gems.backends import Target
from flag_gems.install.environment import RequestError
from flag_gems.install.installer import Command
from flag_gems.runtime.plan import Launch
from flag_gems.runtime.triton_adapter.compiler import lower_to_linalg
from flag_gems.toolkit.audit.machine_code import Finding

# What triton-ascend passes by default for this generation of chips.
_PASSES = (
    "auto-multi-buffer",
    "auto-bind-sub-block",
    "hfusion-compile",
    "hivm-compile",
    "triton-kernel-compile",
)
_NO_ASSEMBLER = "Cannot find hivmc"
_SECONDS = 300


def ascend_findings(launch: Launch, target: Target) -> list[Finding]:
    linalg = lower_to_linalg(launch, target)
    if "tt.elementwise_inline_asm" in linalg or re.search(r'asm_string|"[a-z0-9.]+ \$0', linalg):
        return [Finding("compile", "inline assembly is for another chip")]
    compiler = importlib.resources.files("ascendnpuir") / "bin" / "bishengir-compile"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(re.sub(r', mix_mode\s*=\s*"\w*"', "", linalg))
        done = subprocess.run(
            [
                str(compiler),
                "kernel.mlir",
                f"--target={target.arch}",
                *(f"--enable-{name}=true" for name in _PASSES),
            ],
            cwd=folder,
            env={"PATH": folder},  # So that the verdict is the same where CANN is installed.
            capture_output=True,
            errors="replace",
            timeout=_SECONDS,
        )
    return _verdict(done.returncode, done.stderr)


def _verdict(status: int, log: str) -> list[Finding]:
    """The status does not tell. It looks for its assembler at the start, and again only if all has passed."""
    if status in (0, 1) and log.count(_NO_ASSEMBLER) == 2:
        return []
    if overflow := re.search(r"(\w+) overflow, requires (\d+) bits while (\d+) bits", log):
        buffer, needed, present = overflow[1], int(overflow[2]) // 8, int(overflow[3]) // 8
        return [Finding("fit", f"{needed} bytes of the {buffer} buffer; the chip has {present}")]
    lines = [line.strip() for line in log.splitlines() if line.strip() and "hivmc" not in line]
    cause = next((line for line in lines if "Failed to run BiSheng" not in line), "no message")
    return [Finding("compile", f"bishengir-compile ended with status {status}: {cause[:400]}")]


# A venv for Ascend's compiler, which cannot share one with Triton: both own the `triton` package.

_PYTHON = "3.11"
_PACKAGES = (
    "torch==2.16.0",
    "triton-ascend==3.2.0",
    "ascendnpu-ir==1.0.0",
    "numpy<2.4",
    "pybind11",
    "setuptools",
)


def has_ascend_compiler() -> bool:
    return importlib.util.find_spec("ascendnpuir") is not None


def location() -> Path:
    cache = os.environ.get("FLAGGEMS_CACHE_DIR") or platformdirs.user_cache_dir("flag_gems")
    return Path(cache, "ascend-venv").expanduser().absolute()


def prepare(venv: Path) -> None:
    """Makes the venv from PyPI, unless it already holds these packages."""
    ours = map(Requirement, importlib.metadata.requires("flag_gems") or ())
    packages = [*_PACKAGES, *(str(package) for package in ours if package.marker is None)]
    receipt, listed = venv / "requirements.txt", "\n".join(packages)
    try:
        venv.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{venv}.lock").acquire()
    except OSError as error:
        raise RequestError(f"cannot make a venv at {venv}: {error}; set FLAGGEMS_CACHE_DIR") from None
    with lock:
        if receipt.exists() and receipt.read_text() == listed and (venv / "bin/python").exists():
            return
        uv = shutil.which("uv") or shutil.which("uv", path=Path(sys.executable).parent)
        if uv is None:
            raise RequestError("installing Ascend's compiler needs uv; run `pip install uv`")
        # pyenv's shims run only the selected version, so its versions are searched directly.
        pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
        search = os.pathsep.join([*map(str, pyenv.glob(f"versions/{_PYTHON}*/bin")), *os.get_exec_path()])
        Command(
            [uv, "venv", "--clear", "--no-project", "--python", _PYTHON, str(venv)], {"PATH": search}
        ).run(f"make a Python {_PYTHON} venv")
        (venv / "overrides.txt").write_text(
            'triton; sys_platform == "none"\n'
        )  # torch asks for stock Triton.
        Command(
            [
                uv,
                "--directory",
                str(venv),
                "pip",
                "install",
                "--python",
                "bin/python",
                "--overrides",
                "overrides.txt",
                *packages,
            ]
        ).run("install Ascend's compiler")
        receipt.write_text(listed)


def run_python(venv: Path, arguments: Sequence[str]) -> int:
    """With this very flag_gems. Only a link to it goes on the path, since Triton may lie beside it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "flag_gems").symlink_to(Path(__file__).parents[2])
        command = [str(venv / "bin/python"), "-P", *arguments]
        return subprocess.run(command, env={**os.environ, "PYTHONPATH": folder}).returncode
