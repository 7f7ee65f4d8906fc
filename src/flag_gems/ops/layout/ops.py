"""Copies, casts, fills and ranges."""

import functools
import math
from collections.abc import Sequence

import torch

from flag_gems.ops.layout import kernels, workloads
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import Transfer, require
from flag_gems.runtime.specs import Scalar, TensorSpec, dense_strides, fits, same_elements
from flag_gems.templates.conventions import (
    channels_last_order,
    preserved_strides,
    suggested_order,
    wrap_dim,
    wrap_dims,
)
from flag_gems.templates.mapping import (
    Addresses,
    As,
    Constant,
    Inside,
    Operand,
    Position,
    copy,
    fill,
    map_elements,
)
from flag_gems.templates.sizes import ALL_DTYPES, NUMERIC, math_dtype

_CHANNELS_LAST_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


@declare(
    "copy_", aten=("copy_",), heavy=False, runtime_scalars=("source",), writes=("x",), cases=workloads.copy
)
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


@declare("to_copy", aten=("_to_copy",), heavy=False, cases=workloads.to_copy)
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
    cases=workloads.fill,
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


@declare("arange", aten=("arange.start_out",), heavy=False, writes=("out",), cases=workloads.arange)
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


@declare("flip", aten=("flip",), heavy=False, cases=workloads.flip)
def flip(ctx: Context, x: TensorSpec, dims: Sequence[int]) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, x)
    flipped = wrap_dims(dims, x.ndim)
    steps = tuple(-stride if dim in flipped else stride for dim, stride in enumerate(x.strides))
    last = sum((1 - size) * step for size, step in zip(x.shape, steps, strict=True) if step < 0)
    out = ctx.empty_strided(x.shape, preserved_strides(x), x.dtype)
    map_elements(ctx, kernels.fetch, [out], Addresses(x, steps, last), Inside())
    return out


@declare("tril", aten=("tril", "tril.out", "tril_"), heavy=False, cases=workloads.triangle)
def tril(ctx: Context, x: TensorSpec, diagonal: int = 0, *, out: TensorSpec | None = None) -> TensorSpec:
    return _band(ctx, x, -math.inf, diagonal, out)


@declare("triu", aten=("triu", "triu.out", "triu_"), heavy=False, cases=workloads.triangle)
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


# Padding, and the gradients of slices, which are padding with zeros. Each writes its result once.

_MOST_DIMS = 3
"""That one launch can pad."""


def _margins(x: TensorSpec, padding: Sequence[int]) -> list[tuple[int, int]]:
    """(before, after) for each dimension. ATen lists them from the last."""
    require(len(padding) % 2 == 0 and len(padding) <= 2 * x.ndim, "the padding does not match the input")
    pairs = list(zip(padding[::2], padding[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


def _padded_shape(x: TensorSpec, margins: Sequence[tuple[int, int]]) -> list[int]:
    return [size + sum(margin) for size, margin in zip(x.shape, margins, strict=True)]


def _surround(
    ctx: Context, x: TensorSpec, corner: Sequence[int], value: Scalar, out: TensorSpec
) -> TensorSpec:
    """Puts x in `out` at `corner`, and `value` everywhere else."""
    ctx.require_dtypes(ALL_DTYPES, x)
    dims = [dim for dim in range(x.ndim) if x.shape[dim] != out.shape[dim]]
    if len(dims) > _MOST_DIMS or not x.numel:
        offset = sum(start * stride for start, stride in zip(corner, out.strides, strict=True))
        copy(ctx, x, fill(ctx, out, value).view(x.shape, out.strides, offset))
        return out
    ranges: list[Operand] = [None] * (3 * _MOST_DIMS)
    for place, dim in enumerate(dims):
        ranges[3 * place : 3 * place + 3] = (
            Position.along(dim, x.ndim),
            corner[dim],
            corner[dim] + x.shape[dim],
        )
    start = -sum(first * stride for first, stride in zip(corner, x.strides, strict=True))
    map_elements(
        ctx, kernels.padded, [out], Addresses(x, x.strides, start), Inside(), As(value, x.dtype), *ranges
    )
    return out


@declare(
    "constant_pad_nd",
    aten=("constant_pad_nd",),
    heavy=False,
    runtime_scalars=("value",),
    cases=workloads.constant_pad,
)
def constant_pad(ctx: Context, x: TensorSpec, padding: Sequence[int], value: Scalar = 0) -> TensorSpec:
    margins = _margins(x, padding)
    ctx.require_dtypes(ALL_DTYPES, x)
    require(fits(value, x.dtype), "a number overflows the dtype")
    shape, order = _padded_shape(x, margins), suggested_order(x)
    for dim, (before, after) in enumerate(margins):
        kept = x.shape[dim] + min(before, 0) + min(after, 0)
        require(kept >= 0, "the padding removes too much")
        x = x.narrow(dim, max(-before, 0), kept)
    if max(padding, default=0) <= 0:  # ATen clones the slice.
        return copy(ctx, x, ctx.empty_strided(shape, preserved_strides(x), x.dtype))
    out = ctx.empty(shape, x.dtype, order)
    return _surround(ctx, x, [max(before, 0) for before, _ in margins], value, out)


@declare("slice_backward", aten=("slice_backward",), heavy=False, cases=workloads.slice_backward)
def slice_backward(
    ctx: Context, grad: TensorSpec, shape: Sequence[int], dim: int, start: int, end: int, step: int
) -> TensorSpec:
    require(shape and step > 0 and min(shape) >= 0, "there is no such slice")
    dim = wrap_dim(dim, len(shape))
    taken = range(shape[dim])[start:end:step]
    require(grad.shape == (*shape[:dim], len(taken), *shape[dim + 1 :]), "the gradient has another shape")
    out = ctx.empty(shape, grad.dtype)
    if step == 1 or len(taken) <= 1:
        return _surround(ctx, grad, [taken.start * (other == dim) for other in range(out.ndim)], 0, out)
    ctx.require_dtypes(ALL_DTYPES, grad)
    strides = [stride * (step if other == dim else 1) for other, stride in enumerate(out.strides)]
    copy(ctx, grad, fill(ctx, out, 0).view(grad.shape, strides, taken.start * out.strides[dim]))
    return out


@declare("select_backward", aten=("select_backward",), heavy=False, cases=workloads.select_backward)
def select_backward(ctx: Context, grad: TensorSpec, shape: Sequence[int], dim: int, index: int) -> TensorSpec:
    require(len(shape) == grad.ndim + 1, "the gradient has another shape")
    dim = wrap_dim(dim, len(shape))
    require(-shape[dim] <= index < shape[dim], "the index is out of range")
    index %= shape[dim]
    return slice_backward.planner(ctx, grad.unsqueeze(dim), shape, dim, index, index + 1, 1)


def _declare_border(mode: str, dims: int) -> None:
    name = f"{mode}_pad{dims}d"

    @declare(name, aten=(name, f"{name}.out"), heavy=False, cases=functools.partial(workloads.border, dims))
    def border(ctx: Context, x: TensorSpec, padding: Sequence[int]) -> TensorSpec:
        ctx.require_dtypes(NUMERIC, x)
        require(x.ndim - dims in (1, 2) and all(x.shape[-dims - 1 :]), "the input has the wrong shape")
        require(len(padding) == 2 * dims, "the padding does not match the input")
        margins = _margins(x, padding)
        shape, reflect = _padded_shape(x, margins), mode == "reflection"
        require(min(shape[-dims:]) > 0, "the padding removes too much")
        # Only the CPU's kernels keep channels last.
        keeps_format = ctx.conditions.on_cpu and dims > 1 and x.ndim == dims + 2
        out = ctx.empty(shape, x.dtype, suggested_order(x) if keeps_format else None)
        folds: list[Operand] = [None] * (4 * (_MOST_DIMS - dims))
        for dim in range(x.ndim - dims, x.ndim):
            require(not reflect or max(margins[dim]) < x.shape[dim], "the padding is wider than the input")
            folds += [Position.along(dim, x.ndim), margins[dim][0], x.shape[dim] - 1, x.strides[dim]]
        outer = Addresses(x, x.strides[:-dims] + (0,) * dims)
        map_elements(ctx, kernels.bordered, [out], outer, Inside(), Constant(reflect), *folds, cost=2)
        return out


for _mode in ("reflection", "replication"):
    for _dims in (1, 2, 3):
        _declare_border(_mode, _dims)
