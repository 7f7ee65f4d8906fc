"""RMSNorm and LayerNorm, alone and fused with a residual add; group and batch norm."""

from flag_gems.ops.on_demand import kernel_modules

__getattr__ = kernel_modules(__name__)
