"""Finds the packs and ranks them. It reads manifests and imports nothing."""

import contextlib
import functools
import glob
import importlib.util
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch
import yaml
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from flag_gems import __version__
from flag_gems.backends import ConfigError
from flag_gems.backends.files import read_versioned, write_whole

# The file that makes a Python package a pack.

MANIFEST = "flaggems-pack.yaml"
FORMAT = 1
BUILT_IN = "flag_gems"
NAME_RULE = "lower-case letters, digits and single underscores, from a letter to a letter or digit"


@dataclass(frozen=True)
class Pack:
    folder: Path
    """The package's, which holds the manifest."""
    name: str
    vendor: str = ""
    requires: str = ""
    """The versions of flag_gems that it works with."""
    ops: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    """The floating dtypes that it serves. None named means all."""


def is_name(text: str) -> bool:
    return bool(re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", text))


def floating_dtypes() -> list[str]:
    dtypes = {x for x in vars(torch).values() if isinstance(x, torch.dtype) and x.is_floating_point}
    return sorted(str(dtype).removeprefix("torch.") for dtype in dtypes)


def read_manifest(folder: Path) -> Pack:
    """Raises ConfigError, also for a pack that needs another flag_gems."""
    file = read_versioned(folder / MANIFEST, FORMAT)
    requires = file.optional_text("requires") or ""
    try:
        if not SpecifierSet(requires).contains(__version__, prereleases=True):
            raise file.error("requires", f"it needs flag_gems {requires}, and this is {__version__}")
    except InvalidSpecifier:
        raise file.error("requires", f"expected versions such as '>=0.1', found {requires!r}") from None
    file.allow_only(("format", "name", "vendor", "requires", "ops", "dtypes"))
    if not is_name(name := file.text("name")) or name == BUILT_IN:
        raise file.error("name", f"found {name!r}; a pack's own name has {NAME_RULE}")
    vendor = file.prose("vendor") if file.values.get("vendor") else ""
    ops = tuple(dict.fromkeys(file.texts("ops")))
    return Pack(folder, name, vendor, requires, ops, file.texts("dtypes", among=floating_dtypes()))


def manifest_text(pack: Pack) -> str:
    values = {
        "format": FORMAT,
        "name": pack.name,
        "vendor": pack.vendor,
        "requires": pack.requires,
        "ops": list(pack.ops),
        "dtypes": list(pack.dtypes),
    }
    present = {key: value for key, value in values.items() if value}
    return yaml.safe_dump(present, sort_keys=False, allow_unicode=True)


# The order in which this environment's installed packs are asked.

PRIORITY_FORMAT = 1
VARIABLE = "FLAGGEMS_PACK_PRIORITY_FILE"


def priority_path() -> Path:
    return Path(os.environ.get(VARIABLE) or Path(sys.prefix, "etc/flag_gems/pack-priority.yaml")).expanduser()


def fault(names: Sequence[str]) -> str | None:
    """Why this cannot be a priority list, whichever packs are installed."""
    for place, name in enumerate(names):
        if name == BUILT_IN:
            return f"{BUILT_IN}'s own ops always come last; name only packs"
        if not is_name(name):
            return f"{name!r} cannot be a pack's name, which has {NAME_RULE}"
        if name in names[:place]:
            return f"{name} is named twice"
    return None


def read_priority() -> tuple[str, ...]:
    """Raises ConfigError: to guess at a broken list would run kernels that the user had outranked."""
    path = priority_path()
    if not path.exists():
        return ()
    file = read_versioned(path, PRIORITY_FORMAT)
    file.allow_only(("format", "priority"))
    names = file.texts("priority")
    if cause := fault(names):
        raise file.error("priority", f"{cause}. Mend the file, or run `flaggems pack priority A,B`")
    return names


def write_priority(names: Sequence[str]) -> None:
    """Readers see the old list or the new one, never a part."""
    path = priority_path().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, yaml.safe_dump({"format": PRIORITY_FORMAT, "priority": list(names)}).encode())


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
