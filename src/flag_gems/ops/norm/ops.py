"""RMSNorm and LayerNorm, alone and fused with the residual add before them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.backends import active_backend
from flag_gems.ops.norm import launches, reference, workloads
from flag_gems.ops.norm.channels import Pair, parameter_dtype
from flag_gems.ops.norm.launches import Norm, extent
from flag_gems.runtime.calls import fall_back, leave_to_pytorch
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.declaration import Gradient, Named, declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Adapter
from flag_gems.runtime.specs import Scalar, ScalarSpec, TensorSpec
from flag_gems.runtime.torch_adapter import suggest_memory_format
from flag_gems.runtime.tracing import is_autocasting, is_symbolic, needs_grad
from flag_gems.templates.sizes import (
    ALL_FLOATS,
    FLOATS,
    math_dtype,
)

_DEFAULT_EPS = torch.finfo(torch.float32).eps
_DOUBLES = (torch.float64, torch.complex128)


def _normalised_dims(x: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None) -> int:
    """How many dimensions are normalised, or 0 if the shapes disagree."""
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    dims = len(shape)
    return dims if (weight is None or weight.shape == shape) and tuple(x.shape)[-dims:] == shape else 0


def default_eps(eps: float | None, x: Tensor) -> float:
    if eps is not None:
        return float(eps)
    return torch.finfo(x.dtype).eps if x.dtype in _DOUBLES else _DEFAULT_EPS


def attempt_rms_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weighs_speed: bool = False,
) -> Tensor | None:
    """ATen's `rms_norm`, or None when PyTorch must compute it."""
    dims = 0 if x.is_nested else _normalised_dims(x, normalized_shape, weight)
    if not dims:
        leave_to_pytorch(rms_norm_op, "normalized_shape does not match the input and the weight")
        return None
    if weighs_speed and is_symbolic(x) and active_backend().needs_evidence:
        # Tables compare us with ATen's kernel, not with the compiler's.
        fall_back(rms_norm_op, "the compiler fuses it", by_policy=True)
        return None
    if x.dtype.itemsize == 2 and needs_grad((x, weight)) and not _pytorch_saves_input(x, weight):
        x = x.clone()  # We save it, and the script may overwrite it.
    results = rms_norm_op.attempt(
        x, None, weight, dims, default_eps(eps, x), False, weighs_speed=weighs_speed
    )
    if results is None:
        return None
    if x.ndim >= 4 and x.stride(-1) != 1:  # PyTorch keeps a channels-last layout.
        return results[0].contiguous(memory_format=suggest_memory_format(x))
    return results[0]


def _pytorch_saves_input(x: Tensor, weight: Tensor | None) -> bool:
    """Its fused kernel does. Where it composes the norm, it saves a copy in fp32."""
    is_fused = x.is_cuda and hasattr(torch.ops.aten, "_fused_rms_norm_backward")
    return is_fused and (weight is None or weight.dtype == x.dtype)


def _save(call: Any, y: Tensor, total: Tensor | None, rstd: Tensor) -> Named:
    return {"x": call.x if total is None else total, "weight": call.weight, "rstd": rstd}


def _gradients(saved: Any, needs: Any, grad: Tensor | None, grad_total: Tensor | None) -> Named:
    x, rstd, grad_x, grad_weight = saved.x, saved.rstd, grad_total, None
    if grad is not None:
        if torch.is_grad_enabled():  # A second derivative needs rstd as a function of x.
            *_, rstd = reference.rms_norm(x, None, None, saved.dims, saved.eps, False)
        grad_x, grad_weight = rms_norm_backward_op(
            grad, grad_total, x, saved.weight, rstd, saved.dims, needs.weight
        )
    return {"x": grad_x, "residual": grad_x if needs.residual else None, "weight": grad_weight}


@declare(
    "rms_norm",
    aten=("rms_norm",),
    aliases=("_fused_rms_norm*",),
    runtime_scalars=("eps",),
    reference=reference.rms_norm,
    cases=workloads.rms_norm,
    adapter=Adapter({"rms_norm": attempt_rms_norm}),
    gradient=Gradient(_save, _gradients),
    backward_arguments=lambda call, y, total, rstd: (
        (y, total, total or call.x, call.weight, rstd, call.dims, call.weight is not None)
    ),
    may_do_less=True,
)
def rms_norm_op(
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
    norm = _rms_norm(ctx, x, dims, weight)
    launches.forward(ctx, norm, residual, y, total, eps, round_first)
    return y, total, norm.rstd


@declare(
    "fused_add_rms_norm",
    runtime_scalars=("eps",),
    writes=("x", "residual"),
    reference=reference.fused_add_rms_norm,
    cases=workloads.fused_add_rms_norm,
)
def fused_add_rms_norm_op(
    ctx: Context, x: TensorSpec, residual: TensorSpec, weight: TensorSpec | None, dims: int, eps: ScalarSpec
) -> tuple[TensorSpec, TensorSpec]:
    """In place: residual becomes x + residual, and x its norm."""
    _check(ctx, x, residual, weight, dims)
    ctx.require_writable(x, residual, weight)
    ctx.require_writable(residual, weight)
    require(all(t.as_matrix(x.ndim - dims) for t in (x, residual)), "rows cannot be written in place")
    launches.forward(ctx, _rms_norm(ctx, x, dims, weight), residual, x, residual, eps)
    return x, residual


@declare(
    "rms_norm_backward",
    reference=reference.rms_norm_backward,
    cases=workloads.rms_norm_backward,
    custom_op=True,
)
def rms_norm_backward_op(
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
    rows, _ = extent(x, dims)
    require(grad.shape == x.shape, "the gradient has another shape")
    require((rstd.shape, rstd.dtype) == ((rows,), torch.float32), "rstd is not the forward pass's")
    require(rows <= 1 or rstd.strides == (1,), "rstd is not the forward pass's")
    mixed = weight is not None and weight.dtype != x.dtype
    ctx.class_suffix = " residual" * (grad_total is not None) + " mixed" * mixed
    norm = Norm(x, dims, weight, rstd)
    grad_x, grad_weight, _ = launches.backward(ctx, norm, grad, grad_total, (True, needs_weight, False))
    return grad_x, grad_weight


def _rms_norm(ctx: Context, x: TensorSpec, dims: int, weight: TensorSpec | None) -> Norm:
    return Norm(x, dims, weight, ctx.empty(extent(x, dims)[:1], torch.float32))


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


Gradients = tuple[TensorSpec | None, TensorSpec | None, TensorSpec | None]


@declare(
    "native_layer_norm", aten=("native_layer_norm",), runtime_scalars=("eps",), cases=workloads.layer_norm
)
def layer_norm(
    ctx: Context,
    x: TensorSpec,
    normalized_shape: Sequence[int],
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    eps: Scalar,
) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    dims, on_cpu = len(normalized_shape), ctx.conditions.on_cpu
    _check_layer(ctx, x, normalized_shape, None, weight, bias)
    dtype = parameter_dtype(ctx, x, weight, bias, may_be_wider=on_cpu)
    y = ctx.empty(x.shape, x.dtype)
    return y, *_forward(
        ctx, x, None, weight, bias, y, None, dims, eps, dtype if on_cpu else math_dtype(dtype)
    )


@declare(
    "native_layer_norm_backward", aten=("native_layer_norm_backward",), cases=workloads.layer_norm_backward
)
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
    _check_layer(ctx, x, normalized_shape, None, weight, bias)
    parameter_dtype(ctx, x, weight, bias, may_be_wider=ctx.conditions.on_cpu)
    require(grad.dtype == x.dtype, "the gradient differs from the input")
    return _layer_backward(
        ctx, Norm(x, len(normalized_shape), weight, rstd, mean, bias), grad, None, output_mask
    )


def _save_sum(call: Any, y: Tensor, total: Tensor | None, mean: Tensor, rstd: Tensor) -> Named:
    total = call.x + call.residual if total is None else total
    return {"total": total, "weight": call.weight, "bias": call.bias, "mean": mean, "rstd": rstd}


def _skip_gradients(saved: Any, needs: Any, grad: Tensor | None, grad_total: Tensor | None) -> Named:
    if grad is None:
        return {"x": grad_total, "residual": grad_total}
    mean, rstd = saved.mean, saved.rstd
    if torch.is_grad_enabled():  # A second derivative needs the statistics as functions of the sum.
        mean, rstd = reference.statistics(saved.total, saved.dims, saved.eps)
    wanted = [needs.x or needs.residual, needs.weight, needs.bias]
    x, weight, bias = skip_layer_norm_backward_op(
        grad, grad_total, saved.total, saved.weight, saved.bias, mean, rstd, saved.dims, wanted
    )
    return {"x": x, "residual": x, "weight": weight, "bias": bias}


@declare(
    "skip_layer_norm",
    runtime_scalars=("eps",),
    reference=reference.skip_layer_norm,
    cases=workloads.skip_layer_norm,
    gradient=Gradient(_save_sum, _skip_gradients),
)
def skip_layer_norm_op(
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
    _check_layer(ctx, x, x.shape[-dims:], residual, weight, bias)
    dtype = torch.promote_types(x.dtype, residual.dtype)
    y = ctx.empty(x.shape, math_dtype(dtype) if widen else dtype)
    total = ctx.empty(x.shape, dtype) if keep_total else None
    return y, total, *_forward(ctx, x, residual, weight, bias, y, total, dims, eps, math_dtype(dtype))


@declare(
    "skip_layer_norm_backward",
    reference=reference.skip_layer_norm_backward,
    cases=workloads.skip_layer_norm_backward,
    custom_op=True,
)
def skip_layer_norm_backward_op(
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
    _check_layer(ctx, total, total.shape[-dims:], grad_total, weight, bias)
    return _layer_backward(ctx, Norm(total, dims, weight, rstd, mean, bias), grad, grad_total, output_mask)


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
    mean, rstd = (ctx.empty(x.shape[:-dims] + (1,) * dims, saved_dtype) for _ in range(2))
    launches.forward(ctx, Norm(x, dims, weight, rstd, mean, bias), residual, y, total, eps)
    return mean, rstd


def _layer_backward(
    ctx: Context, norm: Norm, grad: TensorSpec, grad_total: TensorSpec | None, output_mask: Sequence[bool]
) -> Gradients:
    x, (rows, _) = norm.x, extent(norm.x, norm.dims)
    dtypes = (x.dtype, math_dtype(x.dtype))
    require(grad.shape == x.shape and grad.dtype in dtypes, "the gradient differs from the input")
    require(
        all(s and s.numel == rows and s.dtype in dtypes for s in (norm.mean, norm.rstd)),
        "the statistics do not fit",
    )
    wanted = zip((x, norm.weight, norm.bias), output_mask, strict=True)
    require(all(like for like, needed in wanted if needed), "a gradient is wanted for a missing parameter")
    return launches.backward(ctx, norm, grad, grad_total, output_mask)


def _check_layer(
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


def _require_dims(x: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None) -> int:
    if dims := _normalised_dims(x, normalized_shape, weight):
        return dims
    raise RuntimeError(
        f"normalized_shape is {normalized_shape}, but x has shape {tuple(x.shape)} and the weight "
        f"{None if weight is None else tuple(weight.shape)}; it must end x's shape and equal the weight's"
    )


@rms_norm_op.public
def rms_norm(
    x: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None, eps: float | None = 1e-5
) -> Tensor:
    """x / sqrt(mean(x * x) + eps) * weight, over the last dimensions."""
    return rms_norm_forward(x, normalized_shape, weight, eps)[0]


@rms_norm_op.public
def rms_norm_forward(
    x: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None, eps: float | None = 1e-5
) -> tuple[Tensor, Tensor]:
    """`rms_norm`, and a vector of 1 / sqrt(mean(x * x) + eps) for `rms_norm_backward`."""
    dims = _require_dims(x, normalized_shape, weight)
    y, _, inv_rms = rms_norm_op(x, None, weight, dims, default_eps(eps, x), False)
    return y, inv_rms


@rms_norm_backward_op.public
def rms_norm_backward(
    dy: Tensor,
    x: Tensor,
    inv_rms: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None,
    eps: float | None = 1e-5,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of x and the weight, which have none of their own. `inv_rms` already holds `eps`."""
    dims = _require_dims(x, normalized_shape, weight)
    if dy.shape != x.shape or inv_rms.numel() != math.prod(x.shape[:-dims]):
        raise ValueError(
            f"dy must have x's shape, {tuple(x.shape)}, and inv_rms a value for each row; "
            f"found {tuple(dy.shape)} and {tuple(inv_rms.shape)}"
        )
    with torch.no_grad():
        return rms_norm_backward_op(dy, None, x, weight, inv_rms.reshape(-1), dims, weight is not None)


@fused_add_rms_norm_op.public
def fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None,
    eps: float | None = 1e-5,
) -> tuple[Tensor, Tensor]:
    """In place: `residual` becomes x + residual, and `x` the RMSNorm of that. Returns (x, residual)."""
    args = (x, residual, weight, _require_dims(x, normalized_shape, weight), default_eps(eps, x))
    if fused_add_rms_norm_op.attempt_in_place((x, residual), *args):
        return x, residual
    y, total, _ = rms_norm_op(*args, False)
    residual.copy_(total)
    return x.copy_(y), residual


@skip_layer_norm_op.public
def skip_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
) -> Tensor:
    """`F.layer_norm(x + residual, ...)`. Neither input is changed."""
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if residual.shape != x.shape:
        x, residual = torch.broadcast_tensors(x, residual)
    shapes = [tuple(parameter.shape) for parameter in (weight, bias) if parameter is not None]
    if not shape or any(found != shape for found in (tuple(x.shape)[-len(shape) :], *shapes)):
        raise RuntimeError(
            f"normalized_shape is {normalized_shape}, but x has shape {tuple(x.shape)} and the parameters "
            f"{shapes}; it must end x's shape and equal theirs"
        )
    # Autocast runs layer_norm in fp32 on accelerators, and leaves it alone on the CPU.
    widen = is_autocasting(x) and not x.is_cpu
    tensors = (x, residual, weight, bias)
    return skip_layer_norm_op(*tensors, len(shape), float(eps), widen, needs_grad(tensors))[0]
