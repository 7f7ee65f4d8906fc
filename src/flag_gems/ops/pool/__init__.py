"""Pooling and `col2im`: one lane for each element of the result, which gathers what it needs."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
