"""Gathers and scatters: ops that read or write the elements that index tensors select."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
