"""What is installed, learned without importing it."""

import importlib.metadata
import importlib.util

from flag_gems.backends.backend import Backend


def require_stack() -> None:
    missing = [name for name in ("torch", "triton") if importlib.util.find_spec(name) is None]
    if missing:
        raise ImportError(
            f"flag_gems needs {' and '.join(missing)}, in the build made for your hardware. "
            "Run `flaggems-setup` to detect and install it, or `flaggems-setup --list` to choose.",
            name=missing[0],
        )


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def closest_to_installed(backends: list[Backend]) -> Backend:
    """Of one vendor's backends, the one with the most packages installed as pinned; the first on a tie."""

    def fit(backend: Backend) -> int:
        versions = ((package, installed_version(package.name)) for package in backend.packages)
        return sum(version is not None and package.accepts(version) for package, version in versions)

    return max(backends, key=fit)
