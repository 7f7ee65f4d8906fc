"""A pack's source folder."""

from pathlib import Path

from flag_gems.backends import ConfigError
from flag_gems.install.errors import RequestError
from flag_gems.runtime.packs.discovery import packs_in, put_first
from flag_gems.runtime.packs.manifest import MANIFEST, Pack


def open_project(folder: Path) -> Pack:
    """Its pack, which from now on outranks all others in this process."""
    if not folder.is_dir():
        raise RequestError(f"there is no folder {folder}")
    found = packs_in(folder.resolve())
    if len(found) != 1:
        raise RequestError(
            f"{folder} must hold one package with a {MANIFEST}, as `flaggems new-op` writes it; "
            f"it has {len(found)}"
        )
    if found[0].pack is None:
        raise ConfigError(found[0].problem)
    put_first(found[0].pack)
    return found[0].pack
