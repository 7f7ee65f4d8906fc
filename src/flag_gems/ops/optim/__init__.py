"""Optimizers, gradient clipping and loss scaling: ops on lists of tensors, many to a launch."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
