"""The file that makes a Python package a pack."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
import yaml
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from flag_gems import __version__
from flag_gems.backends import read_yaml
from flag_gems.backends.section import Section

MANIFEST = "flaggems-pack.yaml"
FORMAT = 1
BUILT_IN = "flag_gems"
NAME_RULE = "lower-case letters, digits and single underscores, from a letter to a letter or digit"


@dataclass(frozen=True)
class Pack:
    folder: Path
    """The package's, which holds the manifest."""
    name: str
    vendor: str = ""
    requires: str = ""
    """The versions of flag_gems that it works with."""
    ops: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    """The floating dtypes that it serves. None named means all."""


def is_name(text: str) -> bool:
    return bool(re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", text))


def floating_dtypes() -> list[str]:
    dtypes = {x for x in vars(torch).values() if isinstance(x, torch.dtype) and x.is_floating_point}
    return sorted(str(dtype).removeprefix("torch.") for dtype in dtypes)


def check_format(file: Section, newest: int) -> None:
    if (found := file.count("format")) > newest:
        raise file.error(
            "format", f"is {found}, and flag_gems {__version__} reads {newest}; upgrade flag_gems"
        )


def read_manifest(folder: Path) -> Pack:
    """Raises ConfigError, also for a pack that needs another flag_gems."""
    file = Section(read_yaml(folder / MANIFEST), str(folder / MANIFEST))
    check_format(file, FORMAT)
    requires = file.optional_text("requires") or ""
    try:
        if not SpecifierSet(requires).contains(__version__, prereleases=True):
            raise file.error("requires", f"it needs flag_gems {requires}, and this is {__version__}")
    except InvalidSpecifier:
        raise file.error("requires", f"expected versions such as '>=0.1', found {requires!r}") from None
    file.allow_only(("format", "name", "vendor", "requires", "ops", "dtypes"))
    if not is_name(name := file.text("name")) or name == BUILT_IN:
        raise file.error("name", f"found {name!r}; a pack's own name has {NAME_RULE}")
    vendor = file.prose("vendor") if file.values.get("vendor") else ""
    ops = tuple(dict.fromkeys(file.texts("ops")))
    return Pack(folder, name, vendor, requires, ops, file.texts("dtypes", among=floating_dtypes()))


def manifest_text(pack: Pack) -> str:
    values = {
        "format": FORMAT,
        "name": pack.name,
        "vendor": pack.vendor,
        "requires": pack.requires,
        "ops": list(pack.ops),
        "dtypes": list(pack.dtypes),
    }
    present = {key: value for key, value in values.items() if value}
    return yaml.safe_dump(present, sort_keys=False, allow_unicode=True)
