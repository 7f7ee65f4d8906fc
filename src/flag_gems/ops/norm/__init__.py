"""RMSNorm and LayerNorm, alone and fused with a residual add; group and batch norm."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
