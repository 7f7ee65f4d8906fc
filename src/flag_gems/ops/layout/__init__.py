"""Ops that move elements and compute nothing."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
