import torch

from flag_gems.ops.norm import cases, kernels, reference
from flag_gems.ops.norm.rows import choose_variant, extent, matrix_arguments, sum_columns
from flag_gems.ops.tile.sizes import FLOATS, ceil_div
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import ScalarSpec, TensorSpec


@declare(
    "rms_norm",
    aten=("rms_norm",),
    aliases=("_fused_rms_norm*",),
    runtime_scalars=("eps",),
    reference=reference.rms_norm,
    cases=cases.rms_norm,
    backward_arguments=lambda results, x, residual, weight, dims, *_: (
        (results[0], results[1], results[1] or x, weight, results[2], dims, weight is not None)
    ),
    may_do_less=True,
)
def rms_norm(
    ctx: Context,
    x: TensorSpec,
    residual: TensorSpec | None,
    weight: TensorSpec | None,
    dims: int,
    eps: ScalarSpec,
    round_first: bool,
) -> tuple[TensorSpec, TensorSpec | None, TensorSpec]:
    """Normalises the last `dims` dimensions of x, or of x + residual; returns that, the sum, and rstd.

    `round_first` rounds to x's dtype before the weight and promotes with it, as transformers' Llama does.
    """
    _check(ctx, x, residual, weight, dims)
    y = ctx.empty(x.shape, reference.output_dtype(x.dtype, weight.dtype if weight else None, round_first))
    total = None if residual is None else ctx.empty(x.shape, x.dtype)
    # PyTorch has one kernel only for the plain norm, with a weight of x's dtype.
    mixed = weight is not None and weight.dtype != x.dtype
    ctx.class_suffix = " residual" * (residual is not None) + " rounded" * round_first + " mixed" * mixed
    ctx.does_less = bool(ctx.class_suffix)
    return y, total, _normalise(ctx, x, residual, weight, y, total, dims, eps, round_first)


@declare(
    "fused_add_rms_norm",
    runtime_scalars=("eps",),
    writes=("x", "residual"),
    reference=reference.fused_add_rms_norm,
    cases=cases.fused_add_rms_norm,
)
def fused_add_rms_norm(
    ctx: Context, x: TensorSpec, residual: TensorSpec, weight: TensorSpec | None, dims: int, eps: ScalarSpec
) -> tuple[TensorSpec, TensorSpec]:
    """In place: residual becomes x + residual, and x its norm."""
    _check(ctx, x, residual, weight, dims)
    ctx.require_writable(x, residual, weight)
    ctx.require_writable(residual, weight)
    require(all(t.as_matrix(x.ndim - dims) for t in (x, residual)), "rows cannot be written in place")
    _normalise(ctx, x, residual, weight, x, residual, dims, eps, round_first=False)
    return x, residual


@declare("rms_norm_backward", reference=reference.rms_norm_backward, cases=cases.rms_norm_backward)
def rms_norm_backward(
    ctx: Context,
    grad: TensorSpec,
    grad_total: TensorSpec | None,
    x: TensorSpec,
    weight: TensorSpec | None,
    rstd: TensorSpec,
    dims: int,
    needs_weight: bool,
) -> tuple[TensorSpec, TensorSpec | None]:
    """Gradients of what was normalised, `x`, and of the weight. `grad_total` reached `x` directly."""
    _check(ctx, x, grad_total, weight, dims)
    ctx.require_dtypes(FLOATS, grad)
    rows, width = extent(x, dims)
    require(grad.shape == x.shape, "the gradient has another shape")
    require((rstd.shape, rstd.dtype) == ((rows,), torch.float32), "rstd is not the forward pass's")
    require(rows <= 1 or rstd.strides == (1,), "rstd is not the forward pass's")
    grad_x = ctx.empty(x.shape, x.dtype)
    grad_weight = ctx.empty(weight.shape, weight.dtype) if weight and needs_weight else None

    mixed = weight is not None and weight.dtype != x.dtype
    ctx.class_suffix = " residual" * (grad_total is not None) + " mixed" * mixed
    shared = matrix_arguments(ctx, dims, grad=grad, grad_total=grad_total, x=x, weight=weight)
    variant = choose_variant(ctx, rows, width, shared, backward=True)
    blocks = ceil_div(width, variant.block)
    shares = ceil_div(ctx.target.processors * variant.programs_per_processor, blocks)
    shares = min(shares, ceil_div(rows, variant.rows))
    projection = ctx.empty((rows,), torch.float32) if blocks > 1 else None
    partials = ctx.empty((shares, width), torch.float32) if grad_weight else None
    index = ctx.index_type(grad, grad_total, x, weight, grad_x)
    shared |= {"rows": rows, "width": width, "projection": projection, "BLOCK": variant.block, "INDEX": index}
    if projection:
        ctx.launch(kernels.rms_norm_projection, rows, warps=variant.warps, **shared)
    ctx.launch(
        kernels.rms_norm_backward,
        shares * blocks,
        warps=variant.warps,
        **shared,
        rstd=rstd,
        grad_x=grad_x,
        partials=partials,
        shares=shares,
        STAGES=variant.stages,
        ROWS=variant.rows,
    )
    if partials and grad_weight:
        sum_columns(ctx, partials, grad_weight)
    return grad_x, grad_weight


def _check(
    ctx: Context, x: TensorSpec, addend: TensorSpec | None, weight: TensorSpec | None, dims: int
) -> None:
    ctx.require_dtypes(FLOATS, x, weight)
    require(1 <= dims <= x.ndim, "normalized_shape does not match the input")
    require(weight is None or weight.shape == x.shape[-dims:], "the weight does not match the input")
    require(
        addend is None or (addend.shape, addend.dtype) == (x.shape, x.dtype), "the residual differs from x"
    )
    rows, width = extent(x, dims)
    require(width > 0, "rows are empty")
    require(max(rows, width) < INT32_LIMIT, "a dimension is too long")


def _normalise(
    ctx: Context,
    x: TensorSpec,
    residual: TensorSpec | None,
    weight: TensorSpec | None,
    y: TensorSpec,
    total: TensorSpec | None,
    dims: int,
    eps: ScalarSpec,
    round_first: bool,
) -> TensorSpec:
    rows, width = extent(x, dims)
    rstd = ctx.empty((rows,), torch.float32)
    matrices = matrix_arguments(ctx, dims, x=x, residual=residual, weight=weight, y=y, total=total)
    variant = choose_variant(ctx, rows, width, matrices, backward=False)
    ctx.launch(
        kernels.rms_norm,
        ceil_div(rows, variant.rows),
        warps=variant.warps,
        **matrices,
        rstd=rstd,
        eps=ctx.scalar(eps),
        rows=rows,
        width=width,
        ROWS=variant.rows,
        BLOCK=variant.block,
        LOOPED=width > variant.block,
        ROUND_FIRST=round_first,
        INDEX=ctx.index_type(x, residual, weight, y),
    )
    return rstd
