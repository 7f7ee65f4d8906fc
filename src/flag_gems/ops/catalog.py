"""Every built-in op. Importing a planner declares its ops."""

import flag_gems.ops.attention.planner
import flag_gems.ops.gemm.planner
import flag_gems.ops.norm.planner
import flag_gems.ops.rope.planner  # noqa: F401
from flag_gems.runtime.registry import OPS

__all__ = ["OPS"]
