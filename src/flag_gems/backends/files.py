"""Reads our files and users', within limits, with errors that name the file and the key."""

import difflib
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

from flag_gems import __version__

# Errors whose message is all that a user needs: commands print them without a traceback.


class ConfigError(ValueError):
    """A file cannot be used. The message names the file, the place in it and the cause."""


class UnknownNameError(ValueError):
    """No backend or target has that name."""


class DetectionError(RuntimeError):
    """There is an accelerator, but it does not work or cannot be identified."""


# How large and how deep a file that we read may be. docs/api.md states these.

MOST_BYTES = 16 * 2**20
MOST_LEVELS = 32
MOST_ALIASED = 100_000
"""Values and characters that a YAML file's aliases may add to it."""
MOST_UNPACKED_BYTES, MOST_MEMBERS = 4 * 2**30, 100_000
"""Of a pack's wheel."""

_STRING = re.compile(r'"(?:[^"\\]+|\\.?)*(?:"|$)', re.DOTALL)


class LimitError(ValueError):
    """The caller names the file."""


def read_limited(path: str | os.PathLike[str]) -> bytes:
    with Path(path).expanduser().open("rb") as file:
        data = file.read(MOST_BYTES + 1)  # A pipe or a device has no size to ask for.
    if len(data) > MOST_BYTES:
        raise LimitError(f"it is larger than the limit of {MOST_BYTES // 2**20} MiB")
    return data


def too_deep() -> LimitError:
    return LimitError(f"it is nested deeper than the limit of {MOST_LEVELS} levels")


def parse_json(data: bytes | str) -> Any:
    """Raises ValueError."""
    text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
    brackets = re.sub(r"[^\[\]{}]+", "", _STRING.sub("", text))
    if any(depth > MOST_LEVELS for depth in itertools.accumulate(1 if x in "[{" else -1 for x in brackets)):
        raise too_deep()
    return json.loads(text)


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        data = parse_json(read_limited(path))
    except LimitError as error:
        raise ConfigError(f"{path}: {error}") from None
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise ConfigError(f"{path}: it is not JSON: {error}") from None
    if not isinstance(data, dict):
        raise ConfigError(f"{path}: it is not a JSON object")
    return data


# The one place that reads YAML, ours and users'.

_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"


class _TextLoader(yaml.SafeLoader):
    """Keeps scalars as typed, so that `3.10` is not 3.1 nor `no` False, and refuses a repeated key."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._level = self._aliased = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}
        """Each finished node's size and depth, with its aliases written out."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        self._level += 1
        if self._level > MOST_LEVELS + 1:
            raise too_deep()
        node: Any = super().compose_node(parent, index)
        self._level -= 1
        if not is_alias:
            self._extents[node] = self._extent(node)
        size, depth = self._extents.get(node, (0, MOST_LEVELS + 1))  # An unfinished one holds itself.
        self._aliased += size * is_alias
        if self._level + depth > MOST_LEVELS:
            raise too_deep()
        if self._aliased > MOST_ALIASED:
            raise LimitError(f"its aliases add more than the limit of {MOST_ALIASED:,} values and characters")
        return node

    def _extent(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value), 0
        children = itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        extents = [self._extents[child] for child in children]
        return 1 + sum(size for size, _ in extents), 1 + max((depth for _, depth in extents), default=0)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG if kind is yaml.ScalarNode and tag not in (_NULL, _MERGE) else tag

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                if key.value in lines:
                    problem = f"the key {key.value!r} is already on line {lines[key.value]}; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return node


def read_yaml(path: str | os.PathLike[str]) -> Any:
    """The file's dicts and lists. Every scalar is a str as it was typed, or None where it is empty."""
    try:
        # Given bytes, PyYAML reads the byte order mark and decodes UTF-8 or UTF-16 itself.
        return yaml.load(read_limited(path), _TextLoader)
    except LimitError as error:
        raise ConfigError(f"{path}: {error}") from None
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{path}: position {error.position}: not UTF-8 text ({error.reason}); save the file as UTF-8"
        ) from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f"line {mark.line + 1}: " if mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        advice = "; indent with spaces, not tabs" if "'\\t'" in cause else ""
        if mark and "\xa0" in (mark.buffer or ""):
            advice += "; the file holds no-break spaces, which YAML does not read as spaces"
        raise ConfigError(f"{path}: {place}{cause}{advice}") from None


# Typed access to a YAML mapping, with errors that name the file and the key.

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def not_among(value: str, accepted: Collection[str]) -> str:
    """The end of a message about a wrong name: the nearest right one, and all of them."""
    folded = {name.lower(): name for name in accepted}
    nearest = difflib.get_close_matches(value.lower(), folded, n=1)
    opening = f"did you mean {folded[nearest[0]]!r}? Accepted" if nearest else "accepted"
    return f"{opening}: {', '.join(accepted)}"


def _describe(value: Any) -> str:
    return {dict: "a mapping", list: "a list", type(None): "nothing"}.get(type(value)) or repr(value)


class Section:
    def __init__(self, values: Any, file: str, path: tuple[str, ...] = ()) -> None:
        self.file, self.path = file, path
        if not isinstance(values, dict | None):
            raise self.error(None, f"expected `key: value` lines, found {_describe(values)}")
        self.values: dict[str, Any] = values or {}
        for key in self.values:
            if not isinstance(key, str) or not key:
                raise self.error(None, f"expected a name as key, found {_describe(key)}")

    def __iter__(self) -> Iterator[str]:
        return iter(self.values)

    def error(self, key: str | None, cause: str) -> ConfigError:
        place = ".".join((*self.path, key) if key else self.path)
        return ConfigError(": ".join(filter(None, (self.file, place, cause))))

    def allow_only(self, keys: Collection[str]) -> None:
        for key in self.values:
            if key not in keys:
                raise self.error(key, f"unknown key; {not_among(key, keys)}")

    def section(self, key: str) -> "Section":
        return Section(self.values.get(key), self.file, (*self.path, key))

    def optional_text(self, key: str, among: Collection[str] | None = None) -> str | None:
        value = self.values.get(key)
        return None if value is None else self._checked(key, value, among)

    def text(self, key: str, among: Collection[str] | None = None) -> str:
        value = self.optional_text(key, among)
        if not value:
            raise self.error(key, "is required")
        return value

    def prose(self, key: str) -> str:
        """Text that only people read, so any character will do, on one line."""
        value = self.values.get(key)
        return " ".join(value.split()) if isinstance(value, str) and value else self.text(key)

    def texts(
        self, key: str, among: Collection[str] | None = None, required: bool = False
    ) -> tuple[str, ...]:
        """A list, where one value may stand for a list of one."""
        value = self.values.get(key) or []
        if required and not value:
            raise self.error(key, "is required")
        items = value if isinstance(value, list) else [value]
        return tuple(self._checked(key, item, among) for item in items)

    def count(self, key: str) -> int:
        value = self.text(key)
        if not re.fullmatch(r"[1-9][0-9]*(_[0-9]+)*", value):
            raise self.error(key, f"expected a whole number above 0, in digits alone, found {value!r}")
        return int(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.optional_text(key)
        if value is None:
            return default
        if value.lower() not in _FLAGS:
            raise self.error(key, f"expected true or false, found {value!r}")
        return _FLAGS[value.lower()]

    def pattern(self, key: str) -> str | None:
        value = self.optional_text(key)
        try:
            re.compile(value or "")
        except re.error as error:
            raise self.error(key, f"{value!r} is not a regular expression: {error}") from None
        return value

    def _checked(self, key: str, value: Any, among: Collection[str] | None) -> str:
        if not isinstance(value, str):
            raise self.error(key, f"expected text, found {_describe(value)}")
        if not value.isprintable():
            raise self.error(key, f"{value!r} holds a line break or an invisible character")
        if among is not None and value not in among:
            raise self.error(key, f"{value!r} is not known; {not_among(value, among)}")
        return value


def read_versioned(
    path: str | os.PathLike[str], version: int, read: Callable[..., Any] = read_yaml
) -> Section:
    """A file that states its `format`. Raises ConfigError."""
    return check_format(Section(read(path), str(path)), version)


def check_format(file: Section, version: int) -> Section:
    if (found := file.values.get("format")) is None:
        raise file.error("format", f"is required: start the file with `format: {version}`")
    if str(found) != str(version):
        advice = "; upgrade flag_gems" if re.fullmatch("[1-9][0-9]*", str(found)) else ""
        raise file.error("format", f"is {found}, and flag_gems {__version__} reads {version}{advice}")
    return file


def write_whole(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
