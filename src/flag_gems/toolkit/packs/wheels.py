"""Reads a pack's wheel without installing it."""

import tempfile
import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from flag_gems.backends import ConfigError
from flag_gems.backends.limits import MOST_LEVELS, MOST_MEMBERS, MOST_UNPACKED_BYTES, too_deep
from flag_gems.runtime.packs.discovery import ENTRY_POINTS
from flag_gems.runtime.packs.manifest import MANIFEST, read_manifest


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
