"""The built-in backends file, with the user's own laid over it."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from flag_gems.backends.backend import Backend
from flag_gems.backends.errors import UnknownNameError
from flag_gems.backends.schema import parse_backend, parse_target
from flag_gems.backends.section import Section, not_among
from flag_gems.backends.target import Target
from flag_gems.backends.yaml_file import read_yaml

FILE_VARIABLE = "FLAGGEMS_BACKENDS_FILE"
INTERPRETER = "cpu-interpreter"
_FORMAT = "1"
_BUILT_IN = Path(__file__).parent.parent / "backends.yaml"


@dataclass(frozen=True)
class Catalog:
    backends: Mapping[str, Backend]
    """The user's entries first, so that they win a tie in detection."""
    targets: Mapping[str, Target]
    device_patterns: Mapping[str, str | None]
    """Each target's `matches`."""

    def backend(self, name: str) -> Backend:
        if name not in self.backends:
            raise UnknownNameError(f"unknown backend {name!r}; {not_among(name, self.backends)}")
        return self.backends[name]

    def of_vendor(self, vendor: str) -> list[Backend]:
        return [backend for backend in self.backends.values() if backend.vendor == vendor]


def catalog() -> Catalog:
    own = os.environ.get(FILE_VARIABLE)
    return load_catalog(os.path.abspath(os.path.expanduser(own)) if own else None)


@functools.cache
def load_catalog(own_file: str | None = None) -> Catalog:
    targets: dict[str, Section] = {}
    backends: dict[str, Section] = {}
    for file in filter(None, (str(_BUILT_IN), own_file)):
        document = _document(file)
        targets = _laid_over(targets, document.section("targets"))
        backends = _laid_over(backends, document.section("backends"))
    return Catalog(
        targets={name: parse_target(name, entry) for name, entry in targets.items()},
        device_patterns={name: entry.pattern("matches") for name, entry in targets.items()},
        backends={name: parse_backend(name, entry, targets) for name, entry in backends.items()},
    )


def named_target(name: str) -> Target:
    targets = catalog().targets
    if name not in targets:
        raise UnknownNameError(f"unknown target {name!r}; {not_among(name, targets)}")
    return targets[name]


def target_names() -> tuple[str, ...]:
    return tuple(catalog().targets)


def _document(file: str) -> Section:
    document = Section(read_yaml(file), file)
    found = document.optional_text("format")
    if found is None:
        raise document.error("format", f"is required: start the file with `format: {_FORMAT}`")
    if found != _FORMAT:
        raise document.error("format", f"is {found!r}, and this flag_gems reads format {_FORMAT}")
    document.allow_only(("format", "targets", "backends"))
    return document


def _laid_over(earlier: dict[str, Section], entries: Section) -> dict[str, Section]:
    """The entries, each completed from the one that it extends, then the earlier ones that they leave."""
    added: dict[str, Section] = {}
    for name in entries:
        entry = entries.section(name)
        known = earlier | added
        if parent := entry.optional_text("extends", known):
            # These describe one stack or one chip, not whatever builds on it.
            own = ("verified",) if parent == name else ("verified", "matches")
            inherited = {key: value for key, value in known[parent].values.items() if key not in own}
            entry = Section(inherited | entry.values, entry.file, entry.path)
        added[name] = entry
    return added | {name: entry for name, entry in earlier.items() if name not in added}
