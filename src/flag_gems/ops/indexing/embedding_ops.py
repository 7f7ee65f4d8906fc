"""The gradient of an embedding, and bags of embeddings. A plain embedding is an index_select."""

import functools
import math

import torch

from flag_gems.ops.indexing import kernels, workloads
from flag_gems.ops.indexing.selection import (
    Combination,
    combine_in_order,
    require_index,
    require_on_device,
    run_tile,
    slices_along,
)
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.mapping import (
    Addresses,
    Inside,
    Position,
    as_matrix,
    contiguous,
    copy,
    map_elements,
    zeros,
)
from flag_gems.templates.sizes import ALL_FLOATS, math_dtype, triton_dtype

_MODES = ("sum", "mean", "max")
_FEW_INDICES = 3072


@declare(
    "embedding_dense_backward",
    aten=("embedding_dense_backward",),
    aliases=("embedding_backward",),
    heavy=False,
    cases=workloads.embedding_backward,
)
def embedding_dense_backward(
    ctx: Context,
    grad: TensorSpec,
    indices: TensorSpec,
    num_weights: int,
    padding_idx: int,
    scale_grad_by_freq: bool,
) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, grad)
    require_index(indices)
    require_on_device(grad, indices)
    require(
        grad.ndim and math.prod(grad.shape[:-1]) == indices.numel, "the gradient has not one row an index"
    )
    require(num_weights >= 0, "the number of weights is negative")
    table = zeros(ctx, (num_weights, grad.shape[-1]), grad.dtype)
    if grad.numel:
        selection = slices_along(table, 0, contiguous(ctx, indices).view((indices.numel,), (1,)))
        how = Combination("mean" if scale_grad_by_freq else "sum", include_self=False)
        rows = as_matrix(ctx, grad, grad.ndim - 1)
        skipped = padding_idx if padding_idx >= 0 else None
        combine_in_order(ctx, selection, rows, how, skipped, checks=not ctx.conditions.on_cpu)  # As ATen.
    if indices.numel <= _FEW_INDICES and not scale_grad_by_freq:
        ctx.why_slower = "PyTorch needs no sort for so few indices"
    return table


def _embedding_bag(
    ctx: Context,
    weight: TensorSpec,
    indices: TensorSpec,
    offsets: TensorSpec,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: TensorSpec | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
    *,
    forward_only: bool = False,
) -> tuple[TensorSpec, ...]:
    """The pooled rows, then for ATen's backward each entry's bag, each bag's size and each maximum's row."""
    _check_bags(ctx, weight, indices, offsets, mode, per_sample_weights)
    bags, entries, width = offsets.numel - include_last_offset, indices.numel, weight.shape[1]
    require(bags > 0 or not (bags or entries), "there is no bag")
    dtype = torch.promote_types(indices.dtype, offsets.dtype)
    on_cpu, name = ctx.conditions.on_cpu, _MODES[mode]
    cpu_sum = on_cpu and name == "sum"
    # ATen's quickest CPU kernel alone heeds the last offset, and leaves the entries' bags to the backward.
    adjacent = weight.strides[1] == 1 and (per_sample_weights is None or per_sample_weights.strides == (1,))
    cpu_quick_sum = cpu_sum and adjacent and weight.dtype != torch.float64 and padding_idx < 0
    offsets = contiguous(ctx, offsets)

    out = ctx.empty((bags, width), weight.dtype)
    entry_bags = _bag_of_each_entry(ctx, weight, indices, offsets.narrow(0, 0, bags), dtype)
    size_count = bags if on_cpu and not (cpu_sum and forward_only) else offsets.numel
    sizes = zeros(ctx, (size_count,), dtype) if cpu_sum or size_count > bags else ctx.empty((bags,), dtype)
    winners = ctx.empty((bags, width) if name == "max" else (size_count if on_cpu else 0,), dtype)

    tile = run_tile(bags, weight, ctx.target, usually_long=True)
    ctx.launch(
        kernels.pool_bags,
        tile.programs,
        checks_indices=True,
        **strided("table", weight, "row", "col"),
        indices=contiguous(ctx, indices),
        offsets=offsets,
        weights=per_sample_weights and contiguous(ctx, per_sample_weights),
        out=out,
        sizes=None if cpu_sum else sizes,
        winners=winners if name == "max" else None,
        bags=bags,
        bounds=offsets.numel if cpu_quick_sum else bags,
        entries=entries,
        table_rows=weight.shape[0],
        width=width,
        padding=padding_idx if padding_idx >= 0 else None,
        MODE=name,
        NO_WINNER=0 if on_cpu else -1,
        ACCUMULATOR=triton_dtype(math_dtype(weight.dtype)),
        INDEX=ctx.index_type(weight, indices, out),
        **tile.constants,
    )
    if on_cpu and name != "max":
        copy(ctx, sizes, winners)
    return out, ctx.empty((0,), dtype) if cpu_quick_sum else entry_bags, sizes, winners


def _bag_of_each_entry(
    ctx: Context, weight: TensorSpec, indices: TensorSpec, starts: TensorSpec, dtype: torch.dtype
) -> TensorSpec:
    out = ctx.empty(indices.shape, dtype)
    search = Addresses(starts, (0,)), starts.numel, starts.numel.bit_length()
    operands = Position((1,)), indices, weight.shape[0], *search, Inside()
    map_elements(ctx, kernels.bag_of, [out], *operands, cost=4, checks_indices=True)
    return out


def _check_bags(
    ctx: Context,
    weight: TensorSpec,
    indices: TensorSpec,
    offsets: TensorSpec,
    mode: int,
    per_sample_weights: TensorSpec | None,
) -> None:
    ctx.require_dtypes(ALL_FLOATS, weight)
    require_index(indices)
    require_index(offsets)
    require(weight.ndim == 2 and weight.shape[1], "the weight is not a matrix with columns")
    require(indices.ndim == offsets.ndim == 1, "the indices or the offsets are not a vector")
    require(0 <= mode < len(_MODES), "the mode is unknown")
    if per_sample_weights is not None:
        matches = per_sample_weights.shape == indices.shape and per_sample_weights.dtype == weight.dtype
        require(
            matches and _MODES[mode] == "sum", "per_sample_weights needs a sum, and a weight for each index"
        )


declare("embedding_bag", aten=("_embedding_bag",), heavy=False, cases=workloads.embedding_bag)(_embedding_bag)
declare(
    "embedding_bag_forward_only",
    aten=("_embedding_bag_forward_only",),
    heavy=False,
    cases=workloads.embedding_bag,
)(functools.wraps(_embedding_bag)(functools.partial(_embedding_bag, forward_only=True)))
