"""Tells setup.sh what to pass as FLAGGEMS_BACKEND, or that a backend has no C++ layer.

python -m flag_gems.cli.cpp_backend BACKEND
"""

import sys

from flag_gems.backends.catalog import catalog
from flag_gems.cli.output import exit_code
from flag_gems.install.environment import RequestError


def _print_for(name: str) -> int:
    backends = catalog().backends
    able = [key for key, backend in backends.items() if backend.cmake_backend or backend.interpreted]
    if name not in able:
        raise RequestError(f"{name} has no C++ layer, so leave ENABLE_CPP unset. These do: {', '.join(able)}")
    # The interpreter needs only the general launcher, which every build has.
    print(backends[name].cmake_backend or "CUDA")
    return 0


if __name__ == "__main__":
    sys.exit(exit_code("setup.sh", lambda: _print_for(*sys.argv[1:])))
