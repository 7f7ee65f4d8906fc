"""uv or pip, used to resolve and to fetch. Neither is ever allowed to change the environment."""

import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import textwrap
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from flag_gems.install.choice import Location
from flag_gems.install.environment import Distribution, InstallError, RequestError


def without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]+@", "****@", text)


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    unset: Sequence[str] = ()

    def __str__(self) -> str:
        settings = [word for name in self.unset if name in os.environ for word in ("-u", name)]
        settings += [f"{name}={value}" for name, value in self.variables.items()]
        return without_passwords(shlex.join([*(["env", *settings] if settings else []), *self.words]))

    def run(self, purpose: str) -> subprocess.CompletedProcess[str]:
        variables = {name: value for name, value in os.environ.items() if name not in self.unset}
        done = subprocess.run(
            self.words,
            env=variables | dict(self.variables),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if done.returncode:
            ending = "\n".join((done.stderr or done.stdout).strip().splitlines()[-12:])
            cause = textwrap.indent(without_passwords(ending) or f"exit status {done.returncode}", "    ")
            raise InstallError(f"Could not {purpose}:\n{cause}")
        return done


class Installer(ABC):
    def __init__(self, command: Sequence[str], python: str) -> None:
        self.command, self.python = command, python

    def fetch(self, requirements: Sequence[str], location: Location, folder: Path) -> Command:
        """Unpacks exactly these packages under the folder, laid out like the environment."""
        return self._install(["--no-deps", "--prefix", str(folder), *requirements], location)

    def resolve(self, requirements: Sequence[str], location: Location) -> Command:
        """Reports what the environment lacks for these requirements."""
        return self._install(["--dry-run", *requirements], location)

    @abstractmethod
    def resolved(self, done: subprocess.CompletedProcess[str]) -> dict[str, str]:
        """The names and versions in the output of `resolve`."""

    @abstractmethod
    def _install(self, arguments: Sequence[str], location: Location) -> Command:
        """Given a location, it must ignore every other source that the user has set up."""


def _source(location: Location) -> list[str]:
    if isinstance(location, Path):
        return ["--no-index", "--find-links", location.as_uri()]
    return ["--index-url", location] if location else []


class Uv(Installer):
    _SOURCES = (
        *("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL"),
        *("UV_FIND_LINKS", "UV_CONFIG_FILE", "UV_TORCH_BACKEND"),
    )

    def resolved(self, done: subprocess.CompletedProcess[str]) -> dict[str, str]:
        return dict(re.findall(r"^ [+~] ([\w.-]+)==(\S+)", done.stderr, re.MULTILINE))

    def _install(self, arguments: Sequence[str], location: Location) -> Command:
        words = [*self.command, "install", "--python", self.python, "--color", "never", *_source(location)]
        if location:
            return Command([*words, "--no-config", *arguments], unset=self._SOURCES)
        return Command([*words, *arguments], unset=["UV_TORCH_BACKEND"])


class Pip(Installer):
    # pip skips an empty variable, but reads a blank one as an empty list that outranks pip.conf.
    _NO_OTHER_SOURCE = (("PIP_EXTRA_INDEX_URL", " "), ("PIP_FIND_LINKS", " "), ("PIP_NO_INDEX", "0"))

    def fetch(self, requirements: Sequence[str], location: Location, folder: Path) -> Command:
        # Without --ignore-installed, pip uninstalls the environment's copy even under --prefix.
        options = ["--ignore-installed", "--no-compile", "--no-warn-script-location"]
        return super().fetch([*options, *requirements], location, folder)

    def resolve(self, requirements: Sequence[str], location: Location) -> Command:
        return super().resolve(["--quiet", "--report", "-", *requirements], location)

    def resolved(self, done: subprocess.CompletedProcess[str]) -> dict[str, str]:
        items = json.loads(done.stdout)["install"]
        return {item["metadata"]["name"]: item["metadata"]["version"] for item in items}

    def _install(self, arguments: Sequence[str], location: Location) -> Command:
        own = self.command[0] == self.python
        words = [*self.command, *([] if own else ["--python", self.python]), "install", "--no-user"]
        return Command(
            [*words, *_source(location), *arguments], dict(self._NO_OTHER_SOURCE if location else ())
        )


def find_installer(command: str | None, python: str) -> Installer:
    """The one that the user names, else uv, else pip."""
    if command:
        try:
            words = shlex.split(command)
        except ValueError as error:
            raise RequestError(f"--pip {command}: {error}") from None
        if not words or not shutil.which(words[0]):
            raise RequestError(f"--pip {command}: no such command; try 'uv pip' or 'python -m pip'")
        if any(Path(word).name == "uv" for word in words):
            return Uv(words if "pip" in words else [*words, "pip"], python)
        return Pip(words, python)
    if uv := shutil.which("uv") or shutil.which("uv", path=Path(python).parent):
        return Uv([uv, "pip"], python)
    if importlib.util.find_spec("pip"):
        return Pip([python, "-m", "pip"], python)
    if pip := shutil.which("pip"):
        return Pip([pip], python)
    raise RequestError(f"Found neither uv nor pip. Run `{python} -m ensurepip`, or name one with --pip.")


# Wheels that hold only metadata, through which a resolver sees the fetched stack.
#
# Shown torch itself, it would fetch the stock Triton that torch asks for; shown nothing, it would
# fetch stock torch for any dependency that needs one.


def write_stand_in(distribution: Distribution, dropped: Collection[str], folder: Path) -> Path:
    stem = f"{distribution.name.replace('-', '_')}-{Version(distribution.version)}"
    kept = (r for r in distribution.requirements if canonicalize_name(r.name) not in dropped)
    metadata = [
        "Metadata-Version: 2.1",
        f"Name: {distribution.name}",
        f"Version: {distribution.version}",
        *(f"Provides-Extra: {extra}" for extra in distribution.extras),
        *(f"Requires-Dist: {requirement}" for requirement in kept),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(metadata) + "\n")
        wheel.writestr(
            f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return path
