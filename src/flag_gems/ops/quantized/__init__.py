"""FP8 and INT8: quantising, and scaled products on the GEMM template."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
