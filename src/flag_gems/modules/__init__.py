"""`torch.nn` modules over the public functions."""

from flag_gems.modules.normalization import GemsRMSNorm
from flag_gems.modules.rotary_embedding import GemsRope

__all__ = ["GemsRMSNorm", "GemsRope"]
