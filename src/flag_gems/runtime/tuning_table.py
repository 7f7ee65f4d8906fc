"""What `flaggems tune` measured on one chip with one compiler, as a file. docs/tuning.md has the format."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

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

    def match(self, candidates: Iterable[Any]) -> Any:
        """The candidate that this entry names, or None. Fields that are newer than the table are free."""
        return next((found for found in candidates if self.variant.items() <= asdict(found).items()), None)


@dataclass(frozen=True)
class Table:
    chip: str
    triton: str
    flag_gems: str
    torch: str
    ops: dict[str, dict[str, Entry]] = field(default_factory=dict)
    """By op, then by shape class."""


_HEADER = ("chip", "triton", "flag_gems", "torch")


def read_table(path: Path) -> Table | None:
    """None if there is no such file."""
    try:
        data = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise TableError(f"it cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise TableError(f"it is not JSON: {error}") from None
    data = _mapping(data, "the file")
    if data.get("format") != FORMAT:
        raise TableError(f"its format is {data.get('format')!r}, and this version reads {FORMAT}")
    for key in _HEADER:
        if not isinstance(data.get(key), str):
            raise TableError(f"{key} is not text")
    ops = {
        op: {name: _entry(entry, f"{op}, {name}") for name, entry in _mapping(classes, op).items()}
        for op, classes in _mapping(data.get("ops"), "ops").items()
    }
    return Table(**{key: data[key] for key in _HEADER}, ops=ops)


def _mapping(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise TableError(f"{place} is not a JSON object")
    return value


def _entry(value: Any, place: str) -> Entry:
    values = _mapping(value, place)
    for key in ("microseconds", "native_microseconds"):
        if type(values.get(key)) not in (int, float) or not 0 < values[key] < math.inf:
            raise TableError(f"{place}: {key} is not a number above 0")
    variant = _mapping(values.get("variant"), f"{place}: variant")
    return Entry(variant, values["microseconds"], values["native_microseconds"], str(values.get("case", "")))


def write_table(table: Table, path: Path) -> None:
    """Readers see the old file or the new one, never a part."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(_text(table))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _text(table: Table) -> str:
    """One line a shape class, so that tables can be searched and compared."""

    def block(members: Mapping[str, str], depth: int) -> str:
        lines = [f"{'  ' * (depth + 1)}{json.dumps(key)}: {text}" for key, text in members.items()]
        return "{\n" + ",\n".join(lines) + f"\n{'  ' * depth}}}"

    ops = {
        op: block({name: json.dumps(asdict(classes[name])) for name in sorted(classes)}, 2)
        for op, classes in sorted(table.ops.items())
    }
    header = {"format": str(FORMAT)} | {key: json.dumps(getattr(table, key)) for key in _HEADER}
    return block({**header, "ops": block(ops, 1)}, 0) + "\n"
