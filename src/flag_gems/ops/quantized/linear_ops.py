"""Linear layers that multiply in 8 bits: their weight formats, and each as a function by itself."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.linear.dense import Dequantized
from flag_gems.ops.linear.formats import Format, as_rows, layer_gradients
from flag_gems.ops.quantized import workloads
from flag_gems.ops.quantized.cublas import attempt_in_cublas
from flag_gems.ops.quantized.matmul_ops import multiply_int8_weight, quantized_mm_op
from flag_gems.ops.quantized.ops import quantize_op
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import Gradient, Named, declare, declare_composed
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tracing import autocast, needs_grad

RECIPES = {"tensor": ("tensor", "tensor"), "row": ("row", "row"), "block": ("group", "block")}
"""The scalings of what varies by token, and of the weight."""
_FINE, _WIDE = torch.float8_e4m3fn, torch.float8_e5m2

Quantized = tuple[Tensor, Tensor]
"""A matrix and its scales."""


@dataclass(frozen=True)
class Fp8(Format):
    """A weight of floats. A scale must not vary within a sum, so each matmul quantises its operands anew."""

    scaling: str
    use_fast_accum: bool

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return fp8_linear(x, weight, bias, self.scaling, self.use_fast_accum)

    def prepare(self, x: Tensor) -> tuple[Tensor, Quantized]:
        return x, self._by_token(as_rows(x), _FINE)

    def forward(self, prepared: tuple[Tensor, Quantized], weight: Tensor, bias: Tensor | None) -> Tensor:
        x, rows = prepared
        y = _multiply(rows, self._of_weight(weight), x.dtype, bias, self.use_fast_accum)
        return y if x.ndim == 2 else y.view(*x.shape[:-1], weight.shape[0])

    def grad_input(self, grad: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
        own = _multiply(self._by_token(grad, _WIDE), self._of_weight(weight.T), grad.dtype)
        return own if total is None else total.add_(own)

    def prepare_for_grad_weight(self, x: Tensor) -> Quantized:
        return self._by_token(x.T, _FINE)

    def grad_weight(self, grad: Tensor, prepared: Quantized, weight: Tensor) -> Tensor:
        return _multiply(self._by_token(grad.T, _WIDE), prepared, weight.dtype)

    def _by_token(self, x: Tensor, dtype: torch.dtype) -> Quantized:
        return quantize_op(x, dtype, RECIPES[self.scaling][0])

    def _of_weight(self, weight: Tensor) -> Quantized:
        return quantize_op(weight, _FINE, RECIPES[self.scaling][1])


def _multiply(
    left: Quantized, right: Quantized, dtype: torch.dtype, bias: Tensor | None = None, fast: bool = False
) -> Tensor:
    """left @ right^T."""
    (a, scale_a), (b, scale_b) = left, right
    args = a, b.T, scale_a, scale_b.T, bias, dtype, fast
    found = attempt_in_cublas(quantized_mm_op, *args)
    return quantized_mm_op(*args) if found is None else found


@dataclass(frozen=True)
class Int8(Dequantized):
    """A frozen weight, with a scale for each output."""

    scale: Tensor

    @classmethod
    def from_bits(cls, scale: Tensor) -> "Int8":
        return cls(scale.view(torch.float32))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return int8_linear(x, weight, self.scale, bias)

    def forward(self, prepared: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return int8_linear(prepared, weight, self.scale, bias)

    def dequantize(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        # The scales now vary along the sum. Scaling the gradient instead could underflow in float16.
        return (weight * self.scale.reshape(-1, 1)).to(dtype)


def _gradients(format: Format, x: Tensor | None, weight: Tensor, needs: Any, grad: Tensor) -> Named:
    found = layer_gradients(format, grad, x, weight, (needs.x, needs.weight, needs.bias))
    return dict(zip(("x", "weight", "bias"), found, strict=True))


@declare_composed(
    "fp8_linear",
    fake=lambda x, weight, *rest: x.new_empty((x.shape[0], weight.shape[0])),
    gradient=Gradient(
        lambda call, result: {"x": call.x, "weight": call.weight},
        lambda saved, needs, grad: _gradients(Fp8(saved.scaling, False), saved.x, saved.weight, needs, grad),
        is_differentiable=False,
    ),
)
def fp8_linear_op(x: Tensor, weight: Tensor, bias: Tensor | None, scaling: str, fast: bool) -> Tensor:
    format = Fp8(scaling, fast)
    return format.forward(format.prepare(x), weight, bias)


def int8_linear_reference(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    out = (x @ weight.to(x.dtype).T) * scale.reshape(-1)
    return (out if bias is None else out + bias).to(x.dtype)


@declare(
    "int8_linear",
    reference=int8_linear_reference,
    cases=workloads.int8_linear,
    gradient=Gradient(
        lambda call, result: {"weight": call.weight, "scale": call.scale},
        lambda saved, needs, grad: _gradients(Int8(saved.scale), None, saved.weight, needs, grad),
    ),
    falls_back=False,
)
def int8_linear_op(
    ctx: Context, x: TensorSpec, weight: TensorSpec, scale: TensorSpec, bias: TensorSpec | None
) -> TensorSpec:
    return multiply_int8_weight(ctx, x, weight, scale, bias)


@quantized_mm_op.public
def fp8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, scaling: str = "row", use_fast_accum: bool = False
) -> Tensor:
    """`F.linear`, with its three matmuls in FP8: E5M2 for the incoming gradient, E4M3 for the rest."""
    if scaling not in RECIPES:
        raise ValueError(f"scaling is {scaling!r}; it must be one of {tuple(RECIPES)}")
    _check_linear(x, weight)
    x, weight, bias = autocast(x, weight, bias)
    out = fp8_linear_op(as_rows(x), weight, bias, scaling, use_fast_accum)
    return out.view(*x.shape[:-1], weight.shape[0])


@int8_linear_op.public
def int8_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on an INT8 weight with a scale for each row. x and the bias have gradients."""
    _check_linear(x, weight)
    if needs_grad((scale,)):
        raise RuntimeError("int8_linear has no gradient for the scale, which requires one")
    x, bias = autocast(x, bias)
    return int8_linear_op(as_rows(x), weight, scale, bias).view(*x.shape[:-1], weight.shape[0])


def _check_linear(x: Tensor, weight: Tensor) -> None:
    if not x.ndim or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        found = f"{tuple(x.shape)} and {tuple(weight.shape)}"
        raise ValueError(f"x must be (..., inputs) and the weight (outputs, inputs); found {found}")
