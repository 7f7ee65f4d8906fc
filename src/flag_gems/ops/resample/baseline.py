"""PyTorch's CPU sampler rounds coordinates to a half type, so there the tools compare with fp32."""

from flag_gems.ops.pool.baseline import widened_on_cpu
from flag_gems.ops.resample.planner import grid_sampler_2d
from flag_gems.runtime.baseline import declare_baseline

declare_baseline(grid_sampler_2d, widened_on_cpu(grid_sampler_2d))
