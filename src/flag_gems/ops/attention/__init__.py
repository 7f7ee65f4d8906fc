"""FlashAttention, which is exact in memory that is linear in length, and its paged cache."""

from flag_gems.runtime.on_demand import submodules

__getattr__ = submodules(__name__)
