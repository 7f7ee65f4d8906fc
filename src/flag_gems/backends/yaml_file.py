"""The one place that reads YAML, ours and users'."""

import os
from pathlib import Path
from typing import Any

import yaml

from flag_gems.backends.errors import ConfigError

_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"


class _TextLoader(yaml.SafeLoader):
    """Keeps scalars as typed, so that `3.10` is not 3.1 nor `no` False, and refuses a repeated key."""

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
        data = Path(path).expanduser().read_bytes()
        # Given bytes, PyYAML reads the byte order mark and decodes UTF-8 or UTF-16 itself.
        return yaml.load(data, _TextLoader)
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
