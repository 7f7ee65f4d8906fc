"""Copies between memory layouts, for inputs whose strides a kernel cannot take."""

from flag_gems.ops.mapping.planner import copy
from flag_gems.runtime.context import Context
from flag_gems.runtime.specs import TensorSpec


def contiguous_copy(ctx: Context, x: TensorSpec) -> TensorSpec:
    return copy(ctx, x, ctx.empty(x.shape, x.dtype))


def contiguous(ctx: Context, x: TensorSpec) -> TensorSpec:
    return x if x.contiguous else contiguous_copy(ctx, x)


def as_matrix(ctx: Context, x: TensorSpec, split: int) -> TensorSpec:
    """Dimensions before `split` as rows and the rest as columns: a view if there is one, else a copy."""
    matrix = x.as_matrix(split) or contiguous_copy(ctx, x).as_matrix(split)
    if matrix is None:  # Only a tensor with no elements gets here.
        return x.view((0, 0), (0, 0))
    return matrix


def with_contiguous_rows(ctx: Context, x: TensorSpec) -> TensorSpec:
    return x if x.strides[-1] == 1 or x.shape[-1] == 1 else contiguous_copy(ctx, x)
