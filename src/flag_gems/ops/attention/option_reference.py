"""Programmable attention in PyTorch, with the whole score matrix."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from flag_gems.ops.attention import hooks as hook_sets
from flag_gems.ops.attention.reference import keeps_peaks, per_head, per_kv_head, safe_softmax, statistics

EXAMPLE_HOOKS = "example"
"""The benchmarks' hooks. They use operators alone, so they run on PyTorch's tensors too."""


@dataclass(frozen=True)
class Attention:
    """On (batch, heads, length, dim). `offset` may be a tensor, with a value for each batch."""

    q: Tensor
    k: Tensor
    v: Tensor
    slopes: Tensor | None
    sinks: Tensor | None
    mask: Tensor | None
    left: int | None
    right: int | None
    offset: int | Tensor
    softcap: float | None
    scale: float
    hooks: str | None = None

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        scores = self._scores(self._biased()[0])
        p = safe_softmax(scores)[..., : self.k.shape[2]] * self._hook("prob_mod", 1.0)
        changed = bool(self.softcap) or self.slopes is not None or self._has("score_mod")
        apart = keeps_peaks(self.q.dtype, None if self.mask is None else self.mask.dtype, self.scale, changed)
        out = (p @ per_head(self.v, self.q)).to(self.q.dtype)
        return out, scores.logsumexp(-1), statistics(scores.detach(), apart)

    def backward(self, grad: Tensor, grad_lse: Tensor | None, needs_slopes: bool) -> tuple[Any, ...]:
        q, k, v, keys = self.q, self.k, self.v, self.k.shape[2]
        biased, through_cap = self._biased()
        weights, factor = safe_softmax(self._scores(biased)), self._hook("prob_mod", 1.0)
        p, dp = weights[..., :keys], per_head(grad, q) @ per_head(v, q).mT * factor
        delta = (p * dp).sum(-1) - (0 if grad_lse is None else grad_lse)
        ds = p * (dp - delta[..., None]) * self._hook("score_mod_grad", 1.0, biased)
        of_slopes = -(ds * self._lead().abs()).sum(-1) if needs_slopes and self.slopes is not None else None
        of_sinks = None if self.sinks is None else -weights[..., keys] * delta
        ds = ds * through_cap * self.scale
        grad_q, grad_k = (ds @ per_head(k, q)).to(q.dtype), per_kv_head(ds.mT @ per_head(q, q), k)
        return grad_q, grad_k, per_kv_head((p * factor).mT @ per_head(grad, q), k), of_slopes, of_sinks

    def seen(self) -> Tensor:
        lead = self._lead()
        seen = torch.ones_like(lead, dtype=torch.bool) & self._hook("mask_mod", True)
        if self.left is not None:
            seen = seen & (lead >= -self.left)
        if self.right is not None:
            seen = seen & (lead <= self.right)
        return seen & self.mask if self.mask is not None and self.mask.dtype == torch.bool else seen

    def _indices(self) -> Sequence[Tensor]:
        batch, head, row, col = (
            torch.arange(n, device=self.q.device) for n in (*self.q.shape[:3], self.k.shape[2])
        )
        return batch.view(-1, 1, 1, 1), head.view(-1, 1, 1), row[:, None] + self.offset, col

    def _lead(self) -> Tensor:
        """How far each key is past each query."""
        *_, position, col = self._indices()
        return col - position

    def _biased(self) -> tuple[Tensor, Tensor | float]:
        """The scores as `score_mod` gets them, and the cap's derivative."""
        scores = per_head(self.q, self.q) @ per_head(self.k, self.q).mT * self.scale
        through_cap: Tensor | float = 1.0
        if self.softcap:
            ratio = torch.tanh(scores / self.softcap)
            scores, through_cap = ratio * self.softcap, 1 - ratio * ratio
        if self.slopes is not None:
            scores = scores - self.slopes.to(scores.dtype)[..., None, None] * self._lead().abs()
        return scores, through_cap

    def _scores(self, biased: Tensor) -> Tensor:
        """A sink is one more column."""
        scores = self._hook("score_mod", biased, biased)
        if self.mask is not None and self.mask.dtype != torch.bool:
            scores = scores + self.mask
        scores = scores.masked_fill(~self.seen(), -math.inf)
        if self.sinks is None:
            return scores
        return torch.cat(
            [scores, self.sinks.to(scores.dtype).view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1
        )

    def _has(self, role: str) -> bool:
        return role in hook_sets.named(self.hooks).given

    def _hook(self, role: str, default: Any, *score: Tensor) -> Any:
        if not self._has(role) or is_fake(self.q):
            return default
        if self.hooks != EXAMPLE_HOOKS:
            raise NotImplementedError(f"{role} is a Triton function, so PyTorch cannot compute this call")
        function: Callable[..., Tensor] = hook_sets.named(self.hooks).given[role].fn
        return function(*score, *self._indices())


def programmable(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    *options, _config, _layout = args
    return Attention(*options).forward()


def programmable_backward(
    grad: Tensor, grad_lse: Tensor | None, out: Tensor, rows: Tensor, needs_slopes: bool, *args: Any
) -> tuple[Any, ...]:
    *options, _config, _layout = args
    return Attention(*options).backward(grad, grad_lse, needs_slopes)
