"""RMSNorm and LayerNorm, alone and fused with a residual add; group and batch norm."""
