"""Ops that order elements, or look one up among others."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
