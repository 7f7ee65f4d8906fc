"""How large and how deep a file that we read may be. docs/api.md states these."""

import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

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


def read_json(path: str | os.PathLike[str]) -> Any:
    """Raises OSError or ValueError."""
    return parse_json(read_limited(path))
