"""The experts in PyTorch. Every expert takes every token, and what was not asked for is dropped."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.gate import ops as gates
from flag_gems.templates.sizes import math_dtype


class Gate(NamedTuple):
    """A `limit` clamps, and then gives activation(slope * gate) / slope * (up + 1)."""

    activation: str
    interleaved: bool = False
    slope: float = 1.0
    limit: float | None = None

    def forward(self, both: Tensor) -> Tensor:
        gate, up = self._halves(both)
        if self.limit is None:
            return gates.gated_reference(gate, up, self.activation)
        return gates.clamped_gated_reference(gate, up, *self._clamp(self.limit))

    def backward(self, grad: Tensor, both: Tensor) -> Tensor:
        gate, up = self._halves(both)
        if self.limit is None:
            grads = gates.gated_backward_reference(grad, gate, up, self.activation)
        else:
            grads = gates.clamped_gated_backward_reference(grad, gate, up, *self._clamp(self.limit))
        # Batched gradients have no rule for `flatten`.
        return (
            torch.stack(grads, -1).reshape(*grads[0].shape[:-1], both.shape[-1])
            if self.interleaved
            else torch.cat(grads, -1)
        )

    def _halves(self, both: Tensor) -> Sequence[Tensor]:
        return (both[..., ::2], both[..., 1::2]) if self.interleaved else both.tensor_split(2, dim=-1)

    def _clamp(self, limit: float) -> tuple[str, float, float, float, float, float]:
        return self.activation, self.slope, limit, -limit, limit, 1.0


class Layer(NamedTuple):
    x: Tensor
    w1: Tensor
    w2: Tensor
    weights: Tensor
    ids: Tensor
    gate: Gate
    bias: Tensor | None = None
    weigh_input: bool = False

    def forward(self) -> Tensor:
        x = self.x
        total = torch.zeros_like(x, dtype=math_dtype(x.dtype))
        weights = self.weights.to(total.dtype).unsqueeze(2)
        rows = (x.unsqueeze(1) * weights).to(x.dtype) if self.weigh_input else x.unsqueeze(1)
        for expert in range(self.w1.shape[0]):
            hidden = self.gate.forward(self._project(rows, expert))
            terms, chosen = F.linear(hidden, self.w2[expert]).to(total.dtype), self._chosen(expert)
            total = total + torch.where(chosen, terms if self.weigh_input else terms * weights, 0).sum(1)
        return total.to(x.dtype)

    def projected(self) -> Tensor:
        """The first matmul's row at each place, with no bias."""
        ids, (experts, outputs, _) = self.ids, self.w1.shape
        rows = self.x.new_zeros((*ids.shape, outputs))
        for expert in range(experts):
            rows = torch.where(self._chosen(expert), F.linear(self.x, self.w1[expert]).unsqueeze(1), rows)
        order = torch.where((ids >= 0) & (ids < experts), ids, experts).flatten().argsort(stable=True)
        return rows.flatten(0, 1)[order]

    def backward(self, grad: Tensor, wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
        """As `Experts.backward`. It projects again, so that it can be differentiated."""
        x, w1, w2, real = self.x, self.w1, self.w2, math_dtype(self.x.dtype)
        weights = self.weights.to(real).unsqueeze(2)
        of_x, of_weights, of_experts = torch.zeros_like(x, dtype=real), torch.zeros_like(weights), []
        for expert in range(w1.shape[0]):
            chosen, both = self._chosen(expert), self._project(x, expert).to(real).unsqueeze(1)
            of_hidden = (grad @ w2[expert]).to(real).unsqueeze(1)
            scaled = both * weights if self.weigh_input else both
            hidden, of_both = self.gate.forward(scaled), self.gate.backward(of_hidden, scaled)
            terms = (of_both * both if self.weigh_input else of_hidden * hidden).sum(2, keepdim=True)
            of_weights = torch.where(chosen, terms, of_weights)
            of_both, hidden = (
                torch.where(chosen, each, 0).sum(1).to(x.dtype)
                for each in (of_both * weights, hidden if self.weigh_input else hidden * weights)
            )
            of_x = of_x + of_both @ w1[expert]
            of_experts.append((of_both.T @ x, grad.T @ hidden, of_both.sum(0)))
        empty = torch.zeros_like(w1), torch.zeros_like(w2), w1.new_zeros(w1.shape[:2])
        grads = of_x.to(x.dtype), *(map(torch.stack, zip(*of_experts, strict=True)) if of_experts else empty)
        kept = (each if needed else None for each, needed in zip(grads, wanted, strict=False))
        return *kept, of_weights.squeeze(2).to(self.weights.dtype)

    def _chosen(self, expert: int) -> Tensor:
        return (self.ids == expert).unsqueeze(2)

    def _project(self, rows: Tensor, expert: int) -> Tensor:
        both = F.linear(rows, self.w1[expert])
        return both if self.bias is None else both + self.bias[expert]
