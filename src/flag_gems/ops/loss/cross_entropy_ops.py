"""Cross-entropy fused with its softmax."""

import typing
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.loss import kernels, workloads
from flag_gems.ops.loss.ops import add_up, flattened, require_reduction
from flag_gems.ops.loss.reductions import MEAN, NONE, SUM
from flag_gems.ops.reduce.ops import sum_into
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.declaration import Gradient, Named, declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import ALIGNMENT, Scalar, TensorSpec, equals
from flag_gems.templates import gemm_kernels
from flag_gems.templates.gemm import Epilogue, Variation, multiply
from flag_gems.templates.mapping import As, contiguous, map_elements
from flag_gems.templates.rows import Rows, rows_along
from flag_gems.templates.sizes import ALL_FLOATS, FLOATS, INTEGERS, ceil_div, math_dtype

# The fused losses in PyTorch: the fallback, and the source of higher derivatives.

# Before 2.10, `addmm` could not add a half-precision matmul to fp32.
CUBLAS_ADDS_TO_FP32 = torch.version.cuda is not None and torch.__version__ >= "2.10"


def class_dim(rank: int) -> int:
    return min(rank - 1, 1)


def capped_logits(x: Tensor, softcap: float, scale: float) -> Tensor:
    z = x.to(math_dtype(x.dtype)) * scale
    return softcap * torch.tanh(z / softcap) if softcap else z


def _rows(x: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """x as (rows, classes) with zeros in the rows that do not count, the targets, and which rows count."""
    labels = target.flatten().long()
    matrix = x.movedim(class_dim(x.ndim), -1).reshape(labels.shape[0], x.shape[class_dim(x.ndim)])
    counted = labels != ignore_index
    return torch.where(counted[:, None], matrix, 0), labels, counted


def _weights(z: Tensor, weight: Tensor | None) -> Tensor:
    return z.new_ones(z.shape[1]) if weight is None else weight.to(z.dtype)


def cross_entropy_reference(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    widen: bool,
    ignore_index: int,
    smoothing: float,
    softcap: float,
    z_loss: float,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    matrix, labels, counted = _rows(x, target, ignore_index)
    z = capped_logits(matrix, softcap, scale)
    weights, log_p, lse = _weights(z, weight), z.log_softmax(1), z.logsumexp(1)
    terms = F.nll_loss(log_p, labels, ignore_index=ignore_index, reduction="none")
    factors = weights[labels * counted] * counted
    terms = terms * factors
    if smoothing:
        terms = (1 - smoothing) * terms - smoothing * (log_p * weights).mean(1) * counted
    if z_loss:
        terms = terms + z_loss * factors * lse.square()
    total_weight = None if reduction == NONE else factors.sum()
    if total_weight is None:
        loss = terms.view(target.shape)
    elif reduction == MEAN:
        # Masked again, so that the gradient of 0 / 0 reaches no row.
        loss = torch.where(counted, terms, 0).sum() / total_weight
    else:
        loss = terms.sum()
    lse_rest = (z - lse[:, None]).logsumexp(1).detach()
    return loss if widen else loss.to(x.dtype), lse * counted, total_weight, lse_rest * counted


def cross_entropy_backward_reference(
    grad: Tensor | None,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    lse: Tensor,
    total_weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    softcap: float,
    z_loss: float,
    scale: float,
    lse_rest: Tensor | None = None,
) -> Tensor:
    """It takes the softmax afresh, so it has no use for `lse_rest`."""
    matrix, labels, counted = _rows(x, target, ignore_index)
    z = capped_logits(matrix, softcap, scale)
    weights, classes = _weights(z, weight), z.shape[1]
    factors = weights[labels * counted][:, None]
    of_softmax = factors * (1 - smoothing + 2 * z_loss * lse[:, None]) + smoothing * weights.mean()
    is_target = torch.arange(classes, device=x.device) == labels[:, None]
    result = of_softmax * z.softmax(1) - (1 - smoothing) * factors * is_target
    result = result - smoothing * weights / classes
    if softcap:
        result = result * (1 - (z / softcap).square())
    upstream = z.new_ones(()) if grad is None else grad.flatten().to(z.dtype)
    upstream = upstream if total_weight is None else upstream / total_weight
    result = result * scale * torch.where(counted, upstream, 0)[:, None]
    return result.view(*target.shape, classes).movedim(-1, class_dim(x.ndim)).to(x.dtype)


def cross_entropy_in_place_reference(
    x: Tensor, grad: Tensor | None, target: Tensor, weight: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor | None]:
    options = options[:5]  # It has no use for `log_sums`.
    loss, lse, total_weight, _ = cross_entropy_reference(x, target, weight, SUM, True, *options)
    x.copy_(cross_entropy_backward_reference(grad, x, target, weight, lse, None, *options))
    return loss, total_weight


def accumulate_product_reference(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    if a.dtype != total.dtype and a.is_cuda and CUBLAS_ADDS_TO_FP32:
        torch.addmm(total, a, b, beta=int(not first), out_dtype=total.dtype, out=total)
    elif a.dtype == torch.bfloat16 and a.is_cuda:
        # Widened operands would leave the matrix units idle. In fp16 this result could overflow.
        (total.copy_ if first else total.add_)(a @ b)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=int(not first))


def scale_gradient_reference(sums: Tensor, grad: Tensor, total_weight: Tensor | None, like: Tensor) -> Tensor:
    factor = grad if total_weight is None else grad / total_weight
    return torch.where(sums == 0, 0, sums.to(factor.dtype) * factor).to(like.dtype)


# Cross-entropy fused with its softmax, and the steps that fuse it with the linear layer before it.

_SCALARS = ("smoothing", "softcap", "z_loss", "scale")


def _save(call: Any, loss: Tensor, lse: Tensor, total_weight: Tensor | None, lse_rest: Tensor) -> Named:
    inputs = {"x": call.x, "target": call.target, "weight": call.weight}
    divisor = total_weight if call.reduction == MEAN else None
    return inputs | {"lse": lse, "total_weight": divisor, "lse_rest": lse_rest}


def options_of(saved: Any) -> tuple[Any, ...]:
    """How the arguments of every fused loss end."""
    return saved.ignore_index, saved.smoothing, saved.softcap, saved.z_loss, saved.scale


def _gradients(saved: Any, needs: Any, grad: Tensor) -> Named:
    inputs, options, lse = (saved.x, saved.target, saved.weight), options_of(saved), saved.lse
    if torch.is_grad_enabled():  # A second derivative needs lse as a function of x.
        _, lse, _, _ = cross_entropy_reference(*inputs, NONE, True, *options)
    return {"x": cross_entropy_backward_op(grad, *inputs, lse, saved.total_weight, *options, saved.lse_rest)}


@declare(
    "cross_entropy",
    runtime_scalars=_SCALARS,
    reference=cross_entropy_reference,
    cases=workloads.cross_entropy,
    gradient=Gradient(_save, _gradients),
)
def cross_entropy_op(
    ctx: Context,
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None,
    reduction: int,
    widen: bool,
    ignore_index: int,
    smoothing: Scalar,
    softcap: Scalar,
    z_loss: Scalar,
    scale: Scalar,
) -> tuple[TensorSpec, TensorSpec, TensorSpec | None, TensorSpec]:
    """The loss, in fp32 at least with `widen`; each row's log-sum-exp; the sum of the rows' weights; and what
    rounding took from the log-sum-exp. A `softcap` of 0 is none.
    """
    shared = _arguments(ctx, x, target, weight, ignore_index, smoothing, softcap, z_loss, scale)
    require_reduction(reduction)
    loss = ctx.empty(target.shape if reduction == NONE else (), math_dtype(x.dtype) if widen else x.dtype)
    rows = rows_along(ctx, class_dim(x.ndim), held=1, x=x) if x.numel else None
    return loss, *_forward(ctx, rows, shared, loss, reduction)


@declare(
    "cross_entropy_backward",
    runtime_scalars=_SCALARS,
    reference=cross_entropy_backward_reference,
    cases=workloads.cross_entropy_backward,
    custom_op=True,
)
def cross_entropy_backward_op(
    ctx: Context,
    grad: TensorSpec,
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None,
    lse: TensorSpec,
    total_weight: TensorSpec | None,
    ignore_index: int,
    smoothing: Scalar,
    softcap: Scalar,
    z_loss: Scalar,
    scale: Scalar,
    lse_rest: TensorSpec | None = None,
) -> TensorSpec:
    """The gradient of x. Only a mean passes its `total_weight`."""
    shared = _arguments(ctx, x, target, weight, ignore_index, smoothing, softcap, z_loss, scale)
    real = math_dtype(x.dtype)
    for saved in filter(None, (lse, lse_rest)):
        fits = (saved.shape, saved.dtype, saved.contiguous) == ((target.numel,), real, True)
        require(fits, "lse is not the forward's")
    require(
        not total_weight or (total_weight.shape, total_weight.dtype) == ((), real),
        "total_weight is not the forward's",
    )
    upstream, grad_x = _per_row(ctx, grad, target), ctx.empty(x.shape, x.dtype)
    if x.numel:
        rows = rows_along(ctx, class_dim(x.ndim), held=2, x=x, grad_x=grad_x)
        _plan_gradient(ctx, rows, shared, upstream, lse, lse_rest, total_weight)
    return grad_x


@declare(
    "cross_entropy_in_place",
    runtime_scalars=_SCALARS,
    writes=("x",),
    reference=cross_entropy_in_place_reference,
    cases=workloads.cross_entropy_in_place,
    custom_op=True,
)
def cross_entropy_in_place_op(
    ctx: Context,
    x: TensorSpec,
    grad: TensorSpec | None,
    target: TensorSpec,
    weight: TensorSpec | None,
    ignore_index: int,
    smoothing: Scalar,
    softcap: Scalar,
    z_loss: Scalar,
    scale: Scalar,
    log_sums: TensorSpec | None = None,
) -> tuple[TensorSpec, TensorSpec]:
    """The sums of the rows' losses and weights. Each row of x becomes its gradient, times its `grad`.

    With the `log_sums` that `project_logits` gave for x, it reads x once and not twice.
    """
    shared = _arguments(ctx, x, target, weight, ignore_index, smoothing, softcap, z_loss, scale)
    require(x.ndim == 2, "the logits are not a matrix")
    ctx.require_writable(x, grad, target, weight)
    if log_sums:
        is_plain = all(shared[name] is None for name in ("smoothing", "softcap", "scale"))
        require(is_plain and log_sums.shape == (2, x.shape[0]) and log_sums.contiguous, "log_sums do not fit")
    loss = ctx.empty((), math_dtype(x.dtype))
    rows = rows_along(ctx, 1, held=2, x=x, grad_x=x) if x.numel else None
    lse, total_weight, lse_rest = _forward(ctx, rows, shared, loss, SUM, log_sums)
    if rows:
        _plan_gradient(ctx, rows, shared, grad and _per_row(ctx, grad, target), lse, lse_rest, None)
    return loss, typing.cast(TensorSpec, total_weight)


@declare(
    "accumulate_product",
    writes=("total",),
    reference=accumulate_product_reference,
    cases=workloads.accumulate_product,
    custom_op=True,
)
def accumulate_product_op(ctx: Context, total: TensorSpec, a: TensorSpec, b: TensorSpec, first: bool) -> None:
    """total += a @ b, in fp32 whatever the operands' dtype. The `first` matmul does not read `total`."""
    ctx.require_dtypes(FLOATS, a)
    require((b.dtype, total.dtype) == (a.dtype, torch.float32), "dtypes differ")
    fits = a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0] and total.shape == (a.shape[0], b.shape[1])
    require(fits, "shapes do not multiply")
    ctx.require_writable(total, a, b)
    total = total.unsqueeze(0)
    operands = a.unsqueeze(0), b.unsqueeze(0), total
    if not first and ctx.target.has_warpgroups and a.dtype.itemsize == 2:
        multiply(ctx, *operands, Epilogue(), Variation("added", adds=True))
    else:
        multiply(ctx, *operands, Epilogue() if first else Epilogue(gemm_kernels.scale_and_add, total))


@declare("scale_gradient", reference=scale_gradient_reference, cases=workloads.scale_gradient, custom_op=True)
def scale_gradient_op(
    ctx: Context, sums: TensorSpec, grad: TensorSpec, total_weight: TensorSpec | None, like: TensorSpec
) -> TensorSpec:
    """sums * grad / total_weight, rounded once to the dtype of `like`."""
    ctx.require_dtypes(ALL_FLOATS, sums, grad, total_weight, like)
    require(not grad.ndim and not (total_weight and total_weight.ndim), "a factor is not a scalar")
    out, real = ctx.empty(sums.shape, like.dtype), math_dtype(like.dtype)
    map_elements(ctx, kernels.scaled_sum, [out], *(x and As(x, real) for x in (sums, grad, total_weight)))
    return out


def _arguments(
    ctx: Context,
    x: TensorSpec,
    target: TensorSpec,
    weight: TensorSpec | None,
    ignore_index: int,
    *scalars: Scalar,
) -> dict[str, Any]:
    """Checks the call, and returns what both kernels take of it."""
    ctx.require_dtypes(ALL_FLOATS, x, weight)
    ctx.require_dtypes(INTEGERS, target)
    dim, real = class_dim(x.ndim), math_dtype(x.dtype)
    require(
        x.ndim and target.shape == x.shape[:dim] + x.shape[dim + 1 :], "the target does not match the logits"
    )
    require(x.shape[dim], "there are no classes")
    require(not weight or weight.shape == (x.shape[dim],), "the weight does not match the classes")
    arguments: dict[str, Any] = {
        name: None if equals(value, 1 if name == "scale" else 0) else ctx.number(value, real)
        for name, value in zip(_SCALARS, scalars, strict=True)
    }
    smooths = arguments["smoothing"] is not None
    return arguments | {
        **strided("target", flattened(ctx, target), "row"),
        "weight": weight and contiguous(ctx, weight),
        "weight_sum": sum_into(ctx, weight, (0,), ctx.empty((1,), real)) if weight and smooths else None,
        "ignore_index": ignore_index,
        # Contracted, a scaled logit would round otherwise in each place that reads it.
        "contracts": arguments["scale"] is None,
    }


def _per_row(ctx: Context, grad: TensorSpec, target: TensorSpec) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, grad)
    require(grad.shape in ((), target.shape), "the gradient does not match the loss")
    return flattened(ctx, grad.expand(target.shape))


def _forward(
    ctx: Context,
    rows: Rows | None,
    shared: dict[str, Any],
    loss: TensorSpec,
    reduction: int,
    log_sums: TensorSpec | None = None,
) -> tuple[TensorSpec, TensorSpec | None, TensorSpec]:
    real, programs = math_dtype(loss.dtype), rows.tiles if rows else 0
    lse, lse_rest = (ctx.empty(shared["target"].shape, real) for _ in range(2))
    losses, weights = (loss, None) if reduction == NONE else (ctx.empty((programs,), real) for _ in range(2))
    if rows:
        ctx.launch(
            kernels.cross_entropy,
            programs,
            warps=rows.variant.warps,
            checks_indices=True,
            **shared,
            **rows.arguments,
            losses=losses,
            weights=weights,
            lse=lse,
            lse_rest=lse_rest,
            log_sums=log_sums,
            RUNS=1 if log_sums else _runs(ctx, rows),
        )
    if reduction == NONE:
        return lse, None, lse_rest
    total_weight = ctx.empty((), real)
    add_up(ctx, reduction, losses, loss, weights=weights, total_weight=total_weight)
    return lse, total_weight, lse_rest


def _runs(ctx: Context, rows: Rows) -> int:
    block, x = rows.variant.block, rows.arguments["x"]
    has_threads = ctx.target.has_threads
    streams = has_threads and rows.width > block and rows.arguments["x_col"] == 1
    return max(block * x.dtype.itemsize // ALIGNMENT, 1) if streams else 1


def _plan_gradient(
    ctx: Context,
    rows: Rows,
    shared: dict[str, Any],
    grad: TensorSpec | None,
    lse: TensorSpec,
    lse_rest: TensorSpec | None,
    total_weight: TensorSpec | None,
) -> None:
    ctx.launch(
        kernels.cross_entropy_backward,
        rows.tiles * ceil_div(rows.width, rows.variant.block),
        warps=rows.variant.warps,
        **shared,
        **rows.arguments,
        **strided("grad", grad, "row"),
        lse=lse,
        lse_rest=lse_rest,
        total_weight=total_weight,
    )
