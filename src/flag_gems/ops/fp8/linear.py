"""The weight format of `precision="fp8"`. Parameters keep their dtype, and every operand is in E4M3."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.fp8.rows import E4M3, Fp8Rows, in_fp8
from flag_gems.ops.fp8.transpose_ops import fp8_transpose_op
from flag_gems.ops.fp8.weights import Weight
from flag_gems.ops.linear.formats import Format, as_rows
from flag_gems.ops.quantized.cublas import attempt_in_cublas
from flag_gems.ops.quantized.row_scaled_ops import row_scaled_mm_op

Adapter = tuple[Tensor, Tensor]
"""Two matrices of 16 bits, whose product joins the sum."""


class _Operand(NamedTuple):
    rows: Fp8Rows
    shape: torch.Size
    dtype: torch.dtype


class Fp8Layer(Format):
    """Serves one call of one layer, whose results have `dtype`.

    With `keeps_weight`, a trained weight's FP8 values wait here for the backward pass. One that
    `is_transposed` is stored as (inputs, outputs).
    """

    has_second_derivative = False

    def __init__(self, dtype: torch.dtype, keeps_weight: bool, is_transposed: bool = False) -> None:
        self._dtype, self._is_transposed, self._weight = (
            dtype,
            is_transposed,
            Weight(keeps_weight, is_transposed),
        )

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight.T if self._is_transposed else weight, bias)

    def autocast(self, x: Tensor) -> Tensor:
        return x  # Quantising takes the place of both casts.

    def autocast_parameters(self, parameters: Sequence[Any]) -> Sequence[Any]:
        return parameters

    def prepare(self, x: Tensor) -> _Operand:
        return _Operand(in_fp8(x), x.shape, x.dtype)

    prepare_grad = prepare  # type: ignore[assignment]

    def to_save(self, x: Tensor, prepared: _Operand) -> Tensor:
        values, self._saved_scales = prepared.rows
        return values

    def forward(self, prepared: _Operand, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._forward(prepared, weight, bias)

    def forward_with_adapter(
        self,
        prepared: _Operand,
        weight: Tensor,
        bias: Tensor | None,
        hidden: Tensor,
        up: Tensor,
        scale: float,
    ) -> Tensor:
        if not self._is_one_more_step(up, scale):
            return super().forward_with_adapter(prepared, weight, bias, hidden, up, scale)
        return self._forward(prepared, weight, bias, (hidden, up.T))

    def forward_with_residual(
        self,
        prepared: _Operand,
        weight: Tensor,
        residual: Tensor,
        adapter: tuple[Tensor, Tensor, float] | None,
    ) -> Tensor:
        if adapter and not self._is_one_more_step(*adapter[1:]):
            return super().forward_with_residual(prepared, weight, residual, adapter)
        return self._forward(prepared, weight, as_rows(residual), adapter and (adapter[0], adapter[1].T))

    def grad_dtype(self, of_input: torch.dtype) -> torch.dtype:
        return self._dtype

    def grad_input(self, grad: _Operand, weight: Tensor, total: Tensor | None) -> Tensor:
        return multiply(grad.rows, self._weight.backward(weight), self._dtype, total, out=total)

    def grad_input_with_adapter(
        self, grad: _Operand, weight: Tensor, grad_hidden: Tensor, downs: Tensor
    ) -> Tensor:
        if not self._is_one_more_step(downs, 1):
            return super().grad_input_with_adapter(grad, weight, grad_hidden, downs)
        return multiply(grad.rows, self._weight.backward(weight), self._dtype, adapter=(grad_hidden, downs))

    def prepare_for_grad_weight(self, x: Tensor) -> Fp8Rows:
        return Fp8Rows(x, self._saved_scales) if x.dtype == E4M3 else in_fp8(x)

    def grad_weight(self, grad: _Operand, prepared: Fp8Rows, weight: Tensor) -> Tensor:
        self._weight.release()
        left, right = (prepared, grad.rows) if self._is_transposed else (grad.rows, prepared)
        operands = fp8_transpose_op(*left, *right)
        # Hopper's fast sums shrink a long sum whose terms have one sign, as one over tokens may.
        return multiply(Fp8Rows(*operands[:2]), Fp8Rows(*operands[2:]), weight.dtype, fast=False)

    def _forward(
        self, x: _Operand, weight: Tensor, addend: Tensor | None, adapter: Adapter | None = None
    ) -> Tensor:
        y = multiply(x.rows, self._weight.forward(weight), self._dtype, addend, adapter)
        return y.view(*x.shape[:-1], y.shape[1])

    def _is_one_more_step(self, adapter_weight: Tensor, scale: float) -> bool:
        return scale == 1 and adapter_weight.dtype == self._dtype and self._dtype.itemsize == 2


def multiply(
    left: Fp8Rows,
    right: Fp8Rows,
    dtype: torch.dtype,
    addend: Tensor | None = None,
    adapter: Adapter | None = None,
    out: Tensor | None = None,
    fast: bool = True,
) -> Tensor:
    """left @ right^T, plus the addend and the adapter's product. It is written to `out` if it can be."""
    operands = left.values, right.values.T, left.scales, right.scales.T
    is_plain = adapter is None and (addend is None or addend.ndim == 1)
    if is_plain and (y := attempt_in_cublas(row_scaled_mm_op, *operands, addend, dtype, fast)) is not None:
        return y
    args = *operands, addend, *(adapter or (None, None)), dtype, fast
    if out is not None and row_scaled_mm_op.attempt_in_place((out,), *args, out):
        return out
    return row_scaled_mm_op(*args)
