"""Brings tensors into the layout that a simple kernel assumes, copying only those that lack it."""

from flag_gems.ops.layout.formats import elementwise_strides
from flag_gems.ops.mapping.planner import copy
from flag_gems.ops.pointwise.template import broadcast_shape
from flag_gems.runtime.context import Context
from flag_gems.runtime.specs import TensorSpec


def elementwise_operands(ctx: Context, *inputs: TensorSpec) -> tuple[TensorSpec, ...]:
    """A result with the first input's dtype and the strides that ATen would give it, then the inputs.

    They are broadcast and laid out alike with no gaps, so one offset finds the same element in each.
    """
    shape = broadcast_shape(inputs)
    out = ctx.empty_strided(shape, elementwise_strides(shape, inputs), inputs[0].dtype)

    def like_out(x: TensorSpec) -> TensorSpec:
        if x.expand(shape).strides == out.expand(shape).strides:
            return x
        return copy(ctx, x, ctx.empty_strided(shape, out.strides, x.dtype))

    return out, *map(like_out, inputs)
