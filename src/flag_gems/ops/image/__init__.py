"""Pooling, resizing and sampling: one lane for each element of the result, which gathers what it needs."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
