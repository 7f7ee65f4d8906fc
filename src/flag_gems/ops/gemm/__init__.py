"""Matmuls: plain, grouped, and with an epilogue."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
