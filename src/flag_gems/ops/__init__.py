"""The kernels and their planners, one folder for each family.

FlagGems' scripts also look for the public functions here. Those live a layer above, and load on first use.
"""

import importlib
from typing import Any

__all__ = [
    "addmm",
    "apply_rotary_pos_emb",
    "baddbmm",
    "bmm",
    "cross_entropy_loss",
    "flash_attn_varlen_func",
    "fp8_linear",
    "fused_add_rms_norm",
    "fused_experts_impl",
    "gelu_and_mul",
    "int8_linear",
    "linear_2_4",
    "linear_cross_entropy",
    "mm",
    "pack_2_4",
    "prune_2_4",
    "quantize",
    "quantized_mm",
    "reshape_and_cache_flash",
    "rms_norm",
    "scaled_dot_product_attention",
    "silu_and_mul",
    "skip_layer_norm",
    "topk_softmax",
    "unpack_2_4",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'flag_gems.ops' has no attribute {name!r}")
    return getattr(importlib.import_module("flag_gems"), name)
