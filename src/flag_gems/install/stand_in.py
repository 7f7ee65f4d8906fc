"""Wheels that hold only metadata, through which a resolver sees the fetched stack.

Shown torch itself, it would fetch the stock Triton that torch asks for; shown nothing, it would
fetch stock torch for any dependency that needs one.
"""

import zipfile
from collections.abc import Collection
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from flag_gems.install.site_packages import Distribution


def write_stand_in(distribution: Distribution, dropped: Collection[str], folder: Path) -> Path:
    stem = f"{distribution.name.replace('-', '_')}-{Version(distribution.version)}"
    kept = (r for r in distribution.requirements if canonicalize_name(r.name) not in dropped)
    metadata = [
        "Metadata-Version: 2.1",
        f"Name: {distribution.name}",
        f"Version: {distribution.version}",
        *(f"Provides-Extra: {extra}" for extra in distribution.extras),
        *(f"Requires-Dist: {requirement}" for requirement in kept),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(metadata) + "\n")
        wheel.writestr(
            f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return path
