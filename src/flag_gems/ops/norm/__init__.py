"""RMSNorm, alone and fused with a residual add."""
