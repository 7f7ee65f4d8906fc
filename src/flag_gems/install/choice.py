"""Which backend, compiler and indexes a request means. Everything here fails before any change."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import urlsplit

from flag_gems.backends.backend import COMPILERS, DEFAULT_INDEX, Backend, Package
from flag_gems.backends.catalog import FILE_VARIABLE, INTERPRETER, catalog
from flag_gems.backends.detection import Detection, detect_hardware
from flag_gems.backends.files import not_among, read_json
from flag_gems.install.environment import Distribution, RequestError

# What the last install left in an environment, so that the next one changes only what differs.

FILE_NAME = "flaggems-setup.json"


@dataclass(frozen=True)
class Receipt:
    backend: str
    compiler: str
    packages: dict[str, dict[str, str]]
    """By name, each as `entry` makes it."""

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


def entry(package: Package, vendor: str, distribution: Distribution) -> dict[str, str]:
    return {
        "requirement": package.requirement,
        # Two vendors may publish different builds under one name and version.
        "origin": package.index if package.from_default_index else f"{vendor}:{package.index}",
        "fingerprint": distribution.fingerprint,
    }


def read_receipt(prefix: Path) -> Receipt | None:
    try:
        return Receipt(**read_json(prefix / FILE_NAME))
    except (OSError, ValueError, TypeError):
        return None  # Without one, everything is fetched again.


Location = str | Path | None
"""An index's URL, a folder of wheels, or None for whatever uv or pip is set up to use."""


def choose_backend(name: str | None, prefix: Path) -> Detection:
    if name:
        return Detection(catalog().backend(name.strip().lower()), "named")
    receipt = read_receipt(prefix)
    # Detection cannot tell most vendors' SDK versions apart, and must not undo a choice.
    if receipt and receipt.backend != INTERPRETER:
        if receipt.backend not in catalog().backends:
            raise RequestError(
                f"{prefix} holds {receipt.backend}, which no backends file describes now. "
                f"Point {FILE_VARIABLE} at its file, or name another backend."
            )
        return Detection(catalog().backend(receipt.backend), "installed here before")
    return detect_hardware()


def choose_compilers(backend: Backend, flag: str | None) -> tuple[str, ...]:
    """The compilers to try, in order: one if the user chose it, else all that the backend has."""
    name = (flag or os.environ.get("COMPILER", "")).strip().lower()
    if not name:
        return tuple(backend.compilers)
    setting = f"--compiler {name}" if flag else f"COMPILER={name}"
    if name not in COMPILERS:
        raise RequestError(f"{setting} names no compiler; {not_among(name, COMPILERS)}")
    if name not in backend.compilers:
        others = ", ".join(other.name for other in catalog().backends.values() if name in other.compilers)
        raise RequestError(
            f"{setting}: {backend.name} has only {' and '.join(backend.compilers)}. "
            f"Choose that, or a backend that has {name}: {others}"
        )
    return (name,)


def require_python(backend: Backend, version: str, prefix: Path) -> None:
    if version not in backend.python:
        raise RequestError(
            f"{backend.name} needs Python {' or '.join(sorted(backend.python))}, and {prefix} has {version}. "
            f"Run `FLAGGEMS_VENV=.venv-{backend.vendor} ./setup.sh {backend.name}` in a clone, or make an "
            f"environment with `uv venv --python {backend.python[0]}` and install flag_gems there."
        )


def choose_locations(backend: Backend, settings: Sequence[str]) -> dict[str, Location]:
    """Where each index name points, after the user's NAME=LOCATION settings."""
    locations: dict[str, Location] = {DEFAULT_INDEX: None}
    used = {p.index for packages in (backend.packages, *backend.compilers.values()) for p in packages}
    names = [DEFAULT_INDEX, *backend.indexes]
    given = dict(backend.indexes)
    for setting in settings:
        name, _, location = setting.partition("=")
        if name not in names or not location:
            raise RequestError(
                f"--index {setting}: expected NAME=URL or NAME=FOLDER, where NAME is {' or '.join(names)}"
            )
        given[name] = location
    for name, location in given.items():
        if urlsplit(location).scheme in ("http", "https", "file"):
            locations[name] = location
        elif (folder := Path(location).expanduser()).is_dir():
            locations[name] = folder.resolve()
        elif name in used | {DEFAULT_INDEX}:
            raise RequestError(f"index {name!r}: {location} is neither a URL nor an existing folder")
    return locations
