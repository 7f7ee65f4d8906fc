"""The distributions in a site-packages folder, and the files that each owns."""

import csv
import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name


class Distribution:
    def __init__(self, info: Path) -> None:
        self.info, self.site = info, info.parent
        self._source = importlib.metadata.PathDistribution(info)
        metadata = self._source.metadata
        self.name: str = canonicalize_name((metadata.get_all("Name") or [""])[0])
        self.version: str = (metadata.get_all("Version") or ["0"])[0]
        self.extras: list[str] = metadata.get_all("Provides-Extra") or []
        self._requires: list[str] = metadata.get_all("Requires-Dist") or []

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @functools.cached_property
    def requirements(self) -> list[Requirement]:
        requirements = []
        for text in self._requires:
            try:
                requirements.append(Requirement(text))
            except InvalidRequirement:
                continue  # Old wheels hold forms that are no longer legal, and uv tolerates them too.
        return requirements

    @functools.cached_property
    def files(self) -> dict[str, int | None]:
        """Paths relative to `site`, with their sizes where recorded."""
        rows = csv.reader((self._source.read_text("RECORD") or "").splitlines())
        return {os.path.normpath(row[0]): int(row[2]) if row[2] else None for row in rows if len(row) == 3}

    @property
    def fingerprint(self) -> str:
        """Tells apart two builds with one name and version."""
        return hashlib.sha256((self._source.read_text("RECORD") or "").encode()).hexdigest()

    @property
    def is_compiler(self) -> bool:
        return any(path.startswith("triton/") for path in self.files)

    def needs(self, extras: Collection[str] = ()) -> list[Requirement]:
        return [
            requirement
            for requirement in self.requirements
            if not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in ("", *extras))
        ]

    def satisfies(self, requirement: Requirement) -> bool:
        return requirement.specifier.contains(self.version, prereleases=True)


def distributions(site: Path) -> dict[str, Distribution]:
    # An interrupted pip leaves folders such as ~orch-2.9.0.dist-info, and a full disk empty files.
    found = (Distribution(metadata.parent) for metadata in sorted(site.glob("[!~]*.dist-info/METADATA")))
    return {distribution.name: distribution for distribution in found if distribution.name}


def unrecorded(site: Path) -> set[str]:
    """Names installed by `setup.py`, which keeps no list of files to remove."""
    return {canonicalize_name(path.stem.partition("-")[0]) for path in site.glob("*.egg*")}


def are_intact(layers: Iterable[Distribution]) -> bool:
    """Whether every file is there at its recorded size, where a later layer overwrites an earlier one."""
    sizes = {
        f"{layer.site}/{path}": size
        for layer in layers
        for path, size in layer.files.items()
        # Installers rewrite scripts, which lie outside site-packages, and Python rewrites bytecode.
        if size is not None and not path.startswith("../") and not path.endswith(".pyc")
    }
    try:
        return all(os.path.getsize(path) == size for path, size in sizes.items())
    except OSError:
        return False


def are_met(
    requirements: Iterable[Requirement], installed: Mapping[str, Distribution], ignored: Collection[str]
) -> bool:
    """Whether the requirements are installed, and theirs in turn."""
    pending, seen = list(requirements), set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        if name in ignored or requirement in seen:
            continue
        seen.add(requirement)
        if name not in installed or not installed[name].satisfies(requirement):
            return False
        pending += installed[name].needs(requirement.extras)
    return True


def conflicts(installed: Mapping[str, Distribution], about: Collection[str]) -> list[str]:
    """Sentences on each distribution that wants another version of one of these."""
    return [
        f"{distribution} wants {name}{requirement.specifier}, and {installed[name].version} is installed"
        for distribution in installed.values()
        for requirement in distribution.needs()
        if (name := canonicalize_name(requirement.name)) in about
        and name in installed
        and not installed[name].satisfies(requirement)
    ]
