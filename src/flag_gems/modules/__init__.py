"""`torch.nn` modules over the public functions."""

from typing import NoReturn

from flag_gems.absent import refuse_name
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


def __getattr__(name: str) -> NoReturn:
    refuse_name(__name__, name)
