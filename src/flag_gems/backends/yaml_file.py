"""The one place that reads YAML, ours and users'."""

import itertools
import os
from typing import Any

import yaml

from flag_gems.backends.errors import ConfigError
from flag_gems.backends.limits import MOST_ALIASED, MOST_LEVELS, LimitError, read_limited, too_deep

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
