"""The sparse products in dense PyTorch ops, which every device and dtype has."""

import torch
import torch.nn.functional as F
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


def pack_2_4(weight: Tensor) -> tuple[Tensor, Tensor]:
    groups = weight.unflatten(1, (weight.shape[1] // 4, 4))
    magnitudes = groups.abs().nan_to_num(torch.inf, torch.inf)
    kept = magnitudes.sort(dim=2, descending=True, stable=True).indices[..., :2].sort().values
    codes = kept[..., 0] + 4 * kept[..., 1]
    return groups.gather(2, kept).flatten(1), (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)


def unpack_2_4(values: Tensor, positions: Tensor) -> Tensor:
    rows, groups = values.shape[0], values.shape[1] // 2
    kept = torch.stack([positions >> shift & 3 for shift in (0, 2, 4, 6)], 2).view(rows, groups, 2).long()
    return values.new_zeros(rows, groups, 4).scatter(2, kept, values.unflatten(1, (groups, 2))).flatten(1)


def linear_2_4(x: Tensor, values: Tensor, positions: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, unpack_2_4(values, positions), bias)
