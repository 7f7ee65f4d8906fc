"""Finds a chip's tuning tables, and tells which of their measurements still hold."""

import contextlib
import functools
import logging
import operator
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import platformdirs
import torch
import triton

from flag_gems import __version__
from flag_gems.backends import Target, active_backend
from flag_gems.backends.backend import installed_version
from flag_gems.runtime.packs.discovery import usable_packs
from flag_gems.runtime.plan import Plan
from flag_gems.runtime.triton_adapter.source import fingerprint
from flag_gems.runtime.tuning_neighbours import Neighbours
from flag_gems.runtime.tuning_table import Entry, Failure, Table, TableError, read_table

# Finds a chip's tuning tables: the user's, then the packs', then the one that ships with the package.

SHIPPED = Path(__file__).with_name("tables")


def _major_and_minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def base_triton() -> str:
    """Without the patch level or a vendor's suffix, so that FlagTree shares stock Triton's tables."""
    return ".".join(map(str, _major_and_minor(triton.__version__)))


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


def shipped_table(target: Target) -> Table | None:
    """The latest for this architecture whose torch and Triton are no later than those installed."""

    def stack(table: Table) -> tuple[list[int], list[int]]:
        return _major_and_minor(table.torch), _major_and_minor(table.triton)

    def serves(table: Table) -> bool:
        installed = stack(empty_table(table.chip))
        return table.target == target.name and all(map(operator.le, stack(table), installed))

    tables = filter(None, map(read_table, sorted(SHIPPED.glob("*.json"))))
    return max(filter(serves, tables), key=stack, default=None)


# What has been measured on a chip, and which of it still holds.

ClassKey = tuple[str, str]
"""An op's name and a shape class."""


@functools.cache
def libraries() -> dict[str, str]:
    """The versions of what PyTorch's side of a measurement runs, as far as they can be told."""
    found: dict[str, object] = {"torch": torch.__version__, "hip": torch.version.hip}
    if torch.version.cuda:
        cublas = f"nvidia-cublas-cu{torch.version.cuda.partition('.')[0]}"
        found["cublas"] = installed_version(cublas) or installed_version("nvidia-cublas")
        with contextlib.suppress(RuntimeError):  # torch cannot use the cuDNN that it finds.
            found["cudnn"] = torch.backends.cudnn.version()
    vendors = (x.name for x in active_backend().packages if not x.is_library and x.name != "torch")
    found |= {name: installed_version(name) for name in vendors}
    return {name: str(version) for name, version in found.items() if version}


def kernels_of(plan: Plan) -> dict[str, str]:
    return {launch.kernel.fn.__name__: fingerprint(launch.kernel) for launch in plan.launches}


def same_stack(table: Table, record: Entry | Failure) -> bool:
    now = libraries()
    then = {"torch": table.torch, **record.libraries}
    return table.triton == base_triton() and all(now.get(name, x) == x for name, x in then.items())


def same_kernels(record: Entry | Failure, plan: Plan) -> bool:
    """Calls of one class may differ by a launch, such as a copy. A record that names none cannot tell."""
    if not record.kernels:
        return True
    now = kernels_of(plan)
    shared = now.keys() & record.kernels.keys()
    return bool(shared) and all(now[name] == record.kernels[name] for name in shared)


class Evidence:
    """It reads a chip's tables once, so the plans that share it agree, whatever a tuner writes meanwhile."""

    def __init__(
        self, users: Table | None = None, new_lengths: Mapping[ClassKey, float] | None = None
    ) -> None:
        """`users` outranks the files. `new_lengths` is the share of a class's calls that bring one."""
        self._users, self._tables = users, dict[str, list[Table]]()
        self._shipped: dict[str, Table | None] = {}
        self._neighbours: dict[tuple[str, str], Neighbours] = {}
        self.new_lengths = new_lengths or {}

    def tables(self, target: Target) -> list[Table]:
        """In order of precedence. Only a live device has any."""
        if (chip := target.device_name) is None:
            return []
        if chip not in self._tables:
            users = [self._users] if self._users and self._users.chip == chip else []
            self._tables[chip] = [*users, *read_tables(chip)]
        return self._tables[chip]

    def shipped(self, target: Target) -> Table | None:
        """The table whose wide margins hold for this device, whichever chip it was measured on."""
        if target.device_name is None:
            return None
        if target.name not in self._shipped:
            self._shipped[target.name] = shipped_table(target)
        return self._shipped[target.name]

    def user_covers(self, target: Target, op: str) -> bool:
        """Packs' tables count as the user's."""
        return any(table.ops.get(op) for table in self.tables(target) if not table.target)

    def shipped_covers(self, target: Target, op: str) -> bool:
        return (table := self.shipped(target)) is not None and op in table.ops

    def entries(self, target: Target, op: str, shape_class: str) -> list[Entry]:
        """Where to look for tiles. Those measured on another stack are still better than a guess."""
        found = sorted(self._found(target, op, shape_class), key=lambda pair: not same_stack(*pair))
        return [entry for _, entry in found]

    def verdict(self, target: Target, op: str, plan: Plan) -> Entry | None:
        """The entry that timed this plan's kernels and tiles beside today's PyTorch."""
        for table, entry in self._found(target, op, plan.shape_class):
            same_tiles = plan.choice is None or entry.match([plan.choice.variant]) is not None
            if same_tiles and same_stack(table, entry) and same_kernels(entry, plan):
                return entry
        return None

    def estimate(self, target: Target, op: str, plan: Plan) -> Entry | None:
        """For a plan with no verdict, the least favourable of the shipped entries around it.

        The plan must launch the kernels that those timed. Their source may have been edited since, as they
        ship together. What this chip's own tables say of the class counts too, however old it is.
        """
        if (table := self.shipped(target)) is None or (entries := table.ops.get(op)) is None:
            return None
        if (target.name, op) not in self._neighbours:
            self._neighbours[target.name, op] = Neighbours(entries)
        around = [entries[name] for name in self._neighbours[target.name, op].of(plan.shape_class)]
        launched = {launch.kernel.fn.__name__ for launch in plan.launches}
        if not around or any(entry.kernels.keys() - launched for entry in around):
            return None
        own = (entry for _, entry in self._found(target, op, plan.shape_class))
        return min((*around, *own), key=lambda entry: entry.speedup)

    def _found(self, target: Target, op: str, shape_class: str) -> Iterator[tuple[Table, Entry]]:
        for table in self.tables(target):
            if entry := table.ops.get(op, {}).get(shape_class):
                yield table, entry
