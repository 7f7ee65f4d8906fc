"""Reads the op selections of `unused=`, `exclude=` and `include=`."""

import difflib
import fnmatch
import functools
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from flag_gems.backends import ConfigError, read_yaml
from flag_gems.backends.files import Section, check_format
from flag_gems.ops.catalog import OPS
from flag_gems.ops.derived import flaggems_names
from flag_gems.runtime.registry import Op
from flag_gems.runtime.torch_adapter import all_op_names

Selection = Iterable[str] | str | os.PathLike[str] | None
FORMAT = 1
_SECTIONS = ("include", "exclude")


class Route(NamedTuple):
    """One way into an op: an ATen overload, or None for the layers of other libraries."""

    op: str
    overload: str | None


def all_routes() -> frozenset[Route]:
    return _all_routes(tuple(OPS.values()))


@functools.lru_cache(maxsize=1)
def _all_routes(ops: tuple[Op, ...]) -> frozenset[Route]:
    return frozenset(Route(op.name, overload) for op in ops for overload in (*op.overloads, None))


def is_default(selection: Selection) -> bool:
    return isinstance(selection, str) and selection == "default"


def select(selection: Selection, section: str) -> frozenset[Route]:
    """The routes that a selection names. `section` is "include" or "exclude"."""
    if is_default(selection):
        return all_routes() if section == "include" else frozenset()
    routes: set[Route] = set()
    ops = tuple(OPS.values())
    for written in _names(selection, section):
        name = written.strip().removeprefix("torch.ops.").removeprefix("aten::").removeprefix("aten.")
        routes |= (found := _routes(name, ops))
        # Real lists name many ops that we do not have; only a name that nobody has is a mistake.
        if not found and name not in flaggems_names() and name.removesuffix(".default") not in _aten_names():
            known = [*OPS, *flaggems_names(), *_aten_names()]
            (nearest,) = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)
            warnings.warn(f"flag_gems knows no op named {written!r}; did you mean {nearest!r}?", stacklevel=4)
    return frozenset(routes)


def _names(selection: Selection, section: str) -> list[str]:
    if selection is None:
        return []
    if isinstance(selection, str | os.PathLike):
        path = Path(selection).expanduser()
        is_file = not isinstance(selection, str) or path.suffix.lower() in (".yaml", ".yml") or path.is_file()
        return _read(path, section) if is_file or os.sep in str(selection) else [str(selection)]
    names = list(selection)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"an op selection holds names, such as 'mm'; found {name!r}")
    return names


def _read(path: Path, section: str) -> list[str]:
    content = read_yaml(path)
    if content is None:
        warnings.warn(f"{path} is empty, so it selects nothing", stacklevel=6)
    if not isinstance(content, dict):
        return _name_list(content, path, "the top level")
    for key in content:
        if key not in (*_SECTIONS, "format"):
            raise ConfigError(f"{path}: {key}: unknown key; the keys are include, exclude and format")
    if content.get("format") is not None:
        check_format(Section(content, str(path)), FORMAT)
    lists = {key: _name_list(content.get(key), path, key) for key in _SECTIONS}
    if section not in content and any(lists.values()):
        warnings.warn(f"{path} has no {section}: list, so it selects nothing here", stacklevel=6)
    return lists[section]


def _name_list(value: object, path: Path, key: str) -> list[str]:
    if value is None:
        return []
    if not isinstance(value, list):
        raise ConfigError(f"{path}: {key}: expected a list of op names, one '- name' a line; found {value!r}")
    for item in value:
        if not isinstance(item, str):
            raise ConfigError(f"{path}: {key}: expected an op name; found {item!r}")
    return value


@functools.cache
def _aten_names() -> frozenset[str]:
    overloads = [name[6:] for name in all_op_names() if name.startswith("aten::")]
    return frozenset([*overloads, *(overload.partition(".")[0] for overload in overloads)])


@functools.lru_cache(maxsize=2048)
def _routes(name: str, ops: tuple[Op, ...]) -> set[Route]:
    overloads = [name.removesuffix(".default"), *flaggems_names().get(name, ())]
    routes: set[Route] = set()
    for op in ops:
        if name == op.name or any(fnmatch.fnmatchcase(name, alias) for alias in op.aliases):
            routes.update(Route(op.name, overload) for overload in (*op.overloads, None))
        routes.update(
            Route(op.name, own) for own in op.overloads if own in overloads or own.startswith(f"{name}.")
        )
    return routes
