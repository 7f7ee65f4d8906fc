"""Convolutions and their gradients, as implicit matrix products."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
