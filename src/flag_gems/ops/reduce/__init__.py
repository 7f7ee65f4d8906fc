"""Reductions over any dimensions: one kernel, and an identity, a combine and a finish for each op."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
