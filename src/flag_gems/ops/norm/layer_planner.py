from collections.abc import Sequence

import torch

from flag_gems.ops.layout.planner import contiguous
from flag_gems.ops.mapping.operands import As
from flag_gems.ops.mapping.planner import fill, map_elements
from flag_gems.ops.norm import layer_cases as cases
from flag_gems.ops.norm import layer_kernels as kernels
from flag_gems.ops.norm import layer_reference as reference
from flag_gems.ops.norm.channels import Channels, OptionalPair, Pair
from flag_gems.ops.norm.parameters import parameter_dtype
from flag_gems.ops.norm.rows import choose_variant, extent, matrix_arguments, sum_columns
from flag_gems.ops.tile.dtypes import math_dtype, triton_dtype
from flag_gems.ops.tile.sizes import ALL_FLOATS, ceil_div
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.scalars import Scalar
from flag_gems.runtime.specs import TensorSpec

Gradients = tuple[TensorSpec | None, TensorSpec | None, TensorSpec | None]


@declare("native_layer_norm", aten=("native_layer_norm",), runtime_scalars=("eps",), cases=cases.layer_norm)
def layer_norm(
    ctx: Context,
    x: TensorSpec,
    normalized_shape: Sequence[int],
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    eps: Scalar,
) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    dims, on_cpu = len(normalized_shape), ctx.conditions.on_cpu
    _check(ctx, x, normalized_shape, None, weight, bias)
    dtype = parameter_dtype(ctx, x, weight, bias, may_be_wider=on_cpu)
    y = ctx.empty(x.shape, x.dtype)
    return y, *_forward(
        ctx, x, None, weight, bias, y, None, dims, eps, dtype if on_cpu else math_dtype(dtype)
    )


@declare("native_layer_norm_backward", aten=("native_layer_norm_backward",), cases=cases.layer_norm_backward)
def layer_norm_backward(
    ctx: Context,
    grad: TensorSpec,
    x: TensorSpec,
    normalized_shape: Sequence[int],
    mean: TensorSpec,
    rstd: TensorSpec,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    output_mask: Sequence[bool],
) -> Gradients:
    _check(ctx, x, normalized_shape, None, weight, bias)
    parameter_dtype(ctx, x, weight, bias, may_be_wider=ctx.conditions.on_cpu)
    require(grad.dtype == x.dtype, "the gradient differs from the input")
    return _backward(ctx, grad, None, x, weight, bias, (mean, rstd), len(normalized_shape), output_mask)


@declare(
    "skip_layer_norm",
    runtime_scalars=("eps",),
    reference=reference.skip_layer_norm,
    cases=cases.skip_layer_norm,
)
def skip_layer_norm(
    ctx: Context,
    x: TensorSpec,
    residual: TensorSpec,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    dims: int,
    eps: Scalar,
    widen: bool,
    keep_total: bool,
) -> tuple[TensorSpec, TensorSpec | None, TensorSpec, TensorSpec]:
    """Normalises the last `dims` dimensions of x + residual; returns that, the sum, its mean and its rstd.

    The norm has the sum's dtype, or with `widen` fp32 at least.
    """
    _check(ctx, x, x.shape[-dims:], residual, weight, bias)
    dtype = torch.promote_types(x.dtype, residual.dtype)
    y = ctx.empty(x.shape, math_dtype(dtype) if widen else dtype)
    total = ctx.empty(x.shape, dtype) if keep_total else None
    return y, total, *_forward(ctx, x, residual, weight, bias, y, total, dims, eps, math_dtype(dtype))


@declare(
    "skip_layer_norm_backward",
    reference=reference.skip_layer_norm_backward,
    cases=cases.skip_layer_norm_backward,
)
def skip_layer_norm_backward(
    ctx: Context,
    grad: TensorSpec,
    grad_total: TensorSpec | None,
    total: TensorSpec,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    mean: TensorSpec,
    rstd: TensorSpec,
    dims: int,
    output_mask: Sequence[bool],
) -> Gradients:
    """Gradients of the sum, the weight and the bias. `grad_total` reached the sum directly."""
    _check(ctx, total, total.shape[-dims:], grad_total, weight, bias)
    return _backward(ctx, grad, grad_total, total, weight, bias, (mean, rstd), dims, output_mask)


def _check(
    ctx: Context,
    x: TensorSpec,
    shape: Sequence[int],
    addend: TensorSpec | None,
    *parameters: TensorSpec | None,
) -> None:
    ctx.require_dtypes(ALL_FLOATS, x, addend, *parameters)
    shape = tuple(shape)
    require(shape and x.shape[-len(shape) :] == shape, "normalized_shape does not match the input")
    require(all(p.shape == shape for p in parameters if p), "a parameter does not match the input")
    require(not addend or addend.shape == x.shape, "the residual has another shape")
    require(max(extent(x, len(shape))) < INT32_LIMIT, "a dimension is too long")


def _forward(
    ctx: Context,
    x: TensorSpec,
    residual: TensorSpec | None,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    y: TensorSpec,
    total: TensorSpec | None,
    dims: int,
    eps: Scalar,
    saved_dtype: torch.dtype,
) -> Pair:
    dtype = torch.promote_types(x.dtype, (residual or x).dtype)
    (rows, width), real = extent(x, dims), math_dtype(dtype)
    mean, rstd = (ctx.empty(x.shape[:-dims] + (1,) * dims, saved_dtype) for _ in range(2))
    if not x.numel:
        return fill(ctx, mean, 0.0), fill(ctx, rstd, torch.nan)

    matrices = matrix_arguments(ctx, dims, x=x, residual=residual, weight=weight, bias=bias)
    variant = choose_variant(ctx, rows, width, matrices, backward=False, cost=real.itemsize // 4)
    looped = width > variant.block
    if looped and residual:
        total = total or ctx.empty(x.shape, dtype)
        map_elements(ctx, kernels.added, [total], As(x, real), As(residual, real))
        matrices |= matrix_arguments(ctx, dims, x=total, residual=None)
    if looped and rows < ctx.target.processors:
        statistics = Channels(ctx, 1, x=matrices["x"].unsqueeze(0)).moments((mean, rstd), eps)
        per_row = [values.view((rows, 1), (1, 0)) for values in statistics]
        tile, *affine = (matrices[name] and As(matrices[name], real) for name in ("x", "weight", "bias"))
        map_elements(ctx, kernels.normalised, [y.view((rows, width), (width, 1))], tile, *per_row, *affine)
        return mean, rstd
    ctx.launch(
        kernels.layer_norm,
        ceil_div(rows, variant.rows),
        warps=variant.warps,
        **matrices,
        y=y,
        total=total,
        mean=mean,
        rstd=rstd,
        eps=ctx.number(eps, real),
        rows=rows,
        width=width,
        ROWS=variant.rows,
        BLOCK=variant.block,
        LOOPED=looped,
        SUM=triton_dtype(dtype),
        REAL=triton_dtype(real),
        INDEX=ctx.index_type(x, residual, weight, bias, y),
    )
    return mean, rstd


def _backward(
    ctx: Context,
    grad: TensorSpec,
    grad_total: TensorSpec | None,
    x: TensorSpec,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    saved: Pair,
    dims: int,
    output_mask: Sequence[bool],
) -> Gradients:
    (rows, width), real = extent(x, dims), math_dtype(x.dtype)
    require(grad.shape == x.shape and grad.dtype in (x.dtype, real), "the gradient differs from the input")
    require(all(s.numel == rows and s.dtype in (x.dtype, real) for s in saved), "the statistics do not fit")
    wanted = list(zip((x, weight, bias), output_mask, strict=True))
    require(all(like for like, needed in wanted if needed), "a gradient is wanted for a missing parameter")
    grad_x, grad_weight, grad_bias = (
        ctx.empty(like.shape, like.dtype) if like and needed else None for like, needed in wanted
    )
    if not x.numel or not any(output_mask):
        return grad_x, grad_weight and fill(ctx, grad_weight, 0), grad_bias and fill(ctx, grad_bias, 0)

    mean, rstd = (contiguous(ctx, values) for values in saved)
    matrices = matrix_arguments(ctx, dims, grad=grad, grad_total=grad_total, x=x, weight=weight)
    variant = choose_variant(ctx, rows, width, matrices, backward=True, cost=real.itemsize // 4)
    blocks = ceil_div(width, variant.block)
    shares = ceil_div(ctx.target.processors * variant.programs_per_processor, blocks)
    shares = min(shares, ceil_div(rows, variant.rows))
    corrections: OptionalPair = (None, None)
    if blocks > 1 and grad_x:
        wide = Channels(ctx, 1, x=matrices["x"].unsqueeze(0), grad=matrices["grad"].unsqueeze(0))
        corrections = wide.corrections(wide.products((mean, rstd), column_weight=weight))
    partials = [out and ctx.empty((shares, width), real) for out in (grad_weight, grad_bias)]
    ctx.launch(
        kernels.layer_norm_backward,
        shares * blocks,
        warps=variant.warps,
        **matrices,
        mean=mean,
        rstd=rstd,
        shifts=corrections[0],
        slopes=corrections[1],
        grad_x=grad_x,
        weight_partials=partials[0],
        bias_partials=partials[1],
        rows=rows,
        width=width,
        shares=shares,
        ROWS=variant.rows,
        BLOCK=variant.block,
        STAGES=variant.stages,
        REAL=triton_dtype(real),
        INDEX=ctx.index_type(grad, grad_total, x, weight, TensorSpec.dense(x.shape, x.dtype)),
    )
    for shared, out in zip(partials, (grad_weight, grad_bias), strict=True):
        if shared and out:
            sum_columns(ctx, shared, out)
    return grad_x, grad_weight, grad_bias
