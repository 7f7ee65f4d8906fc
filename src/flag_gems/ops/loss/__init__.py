"""ATen's common losses, and cross-entropy fused with its softmax."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
