"""The public functions, with gradients, and `torch.ops.flag_gems`."""

from flag_gems.functional import attention, norm, rope

__all__ = ["attention", "norm", "rope"]
