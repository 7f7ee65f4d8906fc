"""Every built-in op. Importing a family's `planner.py`, or a `*_planner.py`, declares its ops."""

import importlib
from pathlib import Path

from flag_gems.runtime.registry import OPS

for _file in sorted(Path(__file__).parent.glob("*/*planner.py")):
    importlib.import_module(f"flag_gems.ops.{_file.parent.name}.{_file.stem}")

__all__ = ["OPS"]
