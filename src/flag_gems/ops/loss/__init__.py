"""ATen's common losses, and cross-entropy fused with its softmax."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
