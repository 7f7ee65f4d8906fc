"""Typed access to a YAML mapping, with errors that name the file and the key."""

import difflib
import re
from collections.abc import Collection, Iterator
from typing import Any

from flag_gems.backends.errors import ConfigError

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
