"""RMSNorm and LayerNorm that write their result, or their input's gradient, in FP8 as well."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.fp8 import workloads
from flag_gems.ops.fp8.rows import attach, empty_rows, rows_reference
from flag_gems.ops.norm import launches, reference
from flag_gems.ops.norm.launches import Norm, extent
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.declaration import Gradient, Named, declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.sizes import FLOATS

Maybe = TensorSpec | None


def _reference(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    round_first: bool,
    dtype: torch.dtype,
    quantizes: bool,
    quantizes_grad: bool,
) -> tuple[Any, ...]:
    total = x if residual is None else x + residual
    mean, rstd = reference.statistics(total, 1, eps) if centred else (None, None)
    if rstd is None:
        rstd = torch.rsqrt(total.float().square().mean(-1, keepdim=True) + eps)
    y = (total if mean is None else total - mean) * rstd
    y = y.to(total.dtype).float() if round_first else y
    y = y if weight is None else y * weight
    y = (y if bias is None else y + bias).to(dtype)
    return y, None if residual is None else total, mean, rstd, *rows_reference(y, quantizes)


def _backward_reference(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    wanted: Sequence[bool],
    quantizes: bool,
) -> tuple[Any, ...]:
    grads: Sequence[Any]
    if mean is None:
        grads = *reference.rms_norm_backward(grad, grad_total, x, weight, rstd, 1, wanted[0]), None
    else:
        mask = (True, *wanted)
        grads = reference.skip_layer_norm_backward(grad, grad_total, x, weight, bias, mean, rstd, 1, mask)
    return *grads, *rows_reference(grads[0], quantizes)


def _save(call: Any, y: Tensor, total: Tensor | None, mean: Tensor | None, rstd: Tensor, *_: Any) -> Named:
    total = call.x if total is None else total
    return {"total": total, "weight": call.weight, "bias": call.bias, "mean": mean, "rstd": rstd}


def _gradients(saved: Any, needs: Any, grad: Tensor | None, grad_total: Tensor | None) -> Named:
    x, weight, bias = grad_total, None, None
    if grad is not None:
        tensors = saved.total, saved.weight, saved.bias, saved.mean, saved.rstd
        x, weight, bias, *rows = fp8_norm_backward_op(
            grad, grad_total, *tensors, [needs.weight, needs.bias], saved.quantizes_grad
        )
        attach(x, *rows)
    return {"x": x, "residual": x if needs.residual else None, "weight": weight, "bias": bias}


@declare(
    "fp8_norm", reference=_reference, cases=workloads.fp8_norm, gradient=Gradient(_save, _gradients, False)
)
def fp8_norm_op(
    ctx: Context,
    x: TensorSpec,
    residual: TensorSpec | None,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    eps: float,
    centred: bool,
    round_first: bool,
    dtype: torch.dtype,
    quantizes: bool,
    quantizes_grad: bool,
) -> tuple[TensorSpec, Maybe, Maybe, TensorSpec, Maybe, Maybe]:
    """The norm of x + residual along the last dimension, in `dtype`; that sum, its mean and its rstd; and the
    norm's FP8 rows and their scales.
    """
    _check(ctx, x, (residual,), (weight, bias))
    ctx.require_dtypes(FLOATS, dtype)
    y = ctx.empty(x.shape, dtype)
    total = residual and ctx.empty(x.shape, torch.promote_types(x.dtype, residual.dtype))
    mean = ctx.empty((*x.shape[:-1], 1), torch.float32) if centred else None
    rstd, rows = ctx.empty((*x.shape[:-1], 1), torch.float32), empty_rows(ctx, *extent(x, 1), quantizes)
    launches.forward(ctx, Norm(x, 1, weight, rstd, mean, bias, *rows), residual, y, total, eps, round_first)
    return y, total, mean, rstd, *rows


@declare(
    "fp8_norm_backward", reference=_backward_reference, cases=workloads.fp8_norm_backward, custom_op=True
)
def fp8_norm_backward_op(
    ctx: Context,
    grad: TensorSpec,
    grad_total: TensorSpec | None,
    x: TensorSpec,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    mean: TensorSpec | None,
    rstd: TensorSpec,
    wanted: Sequence[bool],
    quantizes: bool,
) -> tuple[TensorSpec, Maybe, Maybe, Maybe, Maybe]:
    """The gradients of x and of the weight and the bias that are `wanted`, then the first one's FP8 rows."""
    _check(ctx, x, (grad, grad_total), (weight, bias))
    statistics = ((each.shape, each.dtype) for each in (mean, rstd) if each)
    require({*statistics} == {((*x.shape[:-1], 1), torch.float32)}, "the statistics do not fit")
    rows = empty_rows(ctx, *extent(x, 1), quantizes)
    norm = Norm(x, 1, weight, rstd, mean, bias, *rows)
    return *launches.backward(ctx, norm, grad, grad_total, (True, *wanted)), *rows


def _check(ctx: Context, x: TensorSpec, others: Sequence[Maybe], parameters: Sequence[Maybe]) -> None:
    ctx.require_dtypes(FLOATS, x, *others, *parameters)
    require(x.ndim and x.numel and max(extent(x, 1)) < INT32_LIMIT, "x is empty, or a dimension is too long")
    require(all(each.shape == x.shape for each in others if each), "shapes differ")
    require(all(each.shape == x.shape[-1:] for each in parameters if each), "a parameter does not match x")
