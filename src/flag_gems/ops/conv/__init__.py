"""Convolutions and their gradients, as implicit matmuls."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
