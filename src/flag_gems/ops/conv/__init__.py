"""Convolutions and their gradients, as implicit matrix products."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
