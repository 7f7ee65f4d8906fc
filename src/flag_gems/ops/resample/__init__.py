"""Resizing images, and sampling them at given points."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
