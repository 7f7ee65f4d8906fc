"""`torch.nn` modules over the public functions."""

from flag_gems.modules.activation import GemsGeluAndMul, GemsSiluAndMul
from flag_gems.modules.loss import GemsCrossEntropyLoss, GemsLinearCrossEntropyLoss
from flag_gems.modules.normalization import GemsRMSNorm
from flag_gems.modules.quantized import GemsFP8Linear, GemsInt8Linear
from flag_gems.modules.rotary_embedding import GemsRope

__all__ = [
    "GemsCrossEntropyLoss",
    "GemsFP8Linear",
    "GemsGeluAndMul",
    "GemsInt8Linear",
    "GemsLinearCrossEntropyLoss",
    "GemsRMSNorm",
    "GemsRope",
    "GemsSiluAndMul",
]
