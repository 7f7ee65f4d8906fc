"""Reductions over any dimensions, and running sums."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
