"""The last step of an install: does the stack import, in a shell that has activated the environment?"""

import os
from pathlib import Path

from flag_gems.backends.backend import Backend
from flag_gems.install import activation
from flag_gems.install.environment import Environment
from flag_gems.install.errors import InstallError
from flag_gems.install.installer import Command

_IMPORTS = "import torch, triton, triton.language"


def import_command(environment: Environment) -> Command:
    # Vendors' plugins need the driver, which a machine that builds an image does not have.
    return Command([environment.python, "-c", _IMPORTS], {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})


def verify(backend: Backend, environment: Environment) -> None:
    script = activation.block(backend, environment.prefix)
    # Vendors' scripts read "$@" when sourced, so the command cannot travel there.
    shell = Command(["bash", "-c", f"{script}\ncd / && {import_command(environment)}"])
    try:
        shell.run("import the new torch and Triton")
    except InstallError as error:
        missing = missing_sdk(backend, environment.prefix)
        advice = f"\nInstall the vendor's SDK first; missing: {', '.join(missing)}" if missing else ""
        raise InstallError(f"{error}{advice}") from None


def missing_sdk(backend: Backend, prefix: Path) -> list[str]:
    if backend.stock_triton:
        return []  # Stock wheels bring the libraries and the assembler that they need.
    return [path for path in activation.sdk_paths(backend, prefix) if not os.path.exists(path)]
