"""Puts a pack into the environment, by pip or uv, or into a folder; and takes it out again."""

import contextlib
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from flag_gems.backends.section import not_among
from flag_gems.install.errors import RequestError
from flag_gems.install.installer import Command, Uv, find_installer
from flag_gems.runtime.packs.discovery import ENTRY_POINTS, Found, installed_packs, packs_in
from flag_gems.toolkit.packs.wheels import Wheel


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
