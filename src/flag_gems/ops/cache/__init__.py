"""Writing keys and values into a paged cache."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
