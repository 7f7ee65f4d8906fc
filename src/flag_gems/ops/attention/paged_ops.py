"""Attention on the caches that only inference has: FP8 ones, and DeepSeek's latent one."""

import torch
from torch import Tensor

from flag_gems.ops.attention import packing, reference, tiles, workloads
from flag_gems.ops.attention.cache_ops import expanded_scale
from flag_gems.ops.attention.call import FP8, LARGEST_HEAD
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import SymInt, declare, no_gradient
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec


@declare(
    "fp8_attention",
    reference=reference.fp8,
    writes=("out",),
    cases=workloads.fp8,
    gradient=no_gradient("flash_attn_varlen_func on an FP8 cache", "train on packed k and v"),
    falls_back=False,
)
def fp8_attention_op(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    slopes: TensorSpec | None,
    sinks: TensorSpec | None,
    q_starts: TensorSpec,
    k_lengths: TensorSpec,
    table: TensorSpec,
    most_queries: SymInt,
    most_keys: SymInt,
    left: int | None,
    right: int | None,
    softcap: float | None,
    scale: float,
    k_descale: TensorSpec,
    v_descale: TensorSpec,
    out: TensorSpec | None = None,
) -> tuple[TensorSpec, TensorSpec]:
    """As `varlen_attention`. The cache is widened on the chip, so the matmuls have q's precision."""
    sequences = packing.sequences_of(ctx, q_starts, k_lengths, table, most_queries, most_keys)
    options = {"slopes": slopes, "sinks": sinks, "left": left, "right": right, "softcap": softcap}
    call = packing.call_of(
        ctx, q, k, v, scale, sequences, k_descale=k_descale, v_descale=v_descale, **options
    )
    return packing.forward(ctx, call, sequences, out)[:2]


@declare(
    "latent_attention",
    aliases=("flash_mla",),
    reference=reference.latent,
    cases=workloads.latent,
    gradient=no_gradient("flash_mla", "train with scaled_dot_product_attention"),
)
def latent_attention_op(
    ctx: Context,
    q: TensorSpec,
    cache: TensorSpec,
    q_starts: TensorSpec,
    k_lengths: TensorSpec,
    table: TensorSpec,
    most_queries: SymInt,
    v_dim: int,
    causal: bool,
    scale: float,
    descale: TensorSpec | None,
) -> TensorSpec:
    """The values are the first `v_dim` features of the keys, so one read of the cache serves both."""
    require(cache.ndim == 4 and table.ndim == 2 and 0 < v_dim <= cache.shape[3], "shapes differ")
    is_wide = q.dtype.itemsize == 4 and cache.shape[3] > LARGEST_HEAD
    require(not is_wide, "fp32 queries of that size do not fit in the registers")
    sequences = packing.sequences_of(
        ctx, q_starts, k_lengths, table, most_queries, table.shape[1] * cache.shape[1]
    )
    call = packing.call_of(
        ctx,
        q,
        cache,
        cache.narrow(3, 0, v_dim),
        scale,
        sequences,
        right=0 if causal else None,
        k_descale=descale,
        v_descale=descale,
        is_latent=tiles.block_and_tail(cache.shape[3])[0] == v_dim,
    )
    return packing.forward(ctx, call, sequences, None)[0]


@latent_attention_op.public
def flash_mla(
    q: Tensor,
    block_table: Tensor,
    blocked_k: Tensor,
    max_seqlen_pad: int | None,
    block_size: int,
    b: int,
    s_q: int,
    cache_seqlens: Tensor,
    h_q: int,
    h_kv: int | None,
    d: int,
    dv: int,
    causal: bool,
    *,
    softmax_scale: float | None = None,
    descale: Tensor | float | None = None,
) -> Tensor:
    """`b` sequences of `s_q` queries, on a cache of (blocks, block_size, 1, d). Returns (b, s_q, h_q, dv).

    `max_seqlen_pad` is not needed. An FP8 cache is multiplied by `descale`.
    """
    cache = blocked_k[:, :, None] if blocked_k.ndim == 3 else blocked_k
    if q.shape not in ((b, s_q, h_q, d), (b * s_q, h_q, d)) or cache.shape[1:] != (block_size, h_kv or 1, d):
        raise ValueError(
            f"q must be {(b, s_q, h_q, d)} and blocked_k (blocks, {block_size}, {h_kv or 1}, {d}); "
            f"found {tuple(q.shape)} and {tuple(blocked_k.shape)}"
        )
    if min(b, s_q) < 1 or not 0 < dv <= d:
        raise ValueError(f"b and s_q must be positive, and dv from 1 to d; found {b}, {s_q}, and {dv} of {d}")
    starts = torch.arange(0, (b + 1) * s_q, s_q, dtype=torch.int32, device=q.device)
    scale = d**-0.5 if softmax_scale is None else float(softmax_scale)
    factors = expanded_scale("descale", descale, (b, cache.shape[2]), q) if cache.dtype in FP8 else None
    sequences = starts, cache_seqlens, block_table, s_q
    out = latent_attention_op(q.flatten(0, -3), cache, *sequences, dv, bool(causal), scale, factors)
    return out.view(b, s_q, h_q, dv)
