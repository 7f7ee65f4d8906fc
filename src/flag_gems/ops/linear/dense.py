"""Weights of floats."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.linear.formats import Format, as_rows


class Dense(Format):
    """Floats. The matmuls go through ATen, where the policy decides whose kernel runs them."""

    linear = forward = staticmethod(F.linear)  # type: ignore[assignment]

    def forward_with_adapter(
        self, prepared: Any, weight: Any, bias: Tensor | None, hidden: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        if up.dtype != prepared.dtype:
            return super().forward_with_adapter(prepared, weight, bias, hidden, up, scale)
        # The small matmul writes, and the large one adds: its arithmetic hides that read.
        rows = as_rows(y := prepared.new_empty((*prepared.shape[:-1], weight.shape[0])))
        start, beta = (rows, 0) if bias is None else (bias, 1)
        torch.addmm(start, hidden, up.T, beta=beta, alpha=scale, out=rows)
        torch.addmm(rows, as_rows(prepared), weight.T, out=rows)
        return y

    def dequantize(self, weight: Any, dtype: torch.dtype) -> Tensor:
        return weight


DENSE = Dense()
