"""LoRA's merged matmuls are timed beside the separate ones."""

from flag_gems.ops.catalog import OPS
from flag_gems.runtime.baseline import declare_baseline, plain_baseline

declare_baseline(OPS["adapted_mm"], plain_baseline(OPS["adapted_mm"]))
declare_baseline(OPS["cast_adapters"], plain_baseline(OPS["cast_adapters"]))
declare_baseline(OPS["adapter_gradients"], plain_baseline(OPS["adapter_gradients"]))
