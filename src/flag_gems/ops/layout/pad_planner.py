"""Padding, and the gradients of slices, which are padding with zeros. Each writes its result once."""

import functools
from collections.abc import Sequence

from flag_gems.ops.layout import cases, kernels
from flag_gems.ops.layout.formats import preserved_strides, suggested_order
from flag_gems.ops.mapping.operands import Addresses, As, Constant, Inside, Operand, Position
from flag_gems.ops.mapping.planner import copy, fill, map_elements
from flag_gems.ops.tile.dims import wrap_dim
from flag_gems.ops.tile.sizes import ALL_DTYPES, NUMERIC
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.scalars import Scalar, fits
from flag_gems.runtime.specs import TensorSpec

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
    cases=cases.constant_pad,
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


@declare("slice_backward", aten=("slice_backward",), heavy=False, cases=cases.slice_backward)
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


@declare("select_backward", aten=("select_backward",), heavy=False, cases=cases.select_backward)
def select_backward(ctx: Context, grad: TensorSpec, shape: Sequence[int], dim: int, index: int) -> TensorSpec:
    require(len(shape) == grad.ndim + 1, "the gradient has another shape")
    dim = wrap_dim(dim, len(shape))
    require(-shape[dim] <= index < shape[dim], "the index is out of range")
    index %= shape[dim]
    return slice_backward.planner(ctx, grad.unsqueeze(dim), shape, dim, index, index + 1, 1)


def _declare_border(mode: str, dims: int) -> None:
    name = f"{mode}_pad{dims}d"

    @declare(name, aten=(name, f"{name}.out"), heavy=False, cases=functools.partial(cases.border, dims))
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
