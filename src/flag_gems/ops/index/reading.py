"""The one gather."""

from flag_gems.ops.index import kernels
from flag_gems.ops.index.selection import Selection
from flag_gems.ops.mapping.planner import map_elements
from flag_gems.runtime.context import Context
from flag_gems.runtime.specs import TensorSpec


def read(ctx: Context, selection: Selection, out: TensorSpec) -> TensorSpec:
    selection.require_checkable()
    if selection.numel:
        operands = selection.addresses, *selection.lookup(ctx)
        map_elements(ctx, kernels.gather, [out.expand(selection.shape)], *operands, checks_indices=True)
    return out
