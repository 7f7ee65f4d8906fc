"""The launches of RMSNorm and LayerNorm. Both see a tensor as a matrix, and normalise its rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from flag_gems.ops.norm import kernels
from flag_gems.ops.norm.channels import Channels
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import Scalar, TensorSpec
from flag_gems.templates.mapping import As, as_matrix, contiguous, fill, map_elements
from flag_gems.templates.rows import RowProblem, RowVariant, choose_variant
from flag_gems.templates.sizes import ceil_div, math_dtype, power_of_two, triton_dtype


@dataclass(frozen=True)
class Norm:
    """Of the last `dims` dimensions of x. With no `mean` it is RMSNorm."""

    x: TensorSpec
    dims: int
    weight: TensorSpec | None
    rstd: TensorSpec
    mean: TensorSpec | None = None
    bias: TensorSpec | None = None
    fp8: TensorSpec | None = None
    fp8_scales: TensorSpec | None = None
    """If given, they receive the rows of the result, or of x's gradient, in FP8."""


def extent(x: TensorSpec, dims: int) -> tuple[int, int]:
    return math.prod(x.shape[:-dims]), math.prod(x.shape[-dims:])


def forward(
    ctx: Context,
    norm: Norm,
    residual: TensorSpec | None,
    y: TensorSpec,
    total: TensorSpec | None,
    eps: Scalar,
    round_first: bool = False,
) -> None:
    x, dims, mean = norm.x, norm.dims, norm.mean
    dtype = torch.promote_types(x.dtype, (residual or x).dtype)
    (rows, width), real = extent(x, dims), math_dtype(dtype)
    if mean and not x.numel:
        fill(ctx, mean, 0.0)
        fill(ctx, norm.rstd, torch.nan)
        return
    matrices = _matrices(
        ctx, dims, x=x, residual=residual, weight=norm.weight, bias=norm.bias, y=y, total=total
    )
    variant = _choose(ctx, matrices, real, backward=False, centred=mean is not None)
    variant = _with_whole_rows(ctx, variant, width) if norm.fp8 else variant
    looped = width > variant.block
    if mean and looped and residual:
        total = total or ctx.empty(x.shape, dtype)
        map_elements(ctx, kernels.added, [total], As(x, real), As(residual, real))
        matrices |= _matrices(ctx, dims, x=total, residual=None, total=None)
    if mean and looped and rows < ctx.target.processors:
        statistics = Channels(ctx, 1, x=matrices["x"].unsqueeze(0)).moments((mean, norm.rstd), eps)
        per_row = [values.view((rows, 1), (1, 0)) for values in statistics]
        tile, *affine = (matrices[name] and As(matrices[name], real) for name in ("x", "weight", "bias"))
        map_elements(ctx, kernels.normalised, [matrices["y"]], tile, *per_row, *affine)
        return
    ctx.launch(
        kernels.norm,
        ceil_div(rows, variant.rows),
        warps=variant.warps,
        **matrices,
        mean=mean,
        rstd=norm.rstd,
        fp8=norm.fp8,
        fp8_scales=norm.fp8_scales,
        eps=ctx.number(eps, real),
        rows=rows,
        width=width,
        ROWS=variant.rows,
        BLOCK=variant.block,
        LOOPED=looped,
        ROUND_TO=triton_dtype(dtype) if round_first else None,
        SUM=triton_dtype(dtype),
        REAL=triton_dtype(real),
        INDEX=ctx.index_type(x, residual, norm.weight, norm.bias, y),
    )


def backward(
    ctx: Context, norm: Norm, grad: TensorSpec, grad_total: TensorSpec | None, wanted: Sequence[bool]
) -> tuple[Any, Any, Any]:
    """The gradients of x, the weight and the bias, or None for one that is not `wanted`."""
    x, weight = norm.x, norm.weight
    (rows, width), real = extent(x, norm.dims), math_dtype(x.dtype)
    grad_x, grad_weight, grad_bias = (
        ctx.empty(like.shape, like.dtype) if like and needed else None
        for like, needed in zip((x, weight, norm.bias), wanted, strict=True)
    )
    if not x.numel or not any(wanted):
        return grad_x, grad_weight and fill(ctx, grad_weight, 0), grad_bias and fill(ctx, grad_bias, 0)

    mean, rstd = norm.mean and contiguous(ctx, norm.mean), contiguous(ctx, norm.rstd)
    matrices = _matrices(ctx, norm.dims, grad=grad, grad_total=grad_total, x=x, weight=weight)
    variant = _choose(ctx, matrices, real, backward=True, centred=mean is not None)
    variant = _with_whole_rows(ctx, variant, width) if norm.fp8 else variant
    blocks = ceil_div(width, variant.block)
    shares = ceil_div(ctx.target.processors * variant.programs_per_processor, blocks)
    shares = min(shares, ceil_div(rows, variant.rows))
    index = ctx.index_type(grad, grad_total, x, weight, TensorSpec.dense(x.shape, x.dtype))
    shared: dict[str, Any] = matrices | {"warps": variant.warps, "rstd": rstd, "rows": rows, "width": width}
    shared |= {"BLOCK": variant.block, "INDEX": index}
    shifts = slopes = None
    if blocks > 1 and grad_x and mean:
        wide = Channels(ctx, 1, x=matrices["x"].unsqueeze(0), grad=matrices["grad"].unsqueeze(0))
        shifts, slopes = wide.corrections(wide.products((mean, rstd), column_weight=weight))
    elif blocks > 1 and grad_x:
        slopes = ctx.empty((rows,), torch.float32)
        ctx.launch(kernels.rms_norm_slopes, rows, **shared, slopes=slopes)
    weight_partials, bias_partials = (
        out and ctx.empty((shares, width), real) for out in (grad_weight, grad_bias)
    )
    is_lean = grad_x and not mean and variant in _whole_rows(ctx, matrices, backward=True)
    ctx.launch(
        kernels.rms_norm_backward_lean if is_lean and not norm.fp8 else kernels.norm_backward,
        shares * blocks,
        **shared,
        mean=mean,
        shifts=shifts,
        slopes=slopes,
        grad_x=grad_x,
        fp8=norm.fp8,
        fp8_scales=norm.fp8_scales,
        weight_partials=weight_partials,
        bias_partials=bias_partials,
        shares=shares,
        ROWS=variant.rows,
        STAGES=variant.stages,
        REAL=triton_dtype(real),
    )
    for partials, out in ((weight_partials, grad_weight), (bias_partials, grad_bias)):
        if partials and out:
            _sum_columns(ctx, partials, out)
    return grad_x, grad_weight, grad_bias


def _matrices(ctx: Context, dims: int, **tensors: TensorSpec | None) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, tensor in tensors.items():
        matrix = None if tensor is None else as_matrix(ctx, tensor, tensor.ndim - dims)
        arguments |= strided(name, matrix, "row", "col")
    return arguments


def _choose(
    ctx: Context, arguments: dict[str, Any], real: torch.dtype, backward: bool, centred: bool = False
) -> RowVariant:
    x = arguments["x"]
    rows, width = x.shape
    gathered = width > 1 and any(each.strides[1] != 1 for each in _tensors(arguments))
    held = (2 if backward else 1) * real.itemsize // 4
    streamed = 3 if backward else 0  # Two gradients and x.
    vectorised = _is_vectorised(arguments)
    problem = RowProblem(
        rows, width, x.dtype.itemsize, vectorised, gathered, held, shrink=2, streamed=streamed
    )
    is_plain = not backward and vectorised and x.dtype.itemsize == 2 and arguments["residual"] is None
    if is_plain and ctx.target.has_warpgroups:
        # For long rows, an H100 ran LayerNorm 11% faster with twice the block, and RMSNorm up to 24% faster
        # with twice the warps.
        problem = replace(problem, shrink=1) if centred else replace(problem, lean_loop=True)
    return choose_variant(ctx, problem, *(() if centred else _whole_rows(ctx, arguments, backward)))


def _tensors(arguments: dict[str, Any]) -> list[TensorSpec]:
    return [value for value in arguments.values() if isinstance(value, TensorSpec)]


def _is_vectorised(arguments: dict[str, Any]) -> bool:
    rows_align = all(x.aligned and x.strides[0] % 16 == 0 and x.strides[1] == 1 for x in _tensors(arguments))
    return rows_align and arguments["x"].shape[1] % 16 == 0


def _whole_rows(ctx: Context, arguments: dict[str, Any], backward: bool) -> list[RowVariant]:
    """RMSNorm reads a row of twice the usual limit once, if one program has a multiprocessor to itself."""
    target, block = ctx.target, power_of_two(arguments["x"].shape[1])
    is_in_reach = block == target.max_block * (1 if backward else 2) and arguments["x"].dtype.itemsize == 2
    if not (is_in_reach and target.has_async_copy and _is_vectorised(arguments)):
        return []
    stage_bytes = block * sum(x.dtype.itemsize for x in _tensors(arguments))
    stages = min(3, 1 + target.shared_memory * 7 // 8 // stage_bytes) if backward else 1
    return [RowVariant(1, block, 1024 // target.warp_size, stages=stages)]


def _with_whole_rows(ctx: Context, variant: RowVariant, width: int) -> RowVariant:
    """A row's scale must be known before any of it is written in FP8."""
    if variant.block >= width:
        return variant
    require(width <= ctx.target.max_block, "a row is too wide to quantise in one pass")
    return RowVariant(1, power_of_two(width), 1024 // ctx.target.warp_size)


def _sum_columns(ctx: Context, partials: TensorSpec, out: TensorSpec) -> None:
    rows, width = partials.shape
    # Narrow blocks, so that even one row of the weight spreads over the chip.
    block = power_of_two(ceil_div(width, ctx.target.processors), 32, ctx.target.max_block // 64)
    ctx.launch(
        kernels.sum_columns,
        ceil_div(width, block),
        warps=8,
        x=partials,
        out=out,
        rows=rows,
        width=width,
        ROWS=max(1, min(ctx.target.max_block // 2, 4096) // block),
        BLOCK=block,
        INDEX=ctx.index_type(partials),
    )
