"""Ops that move elements and compute nothing, and the layouts that ATen gives to results."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
