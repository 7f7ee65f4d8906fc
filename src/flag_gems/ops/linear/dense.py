"""Weights that are multiplied as floats. On Hopper an adapter is then one more step along k."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.linear.formats import Format, as_rows
from flag_gems.ops.linear.ops import adapted_mm_op, attempt, is_offered


def _in_one_launch(
    x: Tensor, weight: Tensor, addend: Tensor | None, hidden: Tensor, up: Tensor, scale: float
) -> Tensor | None:
    if scale != 1 or not is_offered(x, x.dtype):
        return None
    y = attempt(adapted_mm_op, as_rows(x), weight.T, hidden, up.T, addend)
    return None if y is None else y.view(*x.shape[:-1], weight.shape[0])


class Dequantized(Format):
    """Its backward pass multiplies by what `dequantize` gives."""

    def grad_input_with_adapter(
        self, grad: Tensor, weight: Any, grad_hidden: Tensor, downs: Tensor
    ) -> Tensor:
        if downs.dtype != grad.dtype or not is_offered(grad, grad.dtype):
            return super().grad_input_with_adapter(grad, weight, grad_hidden, downs)
        operands = grad, self.dequantize(weight, grad.dtype), grad_hidden, downs, None
        found = attempt(adapted_mm_op, *operands)
        return adapted_mm_op.reference(*operands) if found is None else found


class Dense(Dequantized):
    """Floats. Matmuls with no adapter go through ATen, where the policy decides whose kernel runs them."""

    linear = forward = staticmethod(F.linear)  # type: ignore[assignment]

    def forward_with_adapter(
        self, prepared: Any, weight: Any, bias: Tensor | None, hidden: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        y = _in_one_launch(prepared, weight, bias, hidden, up, scale)
        return self._in_two_launches(prepared, weight, bias, hidden, up, scale) if y is None else y

    def forward_with_residual(
        self, prepared: Any, weight: Any, residual: Tensor, adapter: tuple[Tensor, Tensor, float] | None
    ) -> Tensor:
        if adapter is None:
            return super().forward_with_residual(prepared, weight, residual, None)
        y = _in_one_launch(prepared, weight, as_rows(residual), *adapter)
        return self._in_two_launches(prepared, weight, None, *adapter).add_(residual) if y is None else y

    def _in_two_launches(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, hidden: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        if up.dtype != x.dtype:
            return super().forward_with_adapter(x, weight, bias, hidden, up, scale)
        # The small matmul writes, and the large one adds: its arithmetic hides that read.
        rows = as_rows(y := x.new_empty((*x.shape[:-1], weight.shape[0])))
        start, beta = (rows, 0) if bias is None else (bias, 1)
        torch.addmm(start, hidden, up.T, beta=beta, alpha=scale, out=rows)
        torch.addmm(rows, as_rows(x), weight.T, out=rows)
        return y

    def dequantize(self, weight: Any, dtype: torch.dtype) -> Tensor:
        return weight


DENSE = Dense()
