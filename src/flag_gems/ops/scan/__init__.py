"""Running sums, and the ops that place their results by counting."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
