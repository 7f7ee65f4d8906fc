"""Plans a reduction over any dimensions, from an identity, a combine and a finish."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
import triton.language as tl

from flag_gems.backends import Target
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.triton_adapter.source import bind_hooks
from flag_gems.templates import reduction_kernels
from flag_gems.templates.conventions import wrap_dims
from flag_gems.templates.mapping import contiguous_copy, copy
from flag_gems.templates.rows import fit_tile
from flag_gems.templates.sizes import ceil_div, gather_cost, math_dtype, power_of_two, triton_dtype

# Views a tensor as rows, one for each result, whatever dimensions are reduced.


@dataclass(frozen=True)
class Rows:
    """Two dimensions that number the rows, and two that run along each."""

    x: TensorSpec
    """(outer, inner, runs, length). A row has `runs * length` elements."""

    @classmethod
    def of(cls, ctx: Context, x: TensorSpec, kept: Sequence[int], reduced: Sequence[int]) -> "Rows":
        """Rows and their elements are numbered in the order given. Copies what four strides cannot walk."""
        if not x.numel:
            count, length = (math.prod(x.shape[dim] for dim in dims) for dims in (kept, reduced))
            return cls(x.view((count, 1, 1, length), (0, 0, 0, 1)))
        across, along = x.permute(*kept).coalesced(), x.permute(*reduced).coalesced()
        if across.ndim > 2 or along.ndim > 2:
            packed = contiguous_copy(ctx, x.permute(*kept, *reduced))
            return cls(packed.view((across.numel, 1, 1, along.numel), (along.numel, 0, 0, 1)))
        spare = 4 - across.ndim - along.ndim
        return cls(
            x.view(
                (*across.shape, *[1] * spare, *along.shape), (*across.strides, *[0] * spare, *along.strides)
            )
        )

    @property
    def count(self) -> int:
        return self.x.shape[0] * self.x.shape[1]

    @property
    def runs(self) -> int:
        return self.x.shape[2]

    @property
    def length(self) -> int:
        return self.x.shape[3]

    @property
    def across_stride(self) -> int:
        """From one row to the next."""
        return self.x.strides[1 if self.x.shape[1] > 1 else 0]

    @property
    def are_columns(self) -> bool:
        """Whether neighbouring rows lie closer in memory than the neighbours within a row."""
        along = self.x.strides[3]
        return self.count > 1 and along != 1 and 0 < self.across_stride < (along or math.inf)

    @property
    def gathered(self) -> bool:
        """Whether a tile's elements are apart in both directions."""
        return (self.across_stride if self.are_columns else self.x.strides[3]) != 1

    @property
    def arguments(self) -> dict[str, Any]:
        x, inner = self.x, self.x.shape[1]
        outer_stride, inner_stride, run_stride, col_stride = x.strides
        return {
            "x": x,
            "rows": self.count,
            "inner": inner if inner > 1 else None,
            "length": self.length,
            "x_outer": outer_stride,
            "x_inner": inner_stride,
            "x_run": run_stride if self.runs > 1 else None,
            "x_col": col_stride,
        }


# Shares rows out among programs: the tile, and how many ways each row is split.

_RESIDENT = 8
"""Programs of four warps that a multiprocessor needs to keep its memory busy."""
_LEAST_SPAN = 4
"""Steps of each program, below which a split costs more in its second launch than it saves."""
_COLUMN_BYTES = 256
"""Of a tile's contiguous side, when rows are columns: two cache lines."""


@dataclass(frozen=True)
class Tiling:
    rows: int
    block: int
    axis: int
    """The tile's dimension that runs along a row. The other way round, its last one is still contiguous."""
    tiles: int
    steps: int
    """Blocks in a whole row."""
    span: int
    """Blocks for one program."""
    ragged: bool

    @property
    def splits(self) -> int:
        return max(1, ceil_div(self.steps, self.span))

    @property
    def programs(self) -> int:
        return self.tiles * self.splits

    @property
    def arguments(self) -> dict[str, Any]:
        constants = {"ROWS": self.rows, "BLOCK": self.block, "AXIS": self.axis, "RAGGED": self.ragged}
        return {"steps": self.steps, "span": self.span, **constants}


def choose_tiling(rows: Rows, state_bytes: int, target: Target, may_split: bool = True) -> Tiling:
    """`state_bytes` is what a kernel keeps for each lane of its tile."""
    elements = _elements(rows, state_bytes, target)
    busy = target.processors * (_RESIDENT if target.has_threads else 1)
    across = 1
    if rows.are_columns:
        # With columns to spare, each thread takes its own, and none has to exchange anything at the end.
        spare = power_of_two(rows.count // busy // 2, most=max(elements // 4, 1))
        across = power_of_two(rows.count, most=max(_COLUMN_BYTES // rows.x.dtype.itemsize, spare))
    height, block = fit_tile(rows.count, rows.length, elements, across)
    tiles, steps = ceil_div(rows.count, height), rows.runs * ceil_div(rows.length, block)

    splits = max(1, min(busy // tiles, steps // _LEAST_SPAN)) if may_split else 1
    ragged = target.has_threads and rows.count == 1 and rows.length > block and rows.length % 16 != 0
    span = max(1, ceil_div(steps, splits))
    return Tiling(height, block, int(not rows.are_columns), tiles, steps, span, ragged)


def _elements(rows: Rows, state_bytes: int, target: Target) -> int:
    if target.sizes_tiles_per_call:
        return target.max_block
    if target.has_vector_buffer:
        apart = rows.gathered or rows.x.shape[1] > 1 or rows.length < 16
        return target.max_block * 2 // power_of_two(state_bytes) // (gather_cost(target) if apart else 1)
    # Four warps, with up to 48 registers of state a thread. Narrow loads need an address for each element.
    per_thread = min(power_of_two(192 // state_bytes + 1) // 2, 32 if _vectorised(rows) else 16)
    per_thread = min(per_thread, 64 // rows.x.dtype.itemsize)
    return min(4 * target.warp_size * per_thread, target.max_block)


def _vectorised(rows: Rows) -> bool:
    x = rows.x
    steps = (size if stride == 1 else stride for size, stride in zip(x.shape, x.strides, strict=True))
    return x.aligned and not rows.gathered and all(step % 16 == 0 for step in steps)


# Each reduction as an identity and the hooks that it gives the template.

Identity = Callable[[torch.dtype], float]


def lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """What elements are combined in: at least 32 bits. An integer result wraps the same either way."""
    return math_dtype(dtype) if dtype.is_floating_point or dtype == torch.int64 else torch.int32


@dataclass(frozen=True)
class Aux:
    """A second value of state, for which `merge` and `collapse` take the place of `combine`."""

    kind: Literal["position", "element", "mean"]
    accompany: str
    merge: str
    collapse: str
    identity: Identity = lambda dtype: 0


@dataclass(frozen=True)
class Reduction:
    """Its hooks are functions of `reduction_kernels`, by name, or else `@triton.jit` functions."""

    identity: Identity = lambda dtype: 0
    prepare: Any = "prepare"
    combine: Any = "combine"
    finish: Any = "finish"
    aux: Aux | None = None
    state: Callable[[torch.dtype], torch.dtype] = state_dtype
    bulky: bool = False
    """Whether `prepare` has many temporaries, which take room where tiles are staged in a vector buffer."""

    @property
    def weighted(self) -> bool:
        """Whether merging needs to know how many elements a state stands for."""
        return self.aux is not None and self.aux.kind == "mean"

    @property
    def hooks(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("prepare", "combine", "finish")}
        own |= {name: getattr(self.aux, name) for name in ("accompany", "merge", "collapse") if self.aux}
        return {name: getattr(reduction_kernels, x) if isinstance(x, str) else x for name, x in own.items()}


SUM = Reduction()
MEAN = Reduction(finish="quotient")
PRODUCT = Reduction(lambda dtype: 1, combine="product")

MAX = Reduction(lowest, combine="larger")
MIN = Reduction(highest, combine="smaller")
ANY = Reduction(lambda dtype: 0, "is_nonzero", "larger", state=lambda dtype: torch.int32)
ALL = Reduction(lambda dtype: 1, "is_nonzero", "smaller", state=lambda dtype: torch.int32)

_POSITION = Aux(
    "position",
    "accompany",
    "keep_first_largest",
    "first_largest",
)
ARGMAX = Reduction(lowest, aux=_POSITION)
ARGMIN = Reduction(lowest, "in_reversed_order", finish="reversed_order", aux=_POSITION)
RANGE = Reduction(
    highest,
    aux=Aux(
        "element",
        "itself",
        "widen_range",
        "whole_range",
        lowest,
    ),
)

VARIANCE = Reduction(
    prepare="no_spread",
    finish="quotient",
    aux=Aux("mean", "itself", "pool_moments", "pooled_moments"),
)

COUNT = Reduction(prepare="is_nonzero", state=lambda dtype: torch.int64)

NORMS: dict[float, Reduction] = {
    0: Reduction(prepare="is_nonzero"),
    1: Reduction(prepare="magnitude"),
    2: Reduction(prepare="square", finish="square_root"),
    math.inf: Reduction(prepare="magnitude", combine="larger"),
    -math.inf: Reduction(highest, "magnitude", "smaller"),
}
ANY_NORM = Reduction(prepare="power", finish="root", bulky=True)


# Plans the template's one or two launches for a reduction.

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
    unfinished = replace(reduction, finish="finish")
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
    state_bytes *= 2 if reduction.bulky and ctx.target.has_vector_buffer else 1
    source, tiling = State(rows.x), choose_tiling(rows, state_bytes, ctx.target)
    if tiling.splits > 1:
        source = partial_states(ctx, reduction, rows, tiling, dtype, parameter)
        assert source.value
        reduction, dtype = replace(reduction, prepare="prepare"), state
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
        bind_hooks(reduction_kernels.reduce, **reduction.hooks),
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
