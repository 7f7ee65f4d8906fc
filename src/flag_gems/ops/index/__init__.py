"""Gathers and scatters: ops that read or write the elements that index tensors select."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
