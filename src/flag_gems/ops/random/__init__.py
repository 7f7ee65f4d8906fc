"""Random fills, dropout and sampling, from a counter-based generator."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
