"""The sparse products in dense PyTorch ops, which every device and dtype has."""

import torch
from torch import Tensor

from flag_gems.ops.tile.dtypes import math_dtype


def csr_mm(
    values: Tensor,
    starts: Tensor,
    columns: Tensor,
    depth: int,
    dense: Tensor,
    bias: Tensor | None = None,
    beta: float = 1,
    alpha: float = 1,
) -> Tensor:
    rows = torch.repeat_interleave(starts.diff(), output_size=len(values))
    terms = dense[columns].to(math_dtype(dense.dtype)) * values.view(-1, *[1] * (dense.ndim - 1))
    total = alpha * terms.new_zeros(len(starts) - 1, *dense.shape[1:]).index_add(0, rows, terms)
    return (total if bias is None or beta == 0 else total.add(bias, alpha=beta)).to(dense.dtype)
