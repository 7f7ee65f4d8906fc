"""Random fills, dropout and sampling, from a counter-based generator."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
