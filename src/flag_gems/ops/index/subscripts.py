"""The rules of `x[i, :, j]`, whose subscripts are index tensors, masks, and None for a whole dimension."""

from collections.abc import Sequence

import torch

from flag_gems.ops.index.selection import Axis, Selection, require_index
from flag_gems.ops.layout.formats import elementwise_strides, preserved_strides
from flag_gems.ops.pointwise.template import broadcast_shape
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec

Subscripts = Sequence[TensorSpec | None]


def checked_masks(x: TensorSpec, subscripts: Subscripts) -> dict[int, TensorSpec]:
    """The masks, by the first dimension of x that each covers."""
    masks, dim = {}, 0
    for subscript in subscripts:
        if subscript is not None and subscript.dtype == torch.bool:
            require(subscript.ndim, "a mask has no dimension")
            require(subscript.shape == x.shape[dim : dim + subscript.ndim], "a mask's shape does not match")
            masks[dim] = subscript
            dim += subscript.ndim
        else:
            dim += 1
    require(dim <= x.ndim, "there are more indices than dimensions")
    return masks


def subscripted(x: TensorSpec, subscripts: Subscripts) -> Selection:
    """For subscripts with no mask. The indices' shape replaces adjacent dimensions, and else comes first."""
    indices = {dim: index for dim, index in enumerate(subscripts) if index is not None}
    require(indices, "there is no index")
    for index in indices.values():
        require_index(index)
    picked = broadcast_shape(list(indices.values()))
    require(0 in picked or all(x.shape[dim] for dim in indices), "an empty dimension is indexed")

    whole = [dim for dim in range(x.ndim) if dim not in indices]
    place = min(indices) if max(indices) - min(indices) < len(indices) else 0
    before, after = x.permute(*whole[:place]), x.permute(*whole[place:])
    ones, zeros = [1] * after.ndim, [0] * after.ndim
    axes = (
        Axis(index.view((*index.shape, *ones), (*index.strides, *zeros)), x.shape[dim], x.strides[dim])
        for dim, index in indices.items()
    )
    shape = (*before.shape, *picked, *after.shape)
    return Selection(x, shape, (*before.strides, *[0] * len(picked), *after.strides), tuple(axes), wraps=True)


def result_strides(selection: Selection, subscripts: Subscripts, on_cpu: bool) -> tuple[int, ...]:
    """ATen lays out the result as that of a pointwise op on the table and the indices."""
    given = [index for index in subscripts if index is not None]
    picked = broadcast_shape(given)
    trailing = selection.axes[0].index.ndim - given[0].ndim
    leading = len(selection.shape) - len(picked) - trailing
    indices = [_padded(index, picked, leading, trailing) for index in given]
    if not on_cpu and len({index.strides for index in indices}) > 1:
        indices = [x if x.contiguous else TensorSpec.dense(x.shape, x.dtype) for x in indices]
    table = selection.table.view(selection.shape, selection.steps)
    return elementwise_strides(selection.shape, [table, *indices])


def _padded(index: TensorSpec, picked: tuple[int, ...], leading: int, trailing: int) -> TensorSpec:
    """Expanded, widened to int64 and reshaped, as ATen does. Each step's strides can sway the layout."""
    if index.shape != picked:
        index = index.expand(picked)
    own = preserved_strides(index) if index.dtype == torch.int32 else index.strides
    shape, strides = (*[1] * leading, *picked, *[1] * trailing), [*[0] * leading, *own, *[0] * trailing]
    step = own[-1] if own else 1
    for dim in reversed(range(len(shape))):
        if shape[dim] == 1:
            strides[dim] = step
        step = strides[dim] * shape[dim]
    return index.view(shape, strides)
