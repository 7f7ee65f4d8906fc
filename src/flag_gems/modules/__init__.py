"""`torch.nn` modules over the public functions."""

from flag_gems.modules.activation import GemsGeluAndMul, GemsSiluAndMul
from flag_gems.modules.loss import GemsCrossEntropyLoss, GemsLinearCrossEntropyLoss
from flag_gems.modules.normalization import GemsRMSNorm
from flag_gems.modules.rotary_embedding import GemsRope

__all__ = [
    "GemsCrossEntropyLoss",
    "GemsGeluAndMul",
    "GemsLinearCrossEntropyLoss",
    "GemsRMSNorm",
    "GemsRope",
    "GemsSiluAndMul",
]
