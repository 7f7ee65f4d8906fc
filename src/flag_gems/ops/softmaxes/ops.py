"""ATen's softmax and log-softmax, and their gradients."""

from typing import Any

import torch

from flag_gems.ops.softmaxes import kernels, workloads
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.conventions import wrap_dim
from flag_gems.templates.mapping import copy
from flag_gems.templates.rows import Rows, rows_along
from flag_gems.templates.sizes import ALL_DTYPES, ALL_FLOATS, ceil_div, math_dtype, power_of_two


@declare("softmax", aten=("_softmax", "_softmax.out"), cases=workloads.softmax)
def softmax(ctx: Context, x: TensorSpec, dim: int, half_to_float: bool) -> TensorSpec:
    return _forward(ctx, x, dim, _result_dtype(ctx, x, half_to_float), "plain")


@declare("log_softmax", aten=("_log_softmax", "_log_softmax.out"), cases=workloads.log_softmax)
def log_softmax(ctx: Context, x: TensorSpec, dim: int, half_to_float: bool) -> TensorSpec:
    return _forward(ctx, x, dim, _result_dtype(ctx, x, half_to_float), "log")


@declare("safe_softmax", aten=("_safe_softmax",), cases=workloads.safe_softmax)
def safe_softmax(ctx: Context, x: TensorSpec, dim: int, dtype: torch.dtype | None = None) -> TensorSpec:
    """Rows that are all -inf give zeros. PyTorch composes this from four passes."""
    dtype = dtype or x.dtype
    ctx.require_dtypes(ALL_DTYPES, x)
    if dtype not in (x.dtype, math_dtype(x.dtype)):
        ctx.require_dtypes(ALL_FLOATS, dtype)
        require(not x.dtype.is_floating_point or dtype.itemsize > x.dtype.itemsize, "the cast may overflow")
        x = copy(ctx, x, ctx.empty(x.shape, dtype))
    return _forward(ctx, x, dim, dtype, "safe")


@declare(
    "softmax_backward",
    aten=("_softmax_backward_data", "_softmax_backward_data.out"),
    cases=workloads.softmax_backward,
)
def softmax_backward(
    ctx: Context, grad: TensorSpec, y: TensorSpec, dim: int, input_dtype: torch.dtype
) -> TensorSpec:
    return _backward(ctx, grad, y, dim, input_dtype, "plain")


@declare(
    "log_softmax_backward",
    aten=("_log_softmax_backward_data", "_log_softmax_backward_data.out"),
    cases=workloads.log_softmax_backward,
)
def log_softmax_backward(
    ctx: Context, grad: TensorSpec, y: TensorSpec, dim: int, input_dtype: torch.dtype
) -> TensorSpec:
    return _backward(ctx, grad, y, dim, input_dtype, "log")


def _result_dtype(ctx: Context, x: TensorSpec, half_to_float: bool) -> torch.dtype:
    widens = x.dtype == torch.float16 and not ctx.conditions.on_cpu
    require(widens or not half_to_float, "half_to_float is for float16 on an accelerator")
    return torch.float32 if half_to_float else x.dtype


def _forward(ctx: Context, x: TensorSpec, dim: int, dtype: torch.dtype, kind: str) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, x)
    dim = wrap_dim(dim, x.ndim)
    y = ctx.empty(x.shape, dtype)
    if x.numel:
        lone_warp = ctx.target.has_threads and x.dtype != torch.float64
        rows = rows_along(ctx, dim, held=1, rereads=True, lone_warp=lone_warp, x=x)
        _launch(ctx, kernels.softmax_spans, kernels.softmax, rows, ("peaks", "totals"), x, y=y, KIND=kind)
    return y


def _backward(
    ctx: Context, grad: TensorSpec, y: TensorSpec, dim: int, dtype: torch.dtype, kind: str
) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, grad)
    require((grad.shape, grad.dtype) == (y.shape, y.dtype), "the gradient differs from the output")
    narrows = (grad.dtype, dtype) == (torch.float32, torch.float16) and not ctx.conditions.on_cpu
    require(narrows or dtype == grad.dtype, "the gradient has another dtype than the input")
    dim = wrap_dim(dim, y.ndim)
    grad_x = ctx.empty(y.shape, dtype)
    if y.numel:
        held = 1 if _holds_whole_rows(ctx, dim, grad, y) else 2
        rows = rows_along(ctx, dim, held, rereads=True, grad=grad, y=y)
        spans, whole = kernels.softmax_backward_spans, kernels.softmax_backward
        _launch(ctx, spans, whole, rows, ("totals",), y, grad_x=grad_x, KIND=kind)
    return grad_x


def _holds_whole_rows(ctx: Context, dim: int, grad: TensorSpec, y: TensorSpec) -> bool:
    """Two rows of a half type fit where one of fp32 does. At 16K, reading them once won 22% on an H100."""
    if not (ctx.target.has_warpgroups and y.dtype.itemsize == 2 and dim == y.ndim - 1):
        return False
    width = y.shape[dim]
    return (
        width <= ctx.target.max_block
        and width % 16 == 0
        and all(x.contiguous and x.aligned for x in (grad, y))
    )


def _launch(
    ctx: Context,
    spans: Any,
    whole: Any,
    rows: Rows,
    partials: tuple[str, ...],
    x: TensorSpec,
    **arguments: Any,
) -> None:
    """Where programs share a row, `spans` first leaves each one's `partials` for all of them to read."""
    variant = rows.variant
    # One tile must hold all the partial results of its rows.
    span = ceil_div(rows.width, min(variant.splits, variant.block) * variant.block) * variant.block
    splits = ceil_div(rows.width, span)
    arguments |= rows.arguments | {"span": span, "splits": splits, "LOOPED": rows.width > variant.block}
    arguments["SPLITS"] = power_of_two(splits)
    for name in partials:
        arguments[name] = ctx.empty((rows.count, splits), math_dtype(x.dtype)) if splits > 1 else None
    if splits > 1:
        ctx.launch(spans, rows.tiles * splits, warps=variant.warps, **arguments)
    ctx.launch(whole, rows.tiles * splits, warps=variant.warps, **arguments)
