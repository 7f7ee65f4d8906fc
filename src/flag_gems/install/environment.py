"""The Python environment that an install goes into."""

import csv
import functools
import hashlib
import importlib.metadata
import os
import re
import sys
import sysconfig
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from flag_gems.backends.backend import Backend

# The installer's errors. After any but `UndoError`, the environment is as it was.


class InstallError(RuntimeError):
    """A step failed."""


class RequestError(InstallError):
    """The request cannot work here, and no step was tried."""


class UndoError(InstallError):
    """A step failed, and so did putting the old files back."""


@dataclass(frozen=True)
class Environment:
    python: str
    version: str
    """Major and minor: 3.12."""
    prefix: Path
    site: Path
    managed_by_system: bool

    @classmethod
    def current(cls) -> "Environment":
        marker = Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED")
        return cls(
            python=sys.executable,
            version=sysconfig.get_python_version(),
            prefix=Path(sys.prefix),
            site=Path(sysconfig.get_path("purelib")),
            managed_by_system=sys.prefix == sys.base_prefix and marker.exists(),
        )

    @property
    def work_folder(self) -> Path:
        """Inside the environment, so that moving a fetched file into place is a rename."""
        return self.prefix / ".flaggems-setup"

    @property
    def activation_script(self) -> Path:
        if (self.prefix / "conda-meta").is_dir():
            return self.prefix / "etc/conda/activate.d/flag_gems.sh"
        return self.prefix / "bin/activate"


# The distributions in a site-packages folder, and the files that each owns.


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


# The block in a venv's `activate` that sets up the vendor's SDK.

_BEGIN, _END = "# >>> flag_gems >>>", "# <<< flag_gems <<<"


def expand(value: str, prefix: Path) -> str:
    """A value from backends.yaml, in which only a leading `~` and `{venv}` stand for something else."""
    return os.path.expanduser(value).replace("{venv}", str(prefix))


def sdk_paths(backend: Backend, prefix: Path) -> list[str]:
    """The scripts and folders that the backend expects the vendor's SDK to have made."""
    folders = (folder for folders in backend.prepend.values() for folder in folders)
    return [expand(path, prefix) for path in (*backend.source, *folders)]


def block(backend: Backend, prefix: Path) -> str:
    """Empty for a backend that needs nothing."""
    lines = []
    for script in (expand(script, prefix) for script in backend.source):
        warning = quote(f"flag_gems: {script} is missing; install the SDK for {backend.name}")
        lines.append(
            f"if [ -r {quote(script)} ]; then . {quote(script)}; else printf '%s\\n' {warning} >&2; fi"
        )
    lines += [f"export {name}={quote(expand(value, prefix))}" for name, value in backend.variables.items()]
    for name, folders in backend.prepend.items():
        for folder in (quote(expand(folder, prefix)) for folder in reversed(folders)):
            prepend = f'export {name}={folder}"${{{name}:+:${name}}}"'
            lines.append(f'case ":${{{name}-}}:" in *:{folder}:*) ;; *) {prepend} ;; esac')
    if backend.source or "PATH" in backend.prepend:
        lines.append(f'export PATH={quote(str(prefix / "bin"))}":$PATH"  # an SDK may bring its own python')
    if not lines:
        return ""
    note = f"# For {backend.name}. flaggems-setup replaces this block; put your own lines outside it."
    return "\n".join([_BEGIN, note, *lines, _END, ""])


def read_script(script: Path) -> str:
    return os.fsdecode(script.read_bytes()) if script.exists() else ""


def with_block(script: Path, new_block: str) -> str:
    """The script's text, with its block replaced in place and every other byte kept."""
    text = read_script(script)
    marks = list(re.finditer(rf"^[ \t]*({_BEGIN}|{_END})[ \t\r]*(?:\n|\Z)", text, re.MULTILINE))
    if not marks:
        return text + ("\n" if new_block and text and not text.endswith("\n") else "") + new_block
    if [mark[1] for mark in marks] != [_BEGIN, _END]:
        raise RequestError(
            f"{script}: expected one `{_BEGIN}` line and then one `{_END}` line. "
            "Delete what is left of the block and run this again."
        )
    return text[: marks[0].start()] + new_block + text[marks[1].end() :]
