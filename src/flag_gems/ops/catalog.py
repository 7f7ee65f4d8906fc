"""Every op, the packs' included. Importing a family's `planner.py`, or a `*_planner.py`, declares its ops."""

import importlib
from pathlib import Path

from flag_gems.runtime.packs.loading import load_packs
from flag_gems.runtime.registry import OPS

for _file in sorted(Path(__file__).parent.glob("*/*planner.py")):
    importlib.import_module(f"flag_gems.ops.{_file.parent.name}.{_file.stem}")
load_packs()

__all__ = ["OPS"]
