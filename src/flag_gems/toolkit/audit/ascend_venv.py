"""A venv for Ascend's compiler, which cannot share one with Triton: both own the `triton` package."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import platformdirs
from filelock import FileLock
from packaging.requirements import Requirement

from flag_gems.install.errors import RequestError
from flag_gems.install.installer import Command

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
