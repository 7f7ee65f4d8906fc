"""The order in which this environment's installed packs are asked."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from flag_gems.backends import read_yaml
from flag_gems.backends.section import Section
from flag_gems.runtime.packs.manifest import BUILT_IN, NAME_RULE, check_format, is_name

FORMAT = 1
VARIABLE = "FLAGGEMS_PACK_PRIORITY_FILE"


def priority_path() -> Path:
    return Path(os.environ.get(VARIABLE) or Path(sys.prefix, "etc/flag_gems/pack-priority.yaml")).expanduser()


def fault(names: Sequence[str]) -> str | None:
    """Why this cannot be a priority list, whichever packs are installed."""
    for place, name in enumerate(names):
        if name == BUILT_IN:
            return f"{BUILT_IN}'s own ops always come last; name only packs"
        if not is_name(name):
            return f"{name!r} cannot be a pack's name, which has {NAME_RULE}"
        if name in names[:place]:
            return f"{name} is named twice"
    return None


def read_priority() -> tuple[str, ...]:
    """Raises ConfigError: to guess at a broken list would run kernels that the user had outranked."""
    path = priority_path()
    if not path.exists():
        return ()
    file = Section(read_yaml(path), str(path))
    check_format(file, FORMAT)
    file.allow_only(("format", "priority"))
    names = file.texts("priority")
    if cause := fault(names):
        raise file.error("priority", f"{cause}. Mend the file, or run `flaggems pack priority A,B`")
    return names


def write_priority(names: Sequence[str]) -> None:
    """Readers see the old list or the new one, never a part."""
    path = priority_path().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}.draft")
    try:
        draft.write_text(yaml.safe_dump({"format": FORMAT, "priority": list(names)}), encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
