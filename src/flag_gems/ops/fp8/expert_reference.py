"""The FP8 experts in PyTorch, with the roundings of their kernels. Every expert takes every place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.fp8.gate_ops import fp8_gated_op, from_saved
from flag_gems.ops.fp8.rows import E4M3, rows_reference
from flag_gems.ops.fp8.transpose_ops import common_scale_reference


class _Places:
    def __init__(self, ids: Tensor, experts: int) -> None:
        named = torch.where((ids >= 0) & (ids < experts), ids, experts).flatten()
        self._shape, self._experts, self._slot_at = ids.shape, experts, named.argsort(stable=True)
        self._expert_at = named[self._slot_at, None]

    def of_tokens(self, x: Tensor) -> Tensor:
        return x.float()[self._slot_at // self._shape[1]]

    def of_slots(self, x: Tensor) -> Tensor:
        return x.float().flatten()[self._slot_at, None]

    def by_slot(self, rows: Tensor) -> Tensor:
        rows = torch.where(self._expert_at < self._experts, rows.float(), 0)
        return rows[self._slot_at.argsort()].unflatten(0, self._shape)

    def multiply(
        self, x: Sequence[Tensor], weight: Tensor, scales: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        out = x[1].new_zeros((len(x[0]), weight.shape[1]))
        for expert in range(self._experts):
            rows = x[0].float() @ weight[expert].float().T * x[1] * scales[expert].T
            out = torch.where(self._expert_at == expert, rows if bias is None else rows + bias[expert], out)
        return out

    def sum_by_expert(self, rows: Tensor) -> Tensor:
        return torch.stack([rows.float().where(self._expert_at == x, 0).sum(0) for x in range(self._experts)])

    def outer_sums(self, left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
        sums = []
        for expert in range(self._experts):
            a, scales_a, b, scales_b = (
                x.float().where(self._expert_at == expert, 0) for x in (*left, *right)
            )
            factors, common = common_scale_reference(scales_a, scales_b)
            sums.append((a * factors).to(E4M3).float().T @ (b * factors).to(E4M3).float() * common * common)
        return torch.stack(sums)


def forward(
    x: Tensor,
    x_scales: Tensor,
    w1: Tensor,
    w1_scales: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    weights: Tensor,
    ids: Tensor,
    bias: Tensor | None,
    activation: str,
    clamp: Sequence[float],
    interleaved: bool,
    dtype: torch.dtype,
    saves: bool,
) -> tuple[Any, ...]:
    places = _Places(ids, w1.shape[0])
    both = places.multiply((places.of_tokens(x), places.of_tokens(x_scales)), w1, w1_scales, bias).to(dtype)
    halves = (both[:, ::2], both[:, 1::2]) if interleaved else both.tensor_split(2, 1)
    _, hidden, scales, *saved = fp8_gated_op.reference(*halves, activation, clamp, False, saves)
    rows = places.multiply((hidden, scales), w2, w2_scales).to(dtype)
    return (places.by_slot(rows) * weights.unsqueeze(2)).sum(1).to(dtype), *saved


def backward(
    grad: Tensor,
    grad_scales: Tensor,
    x: Tensor | None,
    x_scales: Tensor | None,
    w1: Tensor | None,
    w1_scales: Any,
    w2: Tensor,
    w2_scales: Tensor,
    saved: Tensor,
    saved_scales: Tensor,
    weights: Tensor,
    ids: Tensor,
    activation: str,
    clamp: Sequence[float],
    interleaved: bool,
    transposed: bool,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    wanted: Sequence[bool],
) -> tuple[Any, ...]:
    places = _Places(ids, w2.shape[0])
    upstream, shares = (places.of_tokens(grad), places.of_tokens(grad_scales)), places.of_slots(weights)
    of_hidden = places.multiply(upstream, w2, w2_scales).to(dtype).float()
    hidden, *halves = from_saved(of_hidden * shares, saved, saved_scales, activation, clamp)
    of_both = torch.stack(halves, 2 if interleaved else 1).flatten(1).to(dtype)
    grads, of_x, of_w1, of_w2 = rows_reference(of_both), None, None, None

    def of_weight(*operands: Any) -> Tensor:
        return places.outer_sums(*(operands[::-1] if transposed else operands)).to(weight_dtype)

    if w1 is not None:
        of_x = places.by_slot(places.multiply(grads, w1, w1_scales).to(dtype)).sum(1).to(dtype)
    if x is not None and x_scales is not None:
        of_w1 = of_weight(grads, (places.of_tokens(x), places.of_tokens(x_scales)))
    if wanted[0]:
        of_w2 = of_weight(upstream, rows_reference((hidden * shares).to(dtype)))
    of_bias = places.sum_by_expert(torch.cat(halves, 1).to(dtype)).to(weight_dtype) if wanted[1] else None
    return of_x, of_w1, of_w2, of_bias, places.by_slot(of_hidden * hidden).sum(2).to(weights.dtype)
