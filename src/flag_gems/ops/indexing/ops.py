"""ATen's gathers, scatters and subscripts."""

from collections.abc import Sequence
from typing import Any, cast, get_args

import torch
from torch import Tensor

from flag_gems.ops.indexing import kernels, workloads
from flag_gems.ops.indexing.selection import (
    ADD,
    REPLACE,
    Axis,
    Combination,
    Reduction,
    Selection,
    Values,
    accumulator_dtype,
    at_least_1d,
    counting_dtype,
    elements_along,
    read,
    require_index,
    require_on_device,
    slices_along,
    write,
)
from flag_gems.ops.reduce.scan_ops import running_sum
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import NeedsData, require
from flag_gems.runtime.specs import Scalar, TensorSpec, dense_strides, equals, fits, same_elements
from flag_gems.templates.conventions import elementwise_strides, preserved_strides, wrap_dim
from flag_gems.templates.elementwise import broadcast_shape
from flag_gems.templates.mapping import Addresses, As, Compact, Inside, contiguous, copy, map_elements
from flag_gems.templates.sizes import ALL_DTYPES

# Gathers along one dimension.


@declare("gather", aten=("gather", "gather.out"), heavy=False, cases=workloads.gather)
def gather(
    ctx: Context, x: TensorSpec, dim: int, index: TensorSpec, *, sparse_grad: bool = False
) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, x)
    require_on_device(x, index)
    dim = wrap_dim(dim, x.ndim)
    out = ctx.empty(index.shape, x.dtype)
    # ATen checks neither the shape nor the dtype of an empty index.
    return read(ctx, elements_along(x, dim, index), out) if index.numel else out


@declare(
    "index_select",
    aten=("index_select", "index_select.out"),
    aliases=("embedding",),
    heavy=False,
    cases=workloads.index_select,
)
def index_select(ctx: Context, x: TensorSpec, dim: int, index: TensorSpec) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, x)
    require_on_device(x, index)
    require(x.ndim or index.numel == 1, "a 0-dim tensor takes one index")
    selection = slices_along(x, wrap_dim(dim, x.ndim), index)
    return read(ctx, selection, ctx.empty(selection.shape if x.ndim else (), x.dtype))


# Scatters along one dimension. They take `out`, so that in place they touch only what is selected.

_SCATTER_KINDS = ("src", "value", "reduce", "value_reduce")
_SCATTER_REDUCES = {None: REPLACE, "add": ADD, "multiply": Combination("prod")}


@declare(
    "scatter",
    aten=[
        name.format(kind)
        for name in ("scatter.{}", "scatter_.{}", "scatter.{}_out")
        for kind in _SCATTER_KINDS
    ],
    heavy=False,
    runtime_scalars=("src",),
    cases=workloads.scatter,
)
def scatter(
    ctx: Context,
    x: TensorSpec,
    dim: int,
    index: TensorSpec,
    src: Values,
    *,
    reduce: str | None = None,
    out: TensorSpec | None = None,
) -> TensorSpec:
    require(reduce in _SCATTER_REDUCES, "the reduction is unknown")
    return _scatter_elements(ctx, x, dim, index, src, _SCATTER_REDUCES[reduce], out)


@declare(
    "scatter_add",
    aten=("scatter_add", "scatter_add_", "scatter_add.out"),
    heavy=False,
    cases=workloads.scatter_add,
)
def scatter_add(
    ctx: Context,
    x: TensorSpec,
    dim: int,
    index: TensorSpec,
    src: TensorSpec,
    *,
    out: TensorSpec | None = None,
) -> TensorSpec:
    return _scatter_elements(ctx, x, dim, index, src, ADD, out)


@declare(
    "scatter_reduce",
    aten=("scatter_reduce.two", "scatter_reduce_.two", "scatter_reduce.two_out"),
    heavy=False,
    cases=workloads.scatter_reduce,
)
def scatter_reduce(
    ctx: Context,
    x: TensorSpec,
    dim: int,
    index: TensorSpec,
    src: TensorSpec,
    reduce: str,
    *,
    include_self: bool = True,
    out: TensorSpec | None = None,
) -> TensorSpec:
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    require(reduce in get_args(Reduction) and reduce != "last", "the reduction is unknown")
    require(x.dtype != torch.bool or (reduce != "mean" and ctx.conditions.on_cpu), "no kernel for bool")
    return _scatter_elements(ctx, x, dim, index, src, Combination(cast(Reduction, reduce), include_self), out)


@declare(
    "index_add",
    aten=("index_add", "index_add_", "index_add.out"),
    heavy=False,
    runtime_scalars=("alpha",),
    cases=workloads.index_add,
)
def index_add(
    ctx: Context,
    x: TensorSpec,
    dim: int,
    index: TensorSpec,
    source: TensorSpec,
    *,
    alpha: Scalar = 1,
    out: TensorSpec | None = None,
) -> TensorSpec:
    require(source.ndim == x.ndim, "the source has another rank than self")
    require(fits(alpha, x.dtype), "alpha overflows the dtype")
    is_one = equals(alpha, 1) or (x.dtype == torch.bool and not equals(alpha, 0))
    return _scatter_slices(
        ctx, x, dim, index, source, ADD if is_one else Combination("sum", scale=alpha), out
    )


@declare(
    "index_copy",
    aten=("index_copy", "index_copy_", "index_copy.out"),
    heavy=False,
    cases=workloads.index_copy,
)
def index_copy(
    ctx: Context,
    x: TensorSpec,
    dim: int,
    index: TensorSpec,
    source: TensorSpec,
    *,
    out: TensorSpec | None = None,
) -> TensorSpec:
    require(index.dtype == torch.int64, "the index is not int64")
    return _scatter_slices(ctx, x, dim, index, source, REPLACE, out)


def _scatter_elements(
    ctx: Context,
    x: TensorSpec,
    dim: int,
    index: TensorSpec,
    src: Values,
    how: Combination,
    out: TensorSpec | None,
) -> TensorSpec:
    dim = wrap_dim(dim, x.ndim)
    result = _starting_from(ctx, x, out, index, src)
    if not index.numel:  # ATen checks neither its shape nor its dtype.
        return result
    selection = elements_along(result, dim, index)
    if isinstance(src, TensorSpec):
        src = at_least_1d(src)
        sizes = zip(selection.shape, src.shape, strict=True)
        covers = src.ndim == len(selection.shape) and all(wanted <= size for wanted, size in sizes)
        require(covers, "the index is larger than src")
        src = src.view(selection.shape, src.strides)
    else:
        require(fits(src, x.dtype), "the value overflows the dtype")
    write(ctx, selection, src, how)
    return result


def _scatter_slices(
    ctx: Context,
    x: TensorSpec,
    dim: int,
    index: TensorSpec,
    source: TensorSpec,
    how: Combination,
    out: TensorSpec | None,
) -> TensorSpec:
    result = _starting_from(ctx, x, out, index, source)
    selection = slices_along(result, wrap_dim(dim, x.ndim), index)
    require(
        at_least_1d(source).shape == selection.shape, "the source's shape does not match self and the index"
    )
    write(ctx, selection, source, how)
    return result


def _starting_from(
    ctx: Context, x: TensorSpec, out: TensorSpec | None, index: TensorSpec, values: Values
) -> TensorSpec:
    """The result, holding x."""
    sources = [values] if isinstance(values, TensorSpec) else []
    ctx.require_dtypes(ALL_DTYPES, x)
    require(all(source.dtype == x.dtype for source in sources), "the source has another dtype than self")
    require_on_device(x, index, *sources)
    result = ctx.output(out, x.shape, x.dtype)
    in_place = result.slot == x.slot or same_elements(result, x)
    ctx.require_writable(result, index, *sources, None if in_place else x)
    return result if in_place else copy(ctx, x, result)


# The rules of `x[i, :, j]`, whose subscripts are index tensors, masks, and None for a whole dimension.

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


# Host code for boolean subscripts, whose result has a shape that depends on the mask's data.

aten = torch.ops.aten


def index_by_masks(x: Tensor, subscripts: Sequence[Tensor | None], **out: Tensor) -> Tensor:
    return (aten.index.Tensor_out if out else aten.index.Tensor)(x, _as_indices(subscripts), **out)


def put_by_masks(x: Tensor, subscripts: Sequence[Tensor | None], *rest: Any) -> Tensor:
    return aten._index_put_impl_.default(x, _as_indices(subscripts), *rest)


def _as_indices(subscripts: Sequence[Tensor | None]) -> list[Tensor | None]:
    indices: list[Tensor | None] = []
    for subscript in subscripts:
        if subscript is not None and subscript.dtype == torch.bool:
            indices += subscript.nonzero().unbind(1)
        else:
            indices.append(subscript)
    return indices


# Reading and assigning `x[i, :, j]` and `x[mask]`.


@declare("index", aten=("index.Tensor", "index.Tensor_out"), heavy=False, cases=workloads.index)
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
    cases=workloads.index_put,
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


@declare(
    "masked_scatter_", aten=("masked_scatter_",), heavy=False, writes=("x",), cases=workloads.masked_scatter
)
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
