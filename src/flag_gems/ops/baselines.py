"""Every op's baseline. Only tools import this, so `enable()` does not pay for it."""

import importlib
from pathlib import Path

from flag_gems.ops.catalog import OPS
from flag_gems.runtime.baseline import BASELINES, declare_baseline, plain_baseline

for _file in sorted(Path(__file__).parent.glob("*/baseline.py")):
    importlib.import_module(f"flag_gems.ops.{_file.parent.name}.baseline")

for _op in OPS.values():
    if _op.aten and _op.name not in BASELINES:
        declare_baseline(_op, plain_baseline(_op))

__all__ = ["BASELINES"]
