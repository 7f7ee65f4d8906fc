"""Every family's `baseline.py`. Only tools import this, so `enable()` does not pay for it."""

import importlib
from pathlib import Path

from flag_gems.runtime.baseline import BASELINES

for _file in sorted(Path(__file__).parent.glob("*/baseline.py")):
    importlib.import_module(f"flag_gems.ops.{_file.parent.name}.baseline")

__all__ = ["BASELINES"]
