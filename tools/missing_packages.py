"""Names the packages that tools/qualify.sh needs and this Python lacks. It imports none of them."""

import importlib.util
import sys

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

if __name__ == "__main__":
    if missing := " ".join(name for name, module in NEEDED.items() if not importlib.util.find_spec(module)):
        sys.exit(
            f"{sys.executable} lacks {missing}. Where there is a network, run "
            f"`pip download --dest wheels {missing}`, then pass `--wheels wheels` here."
        )
