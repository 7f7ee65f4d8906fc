"""Elementwise ops. Each is a scalar function and a rule of promotion."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
