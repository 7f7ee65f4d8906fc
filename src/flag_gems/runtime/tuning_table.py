"""What `flaggems tune` measured on one chip with one compiler, as a file. docs/tuning.md has the format."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from flag_gems.backends.files import ConfigError, read_json, read_versioned, write_whole

FORMAT = 1


class TableError(ValueError):
    """The file is not a table that this version can use."""


@dataclass(frozen=True)
class Entry:
    """The best variant for one shape class."""

    variant: Mapping[str, Any]
    microseconds: float
    native_microseconds: float
    case: str = ""
    """The call that stood for the class."""
    kernels: Mapping[str, str] = field(default_factory=dict)
    """The fingerprint of each that was timed."""
    libraries: Mapping[str, str] = field(default_factory=dict)
    """The versions of torch and the vendor's libraries."""
    native_planning_microseconds: float = 0
    """What PyTorch spends once for each new length."""

    @property
    def speedup(self) -> float:
        return self.native_microseconds / self.microseconds

    def match(self, candidates: Iterable[Any]) -> Any:
        """The first candidate that this entry names, or None.

        Fields that are newer than the table are free, and one that a variant no longer has counts as off.
        """
        off = dict.fromkeys(self.variant, False)
        return next((x for x in candidates if self.variant.items() <= (off | asdict(x)).items()), None)


@dataclass(frozen=True)
class Failure:
    """A class at which the device, or the whole process, died."""

    cause: str
    deaths: int
    kernels: Mapping[str, str] = field(default_factory=dict)
    libraries: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    chip: str
    triton: str
    flag_gems: str
    torch: str
    """The last two are the versions that began the table. An entry that names no torch had this one."""
    ops: dict[str, dict[str, Entry]] = field(default_factory=dict)
    """By op, then by shape class."""
    failures: dict[str, dict[str, Failure]] = field(default_factory=dict)
    target: str = ""
    """In a shipped table, the architecture on all of whose chips its wide margins hold."""


_HEADER = ("chip", "target", "triton", "flag_gems", "torch")


def read_table(path: Path) -> Table | None:
    """None if there is no such file."""
    try:
        data = read_versioned(path, FORMAT, read_json).values
    except ConfigError as error:
        if isinstance(error.__cause__, FileNotFoundError | NotADirectoryError):
            return None
        raise TableError(str(error).removeprefix(f"{path}: ")) from None
    data = {"target": "", **data}
    for key in _HEADER:
        if not isinstance(data.get(key), str):
            raise TableError(f"{key} is not text")
    return Table(
        **{key: data[key] for key in _HEADER},
        ops=_by_class(data.get("ops"), "ops", _entry),
        failures=_by_class(data.get("failures", {}), "failures", _failure),
    )


def _by_class(ops: Any, place: str, read: Callable[[dict[str, Any], str], Any]) -> dict[str, dict[str, Any]]:
    return {
        op: {
            name: read(_mapping(value, f"{op}, {name}"), f"{op}, {name}")
            for name, value in _mapping(classes, op).items()
        }
        for op, classes in _mapping(ops, place).items()
    }


def _mapping(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise TableError(f"{place} is not a JSON object")
    return value


def _entry(values: dict[str, Any], place: str) -> Entry:
    times = {key: _positive(values, key, place) for key in ("microseconds", "native_microseconds")}
    if values.get(key := "native_planning_microseconds"):
        times[key] = _positive(values, key, place)
    variant = _mapping(values.get("variant"), f"{place}: variant")
    return Entry(variant, case=str(values.get("case", "")), **times, **_stamps(values, place))


def _failure(values: dict[str, Any], place: str) -> Failure:
    return Failure(str(values.get("cause", "")), _positive(values, "deaths", place), **_stamps(values, place))


def _positive(values: dict[str, Any], key: str, place: str) -> Any:
    if type(values.get(key)) not in (int, float) or not 0 < values[key] < math.inf:
        raise TableError(f"{place}: {key} is not a number above 0")
    return values[key]


def _stamps(values: dict[str, Any], place: str) -> dict[str, Any]:
    return {key: _mapping(values.get(key, {}), f"{place}: {key}") for key in ("kernels", "libraries")}


def write_table(table: Table, path: Path) -> None:
    write_whole(path, _text(table).encode())


def _text(table: Table) -> str:
    """One line a shape class, so that tables can be searched and compared."""

    def block(members: Mapping[str, str], depth: int) -> str:
        lines = [f"{'  ' * (depth + 1)}{json.dumps(key)}: {text}" for key, text in members.items()]
        return "{\n" + ",\n".join(lines) + f"\n{'  ' * depth}}}"

    def line(record: Entry | Failure) -> str:
        return json.dumps({key: value for key, value in asdict(record).items() if value or key == "variant"})

    def by_class(ops: Mapping[str, Mapping[str, Entry | Failure]]) -> str:
        own = {op: {name: line(ops[op][name]) for name in sorted(ops[op])} for op in sorted(ops)}
        return block({op: block(lines, 2) for op, lines in own.items() if lines}, 1)

    members = {"format": str(FORMAT)} | {key: json.dumps(getattr(table, key)) for key in _HEADER}
    if not table.target:
        del members["target"]
    members["ops"] = by_class(table.ops)
    if any(table.failures.values()):
        members["failures"] = by_class(table.failures)
    return block(members, 0) + "\n"
