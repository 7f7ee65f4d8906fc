"""Attention in PyTorch, with the whole score matrix: the source of higher derivatives, and what tests
compare with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.ops.attention.call import Options, named
from flag_gems.runtime.torch_adapter import is_fake

_LOW_BITS = 2**32 - 1


def _mix(x: Tensor) -> Tensor:
    x = x & _LOW_BITS
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW_BITS
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW_BITS
    return x ^ (x >> 16)


def kept(seed: Tensor, shape: torch.Size, threshold: int) -> Tensor:
    """The weights that the kernels keep for this seed."""
    batch, heads, queries, keys = shape
    head, row, col = (torch.arange(size, device=seed.device) for size in (batch * heads, queries, keys))
    row_keys = _mix(_mix(_mix(seed + head.view(batch, heads, 1, 1)) ^ (seed >> 32)) + row[:, None])
    return _mix(row_keys + col * 0x9E3779B9) >> 8 >= threshold


def per_head(x: Tensor, q: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide.repeat_interleave(q.shape[1] // max(x.shape[1], 1), 1)


def safe_softmax(scores: Tensor) -> Tensor:
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def statistics(scores: Tensor, apart: bool) -> Tensor:
    """What the forward kernel keeps of each row."""
    peak = (
        scores.amax(-1).nan_to_num(neginf=0)
        if apart and scores.shape[3]
        else scores.new_zeros(scores.shape[:3])
    )
    log_sum = (scores - peak[..., None]).logsumexp(-1) / math.log(2)
    log_sum = log_sum.masked_fill(log_sum == -math.inf, math.inf)
    return torch.stack([log_sum, peak] if apart else [log_sum])


def per_kv_head(x: Tensor, k: Tensor) -> Tensor:
    """Sums over the heads of each group."""
    group = x.shape[1] // max(k.shape[1], 1)
    return x.reshape(*k.shape[:2], group, *x.shape[2:]).sum(2).to(k.dtype)


class Gradients(NamedTuple):
    """The last three are not summed: a term for each score, or for each query."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor
    slopes: Tensor | None
    sinks: Tensor | None


@dataclass(frozen=True)
class Attention(Options[Tensor]):
    seed: Tensor | None = None

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """The result, each row's log-sum-exp, and its statistics."""
        scores = self._scores(self._biased()[0])
        p = safe_softmax(scores)[..., : self.k.shape[2]]
        out = (p * self._factors(p)) @ per_head(self.v, self.q)
        return out.to(self.q.dtype), scores.logsumexp(-1), statistics(scores.detach(), self.planes > 1)

    def backward(self, grad: Tensor, grad_lse: Tensor | None = None, out: Tensor | None = None) -> Gradients:
        """Given `out`, it takes delta from that rounded result, as fused kernels do."""
        q, k, v, keys = self.q, self.k, self.v, self.k.shape[2]
        biased, through_cap = self._biased()
        weights = safe_softmax(self._scores(biased))
        p, grad = weights[..., :keys], per_head(grad, q)
        factors = self._factors(p)
        dp = grad @ per_head(v, q).mT * factors
        delta = (p * dp if out is None else grad * per_head(out, q)).sum(-1)
        delta = delta if grad_lse is None else delta - grad_lse
        of_mask = p * (dp - delta[..., None])
        ds = of_mask * self._hook("score_mod_grad", 1.0, biased)
        scaled = ds * through_cap * self.scale
        return Gradients(
            q=(scaled @ per_head(k, q)).to(q.dtype),
            k=per_kv_head(scaled.mT @ per_head(q, q), k),
            v=per_kv_head((p * factors).mT @ grad, k),
            mask=of_mask,
            slopes=None if self.slopes is None else -(ds * self._lead().abs()).sum(-1),
            sinks=None if self.sinks is None else -weights[..., keys] * delta,
        )

    def _factors(self, p: Tensor) -> Tensor | float:
        """What dropout or a hook multiplies the weights by."""
        if self.dropout_p and self.seed is not None:
            return kept(self.seed, p.shape, self.dropout_threshold).to(p.dtype) * self.keep_scale
        return self._hook("prob_mod", 1.0)

    def seen(self) -> Tensor:
        lead = self._lead()
        seen = torch.ones_like(lead, dtype=torch.bool) & self._hook("mask_mod", True)
        if self.q_segments is not None and self.k_segments is not None:
            own = self.q_segments[:, None, :, None]
            seen = seen & (own == self.k_segments[:, None, None, :]) & (own >= 0)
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

    def _hook(self, role: str, default: Any, *score: Tensor) -> Any:
        if role not in self.hooks.given or is_fake(self.q):
            return default
        if self.hooks.given[role].fn.__module__ != f"{__package__}.example_kernels":
            raise NotImplementedError(f"{role} is a Triton function, so PyTorch cannot compute this call")
        return self.hooks.given[role].fn(*score, *self._indices())


def _plain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float,
    seed: Tensor,
) -> Attention:
    return Attention(q, k, v, scale, mask, dropout_p, right=0 if causal else None, seed=seed)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float,
    layout: str,
) -> tuple[Tensor, Tensor, Tensor]:
    seed = torch.empty(1, dtype=torch.int64, device=q.device)
    seed = seed.random_() if dropout_p else seed[:0]
    out, _, rows = _plain(q, k, v, mask, dropout_p, causal, scale, seed).forward()
    return out, rows, seed


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    rows: Tensor,
    seed: Tensor,
    dropout_p: float,
    causal: bool,
    scale: float,
    layout: str,
    needs_mask: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    call = _plain(q, k, v, mask, dropout_p, causal, scale, seed)
    # A second derivative needs delta as a function of the scores.
    grads = call.backward(grad, out=None if torch.is_grad_enabled() else out)
    return grads.q, grads.k, grads.v, grads.mask if needs_mask else None


def with_options(*args: Any) -> Attention:
    """From the arguments of `programmable_attention`."""
    q, k, v, slopes, sinks, mask, left, right, offset, softcap, scale, hooks, _config, _layout, *segments = (
        args
    )
    return Attention(
        q, k, v, scale, mask, 0, left, right, offset, softcap, slopes, sinks, named(hooks), *segments
    )


def programmable(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    return with_options(*args).forward()


def programmable_backward(
    grad: Tensor, grad_lse: Tensor | None, out: Tensor, rows: Tensor, needs_slopes: bool, *args: Any
) -> tuple[Any, ...]:
    grads = with_options(*args).backward(grad, grad_lse)
    return grads.q, grads.k, grads.v, grads.slopes if needs_slopes else None, grads.sinks


# Packed attention in PyTorch: pads every sequence to the longest, with no wait for the device.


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
    deterministic: bool = False,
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
        Attention(queries.pad(q), k, v, scale, mask, 0, left, right, offset, softcap, slopes, sinks),
        queries,
        keys,
    )


def varlen(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    attention, queries, _ = padded(*args)
    out, lse, rows = attention.forward()
    planes = [queries.pack(plane, fill).T for plane, fill in zip(rows, (torch.inf, 0), strict=False)]
    return queries.pack(out), queries.pack(lse, -torch.inf).T, torch.stack(planes)[:, None]


def widened(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> tuple[Attention, Padding]:
    """For `fp8_attention`'s arguments. A descale may be None."""
    attention, queries, _ = padded(q, k.to(q.dtype), v.to(q.dtype), *args[:11])
    k, v = (
        x if by is None else x * by[:, :, None, None]
        for x, by in zip((attention.k, attention.v), args[11:13], strict=True)
    )
    return replace(attention, k=k, v=v), queries


def fp8(*args: Any) -> tuple[Tensor, Tensor]:
    attention, queries = widened(*args)
    out, lse, _ = attention.forward()
    return queries.pack(out), queries.pack(lse, -torch.inf).T


def latent_as_fp8(
    q: Tensor,
    cache: Tensor,
    q_starts: Tensor,
    k_lengths: Tensor,
    table: Tensor,
    most_queries: int,
    v_dim: int,
    causal: bool,
    scale: float,
    descale: Tensor | None,
) -> tuple[Any, ...]:
    sequences = q_starts, k_lengths, table, most_queries, table.shape[1] * cache.shape[1]
    options = None, 0 if causal else None, None, scale, descale, descale
    return q, cache, cache[..., :v_dim], None, None, *sequences, *options


def latent(*args: Any) -> Tensor:
    return fp8(*latent_as_fp8(*args))[0]


def varlen_backward(
    grad: Tensor, grad_lse: Tensor | None, out: Tensor, rows: Tensor, needs_slopes: bool, *args: Any
) -> tuple[Any, ...]:
    attention, queries, keys = padded(*args)
    grad_lse = None if grad_lse is None else queries.pad(grad_lse.T)
    grads = attention.backward(queries.pad(grad), grad_lse)
    terms = (
        None if x is None else queries.pack(x).T
        for x in (grads.slopes if needs_slopes else None, grads.sinks)
    )
    return queries.pack(grads.q), keys.pack(grads.k), keys.pack(grads.v), *terms
