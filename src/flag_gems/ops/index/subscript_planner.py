"""Reading and assigning `x[i, :, j]` and `x[mask]`."""

import torch

from flag_gems.ops.index import cases, kernels
from flag_gems.ops.index.combination import ADD, REPLACE, accumulator_dtype
from flag_gems.ops.index.masks import index_by_masks, put_by_masks
from flag_gems.ops.index.reading import read
from flag_gems.ops.index.selection import counting_dtype, require_on_device
from flag_gems.ops.index.subscripts import Subscripts, checked_masks, result_strides, subscripted
from flag_gems.ops.index.writing import write
from flag_gems.ops.layout.planner import contiguous
from flag_gems.ops.mapping.operands import Addresses, As, Compact, Inside
from flag_gems.ops.mapping.planner import map_elements
from flag_gems.ops.scan.planner import running_sum
from flag_gems.ops.tile.sizes import ALL_DTYPES
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import NeedsData, require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec, dense_strides


@declare("index", aten=("index.Tensor", "index.Tensor_out"), heavy=False, cases=cases.index)
def index(ctx: Context, x: TensorSpec, indices: Subscripts) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, x)
    if checked_masks(x, indices):
        raise NeedsData(index_by_masks)
    selection = subscripted(x, indices)
    strides = result_strides(selection, indices, ctx.conditions.on_cpu)
    return read(ctx, selection, ctx.empty_strided(selection.shape, strides, x.dtype))


@declare(
    "index_put_impl_",
    aten=("_index_put_impl_",),
    aliases=("index_put", "index_put_"),
    heavy=False,
    writes=("x",),
    cases=cases.index_put,
)
def index_put(
    ctx: Context,
    x: TensorSpec,
    indices: Subscripts,
    values: TensorSpec,
    accumulate: bool = False,
    unsafe: bool = False,
) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, x)
    require(values.dtype == x.dtype, "the values have another dtype than self")
    ctx.require_writable(x, values, *indices)
    if masks := checked_masks(x, indices):
        dim, mask = masks.popitem()
        is_only_subscript = sum(subscript is not None for subscript in indices) == 1
        if not is_only_subscript or (repeated := _repeated_over_mask(x, dim, mask, values)) is None:
            raise NeedsData(put_by_masks)
        _put_where(ctx, x, dim, mask, repeated, accumulate)
        return x
    selection = subscripted(x, indices)
    require(values.broadcasts_to(selection.shape), "the values do not broadcast to the selection")
    write(ctx, selection, values, ADD if accumulate else REPLACE, deterministic=accumulate)
    return x


def _repeated_over_mask(x: TensorSpec, dim: int, mask: TensorSpec, values: TensorSpec) -> TensorSpec | None:
    """The values in x's shape, if they are the same for whatever the mask selects."""
    one_selected = (*x.shape[:dim], 1, *x.shape[dim + mask.ndim :])
    if not values.broadcasts_to(one_selected):
        return None
    strides = values.expand(one_selected).strides
    return values.view(x.shape, (*strides[:dim], *[0] * mask.ndim, *strides[dim + 1 :]))


def _put_where(
    ctx: Context, x: TensorSpec, dim: int, mask: TensorSpec, values: TensorSpec, accumulate: bool
) -> None:
    trailing = x.ndim - dim - mask.ndim
    mask = mask.view((*mask.shape, *[1] * trailing), (*mask.strides, *[0] * trailing))
    dtype = accumulator_dtype(x.dtype) if accumulate else x.dtype
    function = kernels.add_where if accumulate else kernels.replace_where
    map_elements(ctx, function, [x], As(x, dtype), mask, As(values, dtype))


@declare("masked_scatter_", aten=("masked_scatter_",), heavy=False, writes=("x",), cases=cases.masked_scatter)
def masked_scatter(ctx: Context, x: TensorSpec, mask: TensorSpec, source: TensorSpec) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, x)
    require(source.dtype == x.dtype, "the source has another dtype than self")
    require(mask.dtype == torch.bool, "the mask is not boolean")
    require(mask.broadcasts_to(x.shape), "the mask does not broadcast to self")
    require_on_device(x, mask, source)
    ctx.require_writable(x, mask, source)
    if not x.numel:
        return x
    # A mask that is constant along the last dimensions selects whole rows, and only those are counted.
    mask = mask.expand(x.shape)
    split = max((dim + 1 for dim, stride in enumerate(mask.strides) if stride), default=0)
    row_shape = x.shape[split:]
    flags = contiguous(ctx, mask.view(x.shape[:split], mask.strides[:split]))
    counts = running_sum(
        ctx, flags.view((flags.numel,), (1,)), 0, counting_dtype(ctx, max(x.numel, source.numel))
    )
    taken = counts.view(x.shape, (*dense_strides(flags.shape), *[0] * len(row_shape)))
    rows = Addresses(contiguous(ctx, source), (*[0] * split, *dense_strides(row_shape)))
    width = x.numel // flags.numel
    operands = x, mask, Compact(taken), rows, source.numel // width, width, Inside()
    map_elements(ctx, kernels.take_in_turn, [x], *operands, checks_indices=True)
    return x
