"""Finds a chip's tuning tables: the user's, then the packs', then the one that ships with the package."""

import functools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import torch
import triton

from flag_gems import __version__
from flag_gems.backends import Target
from flag_gems.runtime.packs.discovery import usable_packs
from flag_gems.runtime.tuning_table import Entry, Table, TableError, read_table

SHIPPED = Path(__file__).with_name("tables")


def base_triton() -> str:
    """Without the patch level or a vendor's suffix, so that FlagTree shares stock Triton's tables."""
    return ".".join(re.findall(r"\d+", triton.__version__)[:2])


def empty_table(chip: str) -> Table:
    return Table(chip, base_triton(), __version__, str(torch.__version__))


def table_name(chip: str) -> str:
    return "-".join([*re.findall(r"[^\W_]+", chip.lower()), "triton", base_triton()]) + ".json"


def _user_folder() -> Path:
    folder = os.environ.get("FLAGGEMS_CACHE_DIR") or platformdirs.user_cache_dir("flag_gems")
    return Path(os.path.expanduser(folder), "tuning")


def _shipped_folders() -> list[Path]:
    return [*(pack.folder / "tables" for pack in usable_packs()), SHIPPED]


def table_folders() -> list[Path]:
    """In order of precedence."""
    return [_user_folder(), *_shipped_folders()]


def user_table_path(chip: str) -> Path:
    return _user_folder() / table_name(chip)


def current_table(path: Path, chip: str) -> Table | None:
    """The table at `path`, if there is one. Raises TableError if it is corrupt or stale."""
    table = read_table(path)
    if table is None:
        return None
    if (table.chip, table.triton) != (chip, base_triton()):
        raise TableError(f"it was measured on {table.chip} with Triton {table.triton}")
    # A shipped table stays until its kernels are measured again; a user's would outlive them unnoticed.
    if path.parent not in _shipped_folders() and table.flag_gems != __version__:
        raise TableError(f"it was measured with flag_gems {table.flag_gems}, and this is {__version__}")
    return table


@functools.cache
def _loaded(path: Path, chip: str) -> Table | None:
    try:
        return current_table(path, chip)
    except TableError as error:
        # Logged, since `warnings.warn` raises under `-W error`, and here that would be inside a user's op.
        logging.getLogger("flag_gems").warning(
            "flag_gems ignores %s: %s. `flaggems tune` makes a new one.", path, error
        )
        return None


def tables(target: Target) -> Iterator[Table]:
    """In order of precedence. A process reads each once. Only a live device has any."""
    if chip := target.device_name:
        paths = (folder / table_name(chip) for folder in table_folders())
        yield from filter(None, (_loaded(path, chip) for path in paths))


def entries(target: Target, op: str, shape_class: str) -> Iterator[Entry]:
    """In order of precedence."""
    return filter(None, (table.ops.get(op, {}).get(shape_class) for table in tables(target)))
