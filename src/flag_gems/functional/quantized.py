"""Quantising, products of 8-bit matrices, and linear layers made of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from flag_gems.functional.gemm import mm
from flag_gems.functional.library import Gradient, needs_grad
from flag_gems.functional.programmable_gemm import as_rows
from flag_gems.functional.strict import StrictOp
from flag_gems.functional.tracing import autocast
from flag_gems.ops.quantized import planner, product_planner
from flag_gems.ops.quantized.formats import LARGEST, SCALINGS, scale_order

_quantize = StrictOp(
    planner.quantize,
    "(Tensor x, ScalarType dtype, str scaling) -> (Tensor, Tensor)",
    orders=lambda x, dtype, scaling: [None, scale_order(scaling)],
)
_quantized_mm = StrictOp(
    product_planner.quantized_mm,
    "(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, ScalarType out_dtype,"
    " bool use_fast_accum) -> Tensor",
)


def quantize(
    x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, scaling: str = "row"
) -> tuple[Tensor, Tensor]:
    """(q, scale), such that q times its scales is near the matrix x. Neither has a gradient."""
    if x.ndim != 2:
        raise ValueError(f"x must be a matrix; found shape {tuple(x.shape)}")
    if dtype not in LARGEST:
        raise ValueError(f"dtype is {dtype}; it must be one of {tuple(LARGEST)}")
    if scaling not in SCALINGS:
        raise ValueError(f"scaling is {scaling!r}; it must be one of {SCALINGS}")
    return _quantize(x.detach(), dtype, scaling)


def quantized_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    use_fast_accum: bool = False,
) -> Tensor:
    """(a * scale_a) @ (b * scale_b) + bias, for two FP8 matrices or two of INT8."""
    if needs_grad((a, b, scale_a, scale_b, bias)):
        raise RuntimeError("quantized_mm has no gradient, and an input requires one. fp8_linear trains.")
    return _quantized_mm(a, b, scale_a, scale_b, bias, out_dtype, use_fast_accum)


RECIPES = {"tensor": ("tensor", "tensor"), "row": ("row", "row"), "block": ("group", "block")}
"""The scalings of what varies by token, and of the weight."""


def fp8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, scaling: str = "row", use_fast_accum: bool = False
) -> Tensor:
    """`F.linear`, with its three products in FP8: E5M2 for the incoming gradient, E4M3 for the rest."""
    if scaling not in RECIPES:
        raise ValueError(f"scaling is {scaling!r}; it must be one of {tuple(RECIPES)}")
    _check_linear(x, weight)
    x, weight, bias = autocast(x, weight, bias)
    out = _Fp8Linear.apply(as_rows(x), weight, bias, scaling, use_fast_accum)
    return out.view(*x.shape[:-1], weight.shape[0])


def _check_linear(x: Tensor, weight: Tensor) -> None:
    if not x.ndim or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        found = f"{tuple(x.shape)} and {tuple(weight.shape)}"
        raise ValueError(f"x must be (..., inputs) and the weight (outputs, inputs); found {found}")


def _fp8_product(
    left: Tensor,
    right: Tensor,
    left_dtype: torch.dtype,
    scalings: Sequence[str],
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    fast: bool = False,
) -> Tensor:
    """left @ right.T. A scale must not vary within a sum, so each product quantises its operands anew."""
    # Dynamo lets a backward pass ask little of its tensors, so it gets the dispatcher ops with no checks.
    ops, bare = torch.ops.flag_gems, torch.compiler.is_dynamo_compiling()
    narrow, multiply = (ops.quantize, ops.quantized_mm) if bare else (_quantize, _quantized_mm)
    a, scale_a = narrow(left, left_dtype, scalings[0])
    b, scale_b = narrow(right, torch.float8_e4m3fn, scalings[1])
    return multiply(a, b.T, scale_a, scale_b.T, bias, out_dtype, fast)


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, scaling: str, fast: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.scaling = scaling
        return _fp8_product(x, weight, torch.float8_e4m3fn, RECIPES[scaling], x.dtype, bias, fast)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        scalings, wide = RECIPES[ctx.scaling], torch.float8_e5m2
        grad_x = _fp8_product(grad, weight.T, wide, scalings, x.dtype) if needs_x else None
        grad_weight = (
            _fp8_product(grad.T, x.T, wide, scalings[:1] * 2, weight.dtype) if needs_weight else None
        )
        return grad_x, grad_weight, grad.sum(0) if needs_bias else None, None, None


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    weight, scale = ctx.saved_tensors
    needs_x, _, _, needs_bias = ctx.needs_input_grad[:4]
    # The scales now vary along the sum. Scaling the gradient instead could underflow in float16.
    grad_x = mm(grad, (weight * scale.reshape(-1, 1)).to(grad.dtype)) if needs_x else None
    return grad_x, None, None, grad if needs_bias else None


_int8_linear = StrictOp(
    product_planner.int8_linear,
    "(Tensor x, Tensor weight, Tensor scale, Tensor? bias) -> Tensor",
    Gradient(_save, _backward),
)


def int8_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on an INT8 weight with a scale for each row. x and the bias have gradients."""
    _check_linear(x, weight)
    if needs_grad((scale,)):
        raise RuntimeError("int8_linear has no gradient for the scale, which requires one")
    x, bias = autocast(x, bias)
    return _int8_linear(as_rows(x), weight, scale, bias).view(*x.shape[:-1], weight.shape[0])
