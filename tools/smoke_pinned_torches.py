"""Runs tests/test_smoke.py on every minor release of torch that backends.yaml pins.

Each gets PyPI's build, in a temporary venv with the oldest Python that a backend pairs with it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version
from uv import find_uv_bin

from flag_gems.backends.catalog import load_catalog

ROOT = Path(__file__).resolve().parents[1]
OLDEST_TRANSFORMERS = "transformers==5.17.0"
INTERPRETER = "triton>=3.6"
"""Kernels run in Triton's interpreter, which we repair only from this release on."""


@dataclass(frozen=True, order=True)
class Stack:
    python: Version
    torch: Version


def pinned_stacks() -> dict[str, Stack]:
    """By torch's minor release."""
    stacks: dict[str, Stack] = {}
    for backend in load_catalog().backends.values():
        pin = next(package for package in backend.packages if package.name == "torch")
        torch = Version(Version(pin.requirement.removeprefix("torch==")).public)
        stack, minor = Stack(min(map(Version, backend.python)), torch), f"{torch.major}.{torch.minor}"
        stacks[minor] = min(stack, stacks.get(minor, stack))
    return stacks


def _run(*command: object, **variables: str) -> str:
    environment = os.environ | variables
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(list(map(str, command)), cwd=ROOT, env=environment, check=True, **output).stdout


def _minor_in(venv: Path) -> str:
    ask = "import importlib.metadata as m; print(*m.version('torch').split('.')[:2], sep='.')"
    return _run(venv / "bin/python", "-c", ask).strip()


def _install(stack: Stack, venv: Path, cache: str) -> None:
    # pyenv's shims run only the selected version.
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob("versions/*/bin")
    path = os.pathsep.join([os.environ["PATH"], *map(str, pyenv)])
    _run(find_uv_bin(), "venv", "--no-project", "--python", stack.python, venv, PATH=path)
    install = (find_uv_bin(), "pip", "install", "--cache-dir", cache, "--python", venv / "bin/python")
    _run(*install, "-r", "pyproject.toml", f"torch=={stack.torch}", OLDEST_TRANSFORMERS, "pytest")
    _run(*install, "--no-deps", "--resolution=lowest", INTERPRETER)


def passes(stack: Stack, venv: Path | None, cache: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        try:
            if venv is None:
                _install(stack, venv := Path(folder), cache)
            pytest = (venv / "bin/python", "-m", "pytest", "-q", "-p", "no:cacheprovider")
            output = _run(*pytest, "tests/test_smoke.py", PYTHONPATH=str(ROOT / "src"), OMP_NUM_THREADS="1")
        except subprocess.CalledProcessError as failure:
            print(f"torch {stack.torch} FAILED: {' '.join(failure.cmd)}\n{failure.stdout}", flush=True)
            return False
    print(f"torch {stack.torch}: {output.splitlines()[-1]}", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venvs", nargs="*", type=Path, help="ones to use for the torch that they have")
    installed = {_minor_in(venv): venv for venv in map(Path.absolute, parser.parse_args().venvs)}
    # Neighbouring releases share NVIDIA's libraries, some gigabytes that are not worth keeping.
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(2) as pool:
        stacks = pinned_stacks().items()
        results = [pool.submit(passes, stack, installed.get(minor), cache) for minor, stack in stacks]
    return not all(each.result() for each in results)


if __name__ == "__main__":
    sys.exit(main())
