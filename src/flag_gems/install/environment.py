"""The Python environment that an install goes into."""

import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Environment:
    python: str
    version: str
    """Major and minor: 3.12."""
    prefix: Path
    site: Path
    managed_by_system: bool

    @classmethod
    def current(cls) -> "Environment":
        marker = Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED")
        return cls(
            python=sys.executable,
            version=sysconfig.get_python_version(),
            prefix=Path(sys.prefix),
            site=Path(sysconfig.get_path("purelib")),
            managed_by_system=sys.prefix == sys.base_prefix and marker.exists(),
        )

    @property
    def work_folder(self) -> Path:
        """Inside the environment, so that moving a fetched file into place is a rename."""
        return self.prefix / ".flaggems-setup"

    @property
    def activation_script(self) -> Path:
        if (self.prefix / "conda-meta").is_dir():
            return self.prefix / "etc/conda/activate.d/flag_gems.sh"
        return self.prefix / "bin/activate"
