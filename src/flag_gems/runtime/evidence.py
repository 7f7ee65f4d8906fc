"""What has been measured on a chip, and which of it still holds."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import torch

from flag_gems.backends import Target, active_backend
from flag_gems.backends.stack import installed_version
from flag_gems.runtime import tuning
from flag_gems.runtime.plan import Plan
from flag_gems.runtime.triton_adapter.fingerprint import fingerprint
from flag_gems.runtime.tuning_table import Entry, Failure, Table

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
    return table.triton == tuning.base_triton() and all(now.get(name, x) == x for name, x in then.items())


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
        self.new_lengths = new_lengths or {}

    def tables(self, target: Target) -> list[Table]:
        """In order of precedence. Only a live device has any."""
        if (chip := target.device_name) is None:
            return []
        if chip not in self._tables:
            users = [self._users] if self._users and self._users.chip == chip else []
            self._tables[chip] = [*users, *tuning.read_tables(chip)]
        return self._tables[chip]

    def covers(self, target: Target, op: str) -> bool:
        return any(table.ops.get(op) for table in self.tables(target))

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

    def _found(self, target: Target, op: str, shape_class: str) -> Iterator[tuple[Table, Entry]]:
        for table in self.tables(target):
            if entry := table.ops.get(op, {}).get(shape_class):
                yield table, entry
