"""Rotary position embedding."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
