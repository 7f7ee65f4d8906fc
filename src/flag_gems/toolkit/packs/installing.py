"""Reads a pack's folder or wheel, puts it into the environment, and takes it out again."""

import contextlib
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from flag_gems.backends import ConfigError
from flag_gems.backends.files import MOST_LEVELS, MOST_MEMBERS, MOST_UNPACKED_BYTES, not_among, too_deep
from flag_gems.install.environment import RequestError
from flag_gems.install.installer import Command, Uv, find_installer
from flag_gems.runtime.packs.discovery import (
    ENTRY_POINTS,
    MANIFEST,
    Found,
    Pack,
    installed_packs,
    packs_in,
    put_first,
    read_manifest,
)

# A pack's source folder.


def open_project(folder: Path) -> Pack:
    """Its pack, which from now on outranks all others in this process."""
    if not folder.is_dir():
        raise RequestError(f"there is no folder {folder}")
    found = packs_in(folder.resolve())
    if len(found) != 1:
        raise RequestError(
            f"{folder} must hold one package with a {MANIFEST}, as `flaggems new-op` writes it; "
            f"it has {len(found)}"
        )
    if found[0].pack is None:
        raise ConfigError(found[0].problem)
    put_first(found[0].pack)
    return found[0].pack


# Reads a pack's wheel without installing it.


@dataclass(frozen=True)
class Wheel:
    path: Path
    pack: str
    package: str
    distribution: str
    version: str
    top_level: tuple[str, ...]


def _require_within_limits(path: Path, members: list[zipfile.ZipInfo]) -> None:
    if len(members) > MOST_MEMBERS or sum(member.file_size for member in members) > MOST_UNPACKED_BYTES:
        limits = f"{MOST_UNPACKED_BYTES // 2**30} GiB or {MOST_MEMBERS:,} files"
        raise ConfigError(f"{path}: it unpacks to more than the limit of {limits}")
    if any(member.filename.count("/") > MOST_LEVELS for member in members):
        raise ConfigError(f"{path}: {too_deep()}")


def read_wheel(path: Path) -> Wheel:
    """Raises ConfigError unless it is a pack that this flag_gems can use."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with zipfile.ZipFile(path) as archive:
                _require_within_limits(path, archive.infolist())
                archive.extractall(scratch)
        except (OSError, zipfile.BadZipFile) as error:
            raise ConfigError(
                f"{path}: cannot be read as a wheel: {getattr(error, 'strerror', error)}"
            ) from None
        found = [
            (distribution, entry)
            for distribution in metadata.distributions(path=[scratch])
            for entry in distribution.entry_points.select(group=ENTRY_POINTS)
        ]
        if len(found) != 1:
            raise ConfigError(
                f"{path.name}: a pack has one entry point in {ENTRY_POINTS}; it has {len(found)}"
            )
        ((distribution, entry),) = found
        if not (entry.value.isidentifier() and Path(scratch, entry.value, MANIFEST).is_file()):
            raise ConfigError(f"{path.name}: its entry point names {entry.value}, which has no {MANIFEST}")
        try:
            pack = read_manifest(Path(scratch, entry.value))
        except ConfigError as error:
            raise ConfigError(str(error).replace(scratch, str(path))) from None
        top_level = tuple(sorted(each.name for each in Path(scratch).iterdir()))
        return Wheel(path, pack.name, entry.value, distribution.name, distribution.version, top_level)


# Puts a pack into the environment, by pip or uv, or into a folder; and takes it out again.


def install(wheel: Wheel, folder: Path | None) -> None:
    """It replaces any other version, and installs no dependency, which could replace a vendor's torch."""
    if folder is None:
        _run_installer("install", "--no-deps", "--force-reinstall", "--no-index", str(wheel.path.resolve()))
        return
    if len(wheel.top_level) != 2:
        raise RequestError(f"{wheel.path.name} holds more than its package; use `pip install --target`")
    folder.mkdir(parents=True, exist_ok=True)
    old = _installed_files(folder / wheel.package) if (folder / wheel.package).exists() else []
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        with zipfile.ZipFile(wheel.path) as archive:
            archive.extractall(Path(scratch, "new"))
        moves = [(path, Path(scratch, path.name)) for path in old]
        _move_all([*moves, *((Path(scratch, "new", name), folder / name) for name in wheel.top_level)])


def uninstall(name: str, folder: Path | None) -> None:
    present = installed_packs() if folder is None else packs_in(folder)
    found = next((each for each in present if name in (each.name, _entry_name(each))), None)
    if found is None:
        names = [each.name for each in present]
        advice = not_among(name, names) if names else "there is none"
        raise RequestError(f"no pack {name!r} is installed in {folder or 'this environment'}; {advice}")
    if found.distribution:
        _run_installer("uninstall", found.distribution.name)
    elif found.folder:
        files = _installed_files(found.folder)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
            _move_all([(path, Path(scratch, path.name)) for path in files])


def version_of(found: Found) -> str | None:
    """A project that is on the path as it stands has none."""
    record = found.folder and _record_of(found.folder)
    distribution = found.distribution or (record and metadata.PathDistribution(record))
    return distribution.version if distribution else None


def _entry_name(found: Found) -> str | None:
    """What a pack in a folder is called, even if its manifest cannot be read."""
    if not (found.folder and (record := _record_of(found.folder))):
        return None
    return next(iter(metadata.PathDistribution(record).entry_points.select(group=ENTRY_POINTS))).name


def _record_of(package: Path) -> Path | None:
    """The `.dist-info` folder beside a pack's package."""
    for record in package.parent.glob("*.dist-info"):
        if metadata.PathDistribution(record).entry_points.select(group=ENTRY_POINTS, value=package.name):
            return record
    return None


def _installed_files(package: Path) -> list[Path]:
    if (record := _record_of(package)) is None:
        raise RequestError(
            f"{package} did not come from a wheel and may be its only copy, so it is left alone"
        )
    return [package, record]


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    with contextlib.ExitStack() as undo:
        for source, destination in moves:
            source.rename(destination)
            undo.callback(destination.rename, source)
        undo.pop_all()


def _run_installer(action: str, *arguments: str) -> None:
    installer = find_installer(None, sys.executable)
    python = ["--python", sys.executable]
    if isinstance(installer, Uv):
        words = [*installer.command, action, *python]
    else:
        own = installer.command[0] == sys.executable
        words = [*installer.command, *([] if own else python), action, *(["--yes"] * (action == "uninstall"))]
    Command([*words, *arguments]).run(f"{action} {arguments[-1]}")
