"""The public functions, with gradients, and `torch.ops.flag_gems`."""

from flag_gems.functional import attention, attention_varlen, norm, rope

__all__ = ["attention", "attention_varlen", "norm", "rope"]
