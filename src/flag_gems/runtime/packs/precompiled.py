"""A pack's compiled kernels, filed under the compiler's own key for each.

That key covers the kernel's source, its specialisation, the chip and the compiler's binaries. A kernel
made under any other is never looked for, so there is nothing here to compare.
"""

import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flag_gems.backends.files import ConfigError, read_json, read_versioned
from flag_gems.runtime.packs.discovery import Pack, usable_packs, warn

FORMAT = 1
FOLDER = "precompiled"
_INDEX = "index.json"


def find(key: str) -> dict[str, str] | None:
    """The paths of a kernel's files by their names, from the best pack that has them intact."""
    for pack in usable_packs():
        if entry := _index(pack).get(key):
            files = {name: pack.folder / FOLDER / key / name for name in entry["files"]}
            if all(file.is_file() and _digest(file) == entry["files"][name] for name, file in files.items()):
                return {name: str(file) for name, file in files.items()}
            warn(
                f"ignores a damaged precompiled kernel of the pack {pack.name}: {pack.folder / FOLDER / key}"
            )
    return None


def has_any() -> bool:
    return any(map(_index, usable_packs()))


def targets(pack: Pack) -> list[str]:
    """What it has kernels for: "sm_90 with Triton 3.6.0"."""
    return sorted({f"{entry['target']} with Triton {entry['triton']}" for entry in _index(pack).values()})


def write_index(package: Path, targets_by_key: Mapping[str, str], triton: str) -> None:
    """For the kernels whose folders are already in place."""
    folder = package / FOLDER
    kernels = {
        key: {
            "target": target,
            "triton": triton,
            "files": {file.name: _digest(file) for file in sorted((folder / key).iterdir())},
        }
        for key, target in sorted(targets_by_key.items())
    }
    (folder / _INDEX).write_text(json.dumps({"format": FORMAT, "kernels": kernels}, indent=1) + "\n")


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


@functools.cache
def _index(pack: Pack) -> dict[str, Any]:
    path = pack.folder / FOLDER / _INDEX
    if not path.exists():
        return {}
    try:
        index = read_versioned(path, FORMAT, read_json).values
        return {
            key: {"target": entry["target"], "triton": entry["triton"], "files": dict(entry["files"])}
            for key, entry in index["kernels"].items()
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = error if isinstance(error, ConfigError) else f"{path}: {error}"
        warn(f"ignores the precompiled kernels of the pack {pack.name}: {cause}")
        return {}
