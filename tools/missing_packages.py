"""The packages that tools/qualify.sh needs. It imports none of them.

With no argument it fails if one that cannot be done without is missing. `gather` lists those to download, and
`wheels FOLDER` the wheels there whose package this Python lacks.
"""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path

NEEDED = {
    "torch": "torch",
    "triton": "triton",
    "build": "build",
    "expecttest": "expecttest",
    "flit_core": "flit_core",
    "jinja2": "jinja2",
    "pyproject_hooks": "pyproject_hooks",
    "safetensors": "safetensors",
    "filelock": "filelock",
    "numpy": "numpy",
    "packaging": "packaging",
    "platformdirs": "platformdirs",
    "pyyaml": "yaml",
    "rich": "rich",
    "pytest": "pytest",
    "pytest-benchmark": "pytest_benchmark",
}
OPTIONAL = (
    *("pytest-xdist", "execnet", "psutil", "liger-kernel", "accelerate", "peft", "torchao"),
    *("scikit-build-core", "pathspec", "pybind11", "cmake", "ninja"),
)
THEIR_DEPENDENCIES = (
    "iniconfig",
    "markdown-it-py",
    "markupsafe",
    "mdurl",
    "pluggy",
    "py-cpuinfo",
    "pygments",
)
STACK = ("torch", "triton", "numpy")
"""These must be the machine's own, as must transformers."""


def is_installed(wheel: Path) -> bool:
    return any(importlib.metadata.distributions(name=wheel.name.partition("-")[0]))


def main(arguments: list[str]) -> str | None:
    match arguments:
        case ["gather"]:
            print(*(x for x in (*NEEDED, *OPTIONAL, *THEIR_DEPENDENCIES) if x not in STACK), sep="\n")
        case ["wheels", folder]:
            print(*(f"{x}\0" for x in Path(folder).glob("*.whl") if not is_installed(x)), sep="", end="")
        case _ if missing := [
            name for name, module in NEEDED.items() if not importlib.util.find_spec(module)
        ]:
            return (
                f"{sys.executable} lacks {' '.join(missing)}. Where there is a network, run "
                "`tools/qualify.sh --gather wheels`, then pass `--wheels wheels` here."
            )
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
