"""Attention in PyTorch, with the whole score matrix: the source of higher derivatives, and what tests
compare with."""

import math

import torch
from torch import Tensor

DROPOUT_LEVELS = 2**24
_LOW_BITS = 2**32 - 1


def keeps_peaks(
    dtype: torch.dtype, mask_dtype: torch.dtype | None, scale: float, changed: bool = False
) -> bool:
    """Whether scores are kept in natural units, apart from their peak: slower, and exact at any size."""
    return changed or dtype == torch.float32 or mask_dtype not in (None, torch.bool) or scale <= 0


def dropout_threshold(dropout_p: float) -> int:
    return round(dropout_p * DROPOUT_LEVELS)


def keep_scale(dropout_p: float) -> float:
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def _mix(x: Tensor) -> Tensor:
    x = x & _LOW_BITS
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW_BITS
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW_BITS
    return x ^ (x >> 16)


def kept(seed: Tensor, shape: torch.Size, dropout_p: float) -> Tensor:
    """The weights that the kernels keep for this seed."""
    batch, heads, queries, keys = shape
    head, row, col = (torch.arange(size, device=seed.device) for size in (batch * heads, queries, keys))
    row_keys = _mix(_mix(_mix(seed + head.view(batch, heads, 1, 1)) ^ (seed >> 32)) + row[:, None])
    return _mix(row_keys + col * 0x9E3779B9) >> 8 >= dropout_threshold(dropout_p)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = per_head(q, q) @ per_head(k, q).mT * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(hidden, -math.inf)
    return scores


def per_head(x: Tensor, q: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide.repeat_interleave(q.shape[1] // max(x.shape[1], 1), 1)


def safe_softmax(scores: Tensor) -> Tensor:
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def _dropout_factors(seed: Tensor, p: Tensor, dropout_p: float) -> Tensor | float:
    return kept(seed, p.shape, dropout_p).to(p.dtype) * keep_scale(dropout_p) if dropout_p else 1.0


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


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor,
    dropout_p: float,
    causal: bool,
    scale: float,
) -> Tensor:
    p = safe_softmax(_scores(q, k, mask, causal, scale))
    return ((p * _dropout_factors(seed, p, dropout_p)) @ per_head(v, q)).to(q.dtype)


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
    scores = _scores(q, k, mask, causal, scale).detach()
    apart = keeps_peaks(q.dtype, None if mask is None else mask.dtype, scale)
    return attend(q, k, v, mask, seed, dropout_p, causal, scale), statistics(scores, apart), seed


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
    p = safe_softmax(_scores(q, k, mask, causal, scale))
    factors = _dropout_factors(seed, p, dropout_p)
    dp = per_head(grad, q) @ per_head(v, q).mT * factors
    # Two forms of one sum. A second derivative needs the first; fused kernels take the rounded `out`.
    along = p * dp if torch.is_grad_enabled() else per_head(grad, q) * per_head(out, q)
    ds = p * (dp - along.sum(-1, keepdim=True))
    grad_q = (ds @ per_head(k, q) * scale).to(q.dtype)
    grad_k = per_kv_head(ds.mT @ per_head(q, q) * scale, k)
    grad_v = per_kv_head((p * factors).mT @ per_head(grad, q), k)
    return grad_q, grad_k, grad_v, ds if needs_mask else None
