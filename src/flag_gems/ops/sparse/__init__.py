"""Matmuls of a CSR matrix, and of weights that keep two elements of every four."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
