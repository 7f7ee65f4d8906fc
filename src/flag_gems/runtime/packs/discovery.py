"""Finds the packs and ranks them. It reads manifests and imports nothing."""

import contextlib
import functools
import glob
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from flag_gems.backends import ConfigError
from flag_gems.runtime.packs.manifest import MANIFEST, Pack, read_manifest
from flag_gems.runtime.packs.priority import priority_path, read_priority

ENTRY_POINTS = "flag_gems.packs"
PATH_VARIABLE = "FLAGGEMS_PACK_PATH"


@dataclass
class Found:
    name: str
    folder: Path | None
    pack: Pack | None = None
    distribution: metadata.Distribution | None = None
    """Of an installed pack. One on the path has none."""
    problem: str | None = None
    """Why it is not used."""

    def skip(self, problem: str) -> None:
        self.problem = problem
        warn(f"skips the pack {self.name}: {problem}")


def warn(message: str) -> None:
    # Logged, since `warnings.warn` raises under `-W error`, and a broken pack must not stop a script.
    logging.getLogger("flag_gems").warning("flag_gems %s", message)


@functools.cache
def found_packs() -> list[Found]:
    """Best first, usable or not. A process looks once."""
    found = [*_on_path(), *_ranked(installed_packs())]
    winners: dict[str, Found] = {}
    for each in found:
        if each.problem:
            each.skip(each.problem)
        elif (winner := winners.setdefault(each.name, each)) is not each:
            each.problem = f"the one in {winner.folder} hides it"
    return found


def usable_packs() -> list[Pack]:
    return [each.pack for each in found_packs() if each.pack and not each.problem]


def put_first(pack: Pack) -> None:
    """For a tool at work on a project, before the packs are loaded: it stands in for any installed copy."""
    found = found_packs()
    found[:] = [Found(pack.name, pack.folder, pack), *(each for each in found if each.name != pack.name)]


def path_folders() -> list[Path]:
    entries = filter(None, os.environ.get(PATH_VARIABLE, "").split(os.pathsep))
    return list(dict.fromkeys(Path(entry).expanduser().resolve() for entry in entries))


def packs_in(folder: Path) -> list[Found]:
    """A project, or a folder that packs were installed into."""
    return [_read(file.parent.name, file.parent) for file in sorted(folder.glob(f"[!.]*/{MANIFEST}"))]


def installed_packs() -> list[Found]:
    return list(map(_installed, metadata.entry_points(group=ENTRY_POINTS))) if _is_group_named() else []


def _is_group_named() -> bool:
    """Parsing every distribution's entry points takes 20 ms, which `enable()` should not pay for no packs."""
    for folder in sys.path:
        for file in glob.glob("*-info/entry_points.txt", root_dir=folder or None):
            with contextlib.suppress(OSError), open(os.path.join(folder, file), "rb") as entries:
                if ENTRY_POINTS.encode() in entries.read():
                    return True
    return False


def _on_path() -> Iterator[Found]:
    for folder in path_folders():
        if not folder.is_dir():
            warn(f"finds no folder {folder}, which {PATH_VARIABLE} names")
        yield from packs_in(folder)


def _installed(entry: metadata.EntryPoint) -> Found:
    spec = importlib.util.find_spec(entry.value) if entry.value.isidentifier() else None
    if not (spec and spec.origin and spec.submodule_search_locations):
        problem = f"its entry point names {entry.value!r}, which is not a top-level package"
        return Found(entry.name, None, None, entry.dist, problem)
    return _read(entry.name, Path(spec.origin).parent, entry.dist)


def _read(label: str, folder: Path, distribution: metadata.Distribution | None = None) -> Found:
    try:
        pack = read_manifest(folder)
    except ConfigError as error:
        return Found(label, folder, None, distribution, str(error))
    return Found(pack.name, folder, pack, distribution)


def _ranked(installed: list[Found]) -> list[Found]:
    if not installed:
        return []
    ranks = {name: rank for rank, name in enumerate(read_priority())}
    for name in sorted(ranks.keys() - {each.name for each in installed}):
        warn(f"finds no installed pack {name}, which {priority_path()} names")
    return sorted(installed, key=lambda each: (ranks.get(each.name, len(ranks)), each.name))
