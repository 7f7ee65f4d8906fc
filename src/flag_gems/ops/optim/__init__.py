"""Optimizers, gradient clipping and loss scaling: ops on lists of tensors, many to a launch."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
