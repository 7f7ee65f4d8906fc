"""Tells setup.sh which backend to install and which Pythons suit it, before the venv exists.

python -m flag_gems.cli.bootstrap VENV BACKEND VENV_PYTHON     # the last two may be empty
"""

import sys
from pathlib import Path

from flag_gems.cli.output import exit_code
from flag_gems.install.choice import choose_backend, choose_compilers, require_python


def _choose(venv: str, name: str, python: str) -> int:
    chosen = choose_backend(name, Path(venv))
    choose_compilers(chosen.backend, None)
    if python:
        require_python(chosen.backend, python, Path(venv))
    if not name:
        print(f"Chose {chosen.backend.name}: {chosen.reason}.", file=sys.stderr)
    print(chosen.backend.name, *chosen.backend.python)
    return 0


if __name__ == "__main__":
    sys.exit(exit_code("setup.sh", lambda: _choose(*sys.argv[1:])))
