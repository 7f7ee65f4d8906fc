"""Finds a chip's tuning tables: the user's, then the packs', then the one that ships with the package."""

import contextlib
import functools
import logging
import os
import re
from pathlib import Path

import platformdirs
import torch
import triton

from flag_gems import __version__
from flag_gems.runtime.packs.discovery import usable_packs
from flag_gems.runtime.tuning_table import Table, TableError, read_table

SHIPPED = Path(__file__).with_name("tables")


def base_triton() -> str:
    """Without the patch level or a vendor's suffix, so that FlagTree shares stock Triton's tables."""
    return ".".join(re.findall(r"\d+", triton.__version__)[:2])


def empty_table(chip: str) -> Table:
    return Table(chip, base_triton(), __version__, str(torch.__version__))


def table_name(chip: str, triton: str | None = None) -> str:
    return "-".join([*re.findall(r"[^\W_]+", chip.lower()), "triton", triton or base_triton()]) + ".json"


def _user_folder() -> Path:
    folder = os.environ.get("FLAGGEMS_CACHE_DIR") or platformdirs.user_cache_dir("flag_gems")
    return Path(os.path.expanduser(folder), "tuning")


def table_folders() -> list[Path]:
    """In order of precedence."""
    return [_user_folder(), *(pack.folder / "tables" for pack in usable_packs()), SHIPPED]


def user_table_path(chip: str) -> Path:
    return _user_folder() / table_name(chip)


def chips_table(path: Path, chip: str) -> Table | None:
    """The table at `path`, if there is one. Raises TableError if it is corrupt, or not as it is named."""
    table = read_table(path)
    if table and (table.chip != chip or path.name != table_name(chip, table.triton)):
        raise TableError(f"it was measured on {table.chip} with Triton {table.triton}")
    return table


def read_tables(chip: str) -> list[Table]:
    """In order of precedence. Those of other versions of Triton come last, the latest written first."""
    own: list[tuple[tuple[int, ...], Path]] = []
    others = own.copy()
    for folder in table_folders():
        for path in folder.glob(table_name(chip, "*")):
            with contextlib.suppress(OSError):  # It has gone since.
                status = path.stat()
                version = status.st_mtime_ns, status.st_ino, status.st_size
                (own if path.name == table_name(chip) else others).append((version, path))
    found = (_loaded(path, chip, version) for version, path in (*own, *sorted(others, reverse=True)))
    return list(filter(None, found))


@functools.lru_cache(maxsize=32)
def _loaded(path: Path, chip: str, version: tuple[int, ...]) -> Table | None:
    try:
        return chips_table(path, chip)
    except TableError as error:
        # Logged, since `warnings.warn` raises under `-W error`, and here that would be inside a user's op.
        logging.getLogger("flag_gems").warning(
            "flag_gems ignores %s: %s. `flaggems tune` makes a new one.", path, error
        )
        return None
