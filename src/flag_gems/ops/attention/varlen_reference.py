"""Packed attention in PyTorch: pads every sequence to the longest, with no wait for the device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.attention.option_reference import Attention


@dataclass(frozen=True)
class Padding:
    """Between `total` packed tokens and (batch, heads, `longest`, ...)."""

    starts: Tensor
    total: int
    longest: int

    @property
    def lengths(self) -> Tensor:
        return self.starts.diff()

    @property
    def real(self) -> Tensor:
        return torch.arange(self.longest, device=self.starts.device) < self.lengths[:, None]

    def check(self, name: str) -> None:
        inside = (self.starts >= 0) & (self.starts <= self.total)
        torch._assert_async(inside.all(), f"{name} lies outside its tensor")
        _check_lengths(self.lengths, self.longest)

    def pad(self, x: Tensor) -> Tensor:
        tokens = self.starts[:-1, None] + torch.arange(self.longest, device=x.device)
        return _or_else(x[tokens.clamp(0, self.total - 1)], self.real, 0).transpose(1, 2)

    def pack(self, x: Tensor, fill: float = 0) -> Tensor:
        tokens = torch.arange(self.total, device=x.device)
        batch = ((tokens[:, None] >= self.starts).sum(1) - 1).clamp(0, x.shape[0] - 1)
        place = (tokens - self.starts[batch]).clamp(0, self.longest - 1)
        inside = (tokens >= self.starts[0]) & (tokens < self.starts[-1])
        return _or_else(x.transpose(1, 2)[batch, place], inside, fill)


def _or_else(x: Tensor, keep: Tensor, fill: float) -> Tensor:
    return x.masked_fill(~keep[(..., *(None,) * (x.ndim - keep.ndim))], fill)


def _check_lengths(lengths: Tensor, longest: int) -> None:
    fits = (lengths >= 0) & (lengths <= longest)
    torch._assert_async(fits.all(), "a sequence's length is negative, or more than max_seqlen or its tensor")


def _from_pages(x: Tensor, table: Tensor, real: Tensor) -> Tensor:
    cols = torch.arange(real.shape[1], device=x.device)
    pages = table[:, cols // x.shape[1]]
    held = real & (pages >= 0) & (pages < x.shape[0])
    torch._assert_async((held == real).all(), "block_table names a block outside the cache")
    return _or_else(x[pages.clamp(0, x.shape[0] - 1), cols % x.shape[1]], held, 0).transpose(1, 2)


def padded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    sinks: Tensor | None,
    q_starts: Tensor,
    k_bounds: Tensor,
    table: Tensor | None,
    most_queries: int,
    most_keys: int,
    left: int | None,
    right: int | None,
    softcap: float | None,
    scale: float,
) -> tuple[Attention, Padding, Padding]:
    queries = Padding(q_starts, q.shape[0], min(most_queries, q.shape[0]))
    queries.check("cu_seqlens_q")
    if table is None:
        keys = Padding(k_bounds, k.shape[0], min(most_keys, k.shape[0]))
        keys.check("cu_seqlens_k")
        k, v = keys.pad(k), keys.pad(v)
    else:
        starts = torch.nn.functional.pad((k_bounds * (queries.lengths > 0)).cumsum(0), (1, 0))
        keys = Padding(starts, 0, min(most_keys, table.shape[1] * k.shape[1]))
        _check_lengths(keys.lengths, keys.longest)
        read = keys.real
        if left is not None:
            first = keys.lengths - queries.lengths - left
            read = read & (torch.arange(keys.longest, device=q.device) >= first[:, None])
        k, v = (_from_pages(x, table, read) for x in (k, v))
    mask = queries.real[:, None, :, None] & keys.real[:, None, None, :]
    offset = (keys.lengths - queries.lengths).view(-1, 1, 1, 1)
    return (
        Attention(queries.pad(q), k, v, slopes, sinks, mask, left, right, offset, softcap, scale),
        queries,
        keys,
    )


def varlen(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    attention, queries, _ = padded(*args)
    out, lse, rows = attention.forward()
    planes = [queries.pack(plane, fill).T for plane, fill in zip(rows, (torch.inf, 0), strict=False)]
    return queries.pack(out), queries.pack(lse, -torch.inf).T, torch.stack(planes)[:, None]


def varlen_backward(
    grad: Tensor, grad_lse: Tensor | None, out: Tensor, rows: Tensor, needs_slopes: bool, *args: Any
) -> tuple[Any, ...]:
    attention, queries, keys = padded(*args)
    grad_lse = None if grad_lse is None else queries.pad(grad_lse.T)
    grad_q, grad_k, grad_v, *terms = attention.backward(queries.pad(grad), grad_lse, needs_slopes)
    packed_terms = (None if x is None else queries.pack(x).T for x in terms)
    return queries.pack(grad_q), keys.pack(grad_k), keys.pack(grad_v), *packed_terms
