"""How every command prints, and how its errors become exit codes."""

import io
import json
import sys
from collections.abc import Callable
from typing import Any

from rich.console import Console

from flag_gems.backends.files import ConfigError, DetectionError, UnknownNameError
from flag_gems.install.environment import InstallError, RequestError

FAILED, BAD_REQUEST, INTERRUPTED = 1, 2, 130
_TOOLS_EXTRA = ("build", "flit_core", "jinja2", "pyproject_hooks", "safetensors")


def console(stderr: bool = False) -> Console:
    """Prints text as it is: paths and requirements hold brackets, and commands must stay on one line."""
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr,
        markup=False,
        highlight=False,
        emoji=False,
        soft_wrap=True,
        width=160 if piped else None,
    )


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def exit_code(program: str, command: Callable[[], int]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names and paths, in an ASCII locale.
    try:
        return command()
    except (ConfigError, UnknownNameError, RequestError) as error:
        message, code = str(error), BAD_REQUEST
    except (DetectionError, InstallError, ImportError) as error:
        message, code = str(error), FAILED
        if (missing := getattr(error, "name", None)) in _TOOLS_EXTRA:
            message = f"it needs {missing}, of the extra `tools`. In the clone, run `pip install '.[tools]'`"
    except KeyboardInterrupt:
        message, code = "interrupted", INTERRUPTED
    print(f"{program}: {message}", file=sys.stderr)
    return code
