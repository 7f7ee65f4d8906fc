"""The functions that replace several PyTorch calls. Importing this also defines `torch.ops.flag_gems`."""

from flag_gems.functional.norm import fused_add_rms_norm
from flag_gems.functional.rope import apply_rotary_pos_emb

__all__ = ["apply_rotary_pos_emb", "fused_add_rms_norm"]
