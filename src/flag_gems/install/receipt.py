"""What the last install left in an environment, so that the next one changes only what differs."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from flag_gems.backends.backend import Package
from flag_gems.backends.limits import read_json
from flag_gems.install.site_packages import Distribution

FILE_NAME = "flaggems-setup.json"


@dataclass(frozen=True)
class Receipt:
    backend: str
    compiler: str
    packages: dict[str, dict[str, str]]
    """By name, each as `entry` makes it."""

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


def entry(package: Package, vendor: str, distribution: Distribution) -> dict[str, str]:
    return {
        "requirement": package.requirement,
        # Two vendors may publish different builds under one name and version.
        "origin": package.index if package.from_default_index else f"{vendor}:{package.index}",
        "fingerprint": distribution.fingerprint,
    }


def read_receipt(prefix: Path) -> Receipt | None:
    try:
        return Receipt(**read_json(prefix / FILE_NAME))
    except (OSError, ValueError, TypeError):
        return None  # Without one, everything is fetched again.
