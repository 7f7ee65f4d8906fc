"""Products of a CSR matrix, and of weights that keep two elements of every four."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
