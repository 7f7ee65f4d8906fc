"""The functions that replace several PyTorch calls. Importing this also defines `torch.ops.flag_gems`."""

from flag_gems.functional.attention_varlen import flash_attn_varlen_func, reshape_and_cache_flash
from flag_gems.functional.gate import gelu_and_mul, silu_and_mul
from flag_gems.functional.layer_norm import skip_layer_norm
from flag_gems.functional.loss import cross_entropy_loss, linear_cross_entropy
from flag_gems.functional.moe import fused_experts_impl, topk_softmax
from flag_gems.functional.norm import fused_add_rms_norm
from flag_gems.functional.rope import apply_rotary_pos_emb

__all__ = [
    "apply_rotary_pos_emb",
    "cross_entropy_loss",
    "flash_attn_varlen_func",
    "fused_add_rms_norm",
    "fused_experts_impl",
    "gelu_and_mul",
    "linear_cross_entropy",
    "reshape_and_cache_flash",
    "silu_and_mul",
    "skip_layer_norm",
    "topk_softmax",
]
