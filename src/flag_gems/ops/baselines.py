"""Every op's baseline. Only tools import this, so `enable()` does not pay for it."""

from flag_gems.ops import import_from_families
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.baseline import BASELINES, declare_baseline, plain_baseline

import_from_families("*baselines.py")

for _op in OPS.values():
    if _op.aten and _op.name not in BASELINES:
        declare_baseline(_op, plain_baseline(_op))

__all__ = ["BASELINES"]
