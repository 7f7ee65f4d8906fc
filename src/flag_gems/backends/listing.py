"""A backend's summary, for `flaggems-setup --list` and the table in the docs."""

from typing import Any

from flag_gems.backends.backend import VERIFICATION, Backend

HEADINGS = ("Backend", "Hardware", "Python", "Compilers", "C++", "Verified")


def as_row(backend: Backend) -> tuple[str, ...]:
    return (
        backend.name,
        backend.hardware,
        ", ".join(sorted(backend.python)),
        ", ".join(backend.compilers),
        backend.cmake_backend or "none",
        VERIFICATION[backend.verified],
    )


def as_record(backend: Backend) -> dict[str, Any]:
    return {
        "name": backend.name,
        "vendor": backend.vendor,
        "hardware": backend.hardware,
        "python": sorted(backend.python),
        "compilers": list(backend.compilers),
        "cmake_backend": backend.cmake_backend,
        "verified": backend.verified,
    }
