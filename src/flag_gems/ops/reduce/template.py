"""Plans the template's one or two launches for a reduction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import triton.language as tl

from flag_gems.ops.mapping.planner import copy
from flag_gems.ops.reduce import kernels
from flag_gems.ops.reduce.reductions import Reduction
from flag_gems.ops.reduce.rows import Rows
from flag_gems.ops.reduce.tiles import Tiling, choose_tiling
from flag_gems.ops.tile.dims import wrap_dims
from flag_gems.ops.tile.dtypes import triton_dtype
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.triton_adapter.hooks import bind_hooks

Dims = Sequence[int] | int | None


class State(NamedTuple):
    """Dense tensors for a reduction's results, or for its partial ones."""

    value: TensorSpec | None
    aux: TensorSpec | None = None
    weight: TensorSpec | None = None
    """How many elements each stands for."""


def reduced_dims(x: TensorSpec, dim: Dims) -> tuple[int, ...]:
    """None, and an empty list too, mean all of them."""
    require(x.ndim <= 64, "there are more than 64 dimensions")
    dims = wrap_dims([dim] if isinstance(dim, int) else dim or (), x.ndim)
    return dims if dims and x.ndim else tuple(range(x.ndim))


def new_result(
    ctx: Context, x: TensorSpec, dims: Sequence[int], keepdim: bool, dtype: torch.dtype
) -> TensorSpec:
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape) if keepdim or dim not in dims]
    return ctx.empty(shape, dtype)


def reduce_into(
    ctx: Context,
    reduction: Reduction,
    x: TensorSpec,
    dims: Sequence[int],
    out: TensorSpec | None,
    out_aux: TensorSpec | None = None,
    *,
    dtype: torch.dtype | None = None,
    parameter: float | None = None,
) -> None:
    """Reduces x, converted to `dtype`, over `dims`. The outputs may have kept or dropped those dimensions."""
    kept = [dim for dim in x.order if dim not in dims]
    positional = reduction.aux is not None and reduction.aux.kind == "position"
    rows = Rows.of(ctx, x, kept, sorted(dims) if positional else [dim for dim in x.order if dim in dims])
    if not rows.count:
        return
    # Rows are numbered in x's memory order, so an output in another order goes through a buffer.
    outs = [given and _in_order(given, kept, x.ndim) for given in (out, out_aux)]
    dense = [own if own is None or own.contiguous else ctx.empty(own.shape, own.dtype) for own in outs]
    _reduce_rows(ctx, reduction, rows, State(*dense), dtype or x.dtype, parameter)
    for written, wanted in zip(dense, outs, strict=True):
        if written and wanted and written is not wanted:
            copy(ctx, written, wanted)


def partial_states(
    ctx: Context,
    reduction: Reduction,
    rows: Rows,
    tiling: Tiling,
    dtype: torch.dtype,
    parameter: float | None = None,
) -> State:
    """Each split's unfinished state, as (splits, rows)."""
    shape, state = (tiling.splits, rows.count), reduction.state(dtype)
    aux = _aux_dtype(ctx, reduction, rows, state)
    partials = State(
        ctx.empty(shape, state),
        ctx.empty(shape, aux) if aux else None,
        ctx.empty(shape, state) if reduction.weighted else None,
    )
    unfinished = replace(reduction, finish=kernels.finish)
    _launch(ctx, unfinished, rows, State(rows.x), partials, tiling, dtype, aux, parameter)
    return partials


def _in_order(out: TensorSpec, kept: Sequence[int], rank: int) -> TensorSpec:
    return out.permute(*(kept if out.ndim == rank else map(sorted(kept).index, kept)))


def _reduce_rows(
    ctx: Context, reduction: Reduction, rows: Rows, outs: State, dtype: torch.dtype, parameter: float | None
) -> None:
    state = reduction.state(dtype)
    aux = _aux_dtype(ctx, reduction, rows, state)
    state_bytes = state.itemsize * (1 + reduction.weighted) + (aux.itemsize if aux else 0)
    state_bytes *= 2 if reduction.bulky and ctx.target.tiles == "cube" else 1
    source, tiling = State(rows.x), choose_tiling(rows, state_bytes, ctx.target)
    if tiling.splits > 1:
        source = partial_states(ctx, reduction, rows, tiling, dtype, parameter)
        assert source.value
        reduction, dtype = replace(reduction, prepare=kernels.prepare), state
        rows = Rows.of(ctx, source.value, kept=[1], reduced=[0])
        tiling = choose_tiling(rows, state_bytes, ctx.target, may_split=False)
    _launch(ctx, reduction, rows, source, outs, tiling, dtype, aux, parameter)


def _index_type(ctx: Context, rows: Rows) -> tl.dtype:
    """A broadcast tensor has more positions than offsets."""
    return tl.int64 if max(rows.x.numel, rows.count) >= INT32_LIMIT else ctx.index_type(rows.x)


def _aux_dtype(ctx: Context, reduction: Reduction, rows: Rows, state: torch.dtype) -> torch.dtype | None:
    if reduction.aux is None:
        return None
    if reduction.aux.kind == "position":
        return torch.int64 if _index_type(ctx, rows) == tl.int64 else torch.int32
    return state


def _launch(
    ctx: Context,
    reduction: Reduction,
    rows: Rows,
    source: State,
    outs: State,
    tiling: Tiling,
    dtype: torch.dtype,
    aux: torch.dtype | None,
    parameter: float | None,
) -> None:
    state = reduction.state(dtype)
    ctx.launch(
        bind_hooks(kernels.reduce, **reduction.hooks),
        tiling.programs,
        **rows.arguments,
        **tiling.arguments,
        x_aux=source.aux,
        x_count=source.weight,
        out=outs.value,
        out_aux=outs.aux,
        out_count=outs.weight,
        parameter=None if parameter is None else ctx.number(parameter, state),
        IDENTITY=reduction.identity(state),
        AUX_IDENTITY=reduction.aux.identity(aux) if reduction.aux and aux else None,
        DTYPE=triton_dtype(dtype),
        STATE=triton_dtype(state),
        AUX=aux and triton_dtype(aux),
        WEIGHTED=reduction.weighted,
        INDEX=_index_type(ctx, rows),
    )
