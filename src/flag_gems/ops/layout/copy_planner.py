"""Copies, casts, fills and ranges."""

import math
from collections.abc import Sequence

import torch

from flag_gems.ops.layout import cases, kernels
from flag_gems.ops.layout.formats import channels_last_order, preserved_strides
from flag_gems.ops.mapping.operands import Addresses, As, Inside, Position
from flag_gems.ops.mapping.planner import copy, fill, map_elements
from flag_gems.ops.tile.dims import wrap_dims
from flag_gems.ops.tile.dtypes import math_dtype
from flag_gems.ops.tile.sizes import ALL_DTYPES, NUMERIC
from flag_gems.runtime.context import Context
from flag_gems.runtime.overlap import same_elements
from flag_gems.runtime.plan import Transfer, require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.scalars import Scalar, fits
from flag_gems.runtime.specs import TensorSpec, dense_strides

_CHANNELS_LAST_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


@declare("copy_", aten=("copy_",), heavy=False, runtime_scalars=("source",), writes=("x",), cases=cases.copy)
def copy_(ctx: Context, x: TensorSpec, source: TensorSpec | Scalar, non_blocking: bool = False) -> TensorSpec:
    if not isinstance(source, TensorSpec):
        ctx.require_writable(x)
        return _fill(ctx, x, source)
    ctx.require_dtypes(ALL_DTYPES, x, source)
    require(source.broadcasts_to(x.shape), "shapes do not broadcast")
    if same_elements(x, source):
        return x
    ctx.require_writable(x, source)
    return copy(ctx, source, x)


@declare("to_copy", aten=("_to_copy",), heavy=False, cases=cases.to_copy)
def to_copy(
    ctx: Context,
    x: TensorSpec,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> TensorSpec:
    if pin_memory or device not in (None, ctx.conditions.device):
        raise Transfer("a copy to another device")
    if not isinstance(x, TensorSpec):
        raise Transfer("one of PyTorch's own kernels is converting a number")
    require(layout in (None, torch.strided), "not a dense tensor")
    ctx.require_dtypes(ALL_DTYPES, x, dtype)
    if memory_format in _CHANNELS_LAST_RANKS:
        require(x.ndim == _CHANNELS_LAST_RANKS[memory_format], "the memory format needs another rank")
        strides = dense_strides(x.shape, channels_last_order(x.ndim))
    else:
        strides = dense_strides(x.shape) if memory_format == torch.contiguous_format else preserved_strides(x)
    return copy(ctx, x, ctx.empty_strided(x.shape, strides, dtype or x.dtype))


@declare(
    "fill_",
    aten=("fill_.Scalar", "fill_.Tensor", "zero_"),
    heavy=False,
    runtime_scalars=("value",),
    writes=("x",),
    cases=cases.fill,
)
def fill_(ctx: Context, x: TensorSpec, value: TensorSpec | Scalar = 0) -> TensorSpec:
    """x may overlap itself: every write is the same."""
    if not isinstance(value, TensorSpec):
        return _fill(ctx, x, value)
    ctx.require_dtypes(ALL_DTYPES, x, value)
    require(not value.ndim, "the value is not 0-dim")
    if value.storage is not None:  # `x.fill_(x[0])`
        value = copy(ctx, value, ctx.empty((), value.dtype))
    return copy(ctx, value, x)


def _fill(ctx: Context, x: TensorSpec, value: Scalar) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, x)
    require(fits(value, x.dtype), "a number overflows the dtype")
    return fill(ctx, x, value)


@declare("arange", aten=("arange.start_out",), heavy=False, writes=("out",), cases=cases.arange)
def arange(
    ctx: Context, start: int | float, end: int | float, step: int | float = 1, *, out: TensorSpec
) -> TensorSpec:
    ctx.require_dtypes(NUMERIC, out)
    dtype = math_dtype(out.dtype) if out.dtype.is_floating_point else torch.int64
    require(
        all(math.isfinite(x) and fits(x, dtype) for x in (start, end, step)), "a number overflows the dtype"
    )
    exact = out.dtype == torch.int64
    # PyTorch's versions differ in how they count those.
    require(not exact or all(x == int(x) for x in (start, end, step)), "an int64 range has fractional bounds")
    require(step and (end == start or (end > start) == (step > 0)), "the step does not lead to the end")
    require((end - start) / step < 2**53, "the range is too long")
    count = -((int(start) - int(end)) // int(step)) if exact else math.ceil((end - start) / step)
    out = ctx.output(out, [count], out.dtype)
    ctx.require_writable(out)
    map_elements(ctx, kernels.arange, [out], Position((1,)), As(start, dtype), As(step, dtype))
    return out


@declare("flip", aten=("flip",), heavy=False, cases=cases.flip)
def flip(ctx: Context, x: TensorSpec, dims: Sequence[int]) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, x)
    flipped = wrap_dims(dims, x.ndim)
    steps = tuple(-stride if dim in flipped else stride for dim, stride in enumerate(x.strides))
    last = sum((1 - size) * step for size, step in zip(x.shape, steps, strict=True) if step < 0)
    out = ctx.empty_strided(x.shape, preserved_strides(x), x.dtype)
    map_elements(ctx, kernels.fetch, [out], Addresses(x, steps, last), Inside())
    return out


@declare("tril", aten=("tril", "tril.out", "tril_"), heavy=False, cases=cases.triangle)
def tril(ctx: Context, x: TensorSpec, diagonal: int = 0, *, out: TensorSpec | None = None) -> TensorSpec:
    return _band(ctx, x, -math.inf, diagonal, out)


@declare("triu", aten=("triu", "triu.out", "triu_"), heavy=False, cases=cases.triangle)
def triu(ctx: Context, x: TensorSpec, diagonal: int = 0, *, out: TensorSpec | None = None) -> TensorSpec:
    return _band(ctx, x, diagonal, math.inf, out)


def _band(ctx: Context, x: TensorSpec, least: float, most: float, out: TensorSpec | None) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, x)
    require(x.ndim >= 2, "there is no matrix")
    out = ctx.output(out, x.shape, x.dtype)
    ctx.require_writable(out, None if same_elements(x, out) else x)
    bounds = (As(min(max(bound, -x.shape[-2]), x.shape[-1]), torch.int64) for bound in (least, most))
    map_elements(ctx, kernels.band, [out], x, Position((0,) * (x.ndim - 2) + (-1, 1)), *bounds)
    return out
