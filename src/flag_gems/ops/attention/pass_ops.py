"""Attention's two passes apart, for a caller with an autograd function of its own."""

import math

import torch
from torch import Tensor

from flag_gems.ops.attention.call import keeps_peaks
from flag_gems.ops.attention.ops import attention_backward_op, attention_op
from flag_gems.ops.attention.programmable_ops import default_scale

_Options = tuple[float, bool, float, str]


@attention_op.public
def scaled_dot_product_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor]:
    """The result, and log2 of each row's sum of exponentials, as (batch, heads, queries)."""
    options = _options(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    out, rows, _ = attention_op(query, key, value, attn_mask, *options)
    return out, rows[0] if len(rows) == 1 else rows[0].add(rows[1], alpha=1 / math.log(2))


@attention_backward_op.public
def scaled_dot_product_attention_backward(
    do: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    o: Tensor,
    M: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value, which have none of their own. `o` and `M` are forward's."""
    options = _options(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if not (do.shape == o.shape == (*M.shape, value.shape[3]) and M.shape == query.shape[:3]):
        found = ", ".join(str(tuple(x.shape)) for x in (do, o, M))
        raise ValueError(
            f"do and o must have the shape of the forward pass's result, and M its; found {found}"
        )
    inputs, seed = (query, key, value, attn_mask), M.new_empty(0, dtype=torch.int64)
    with torch.no_grad():
        if attn_mask is not None and attn_mask.dtype != torch.bool:
            # Beside a row that such a mask fills with its least value, M has lost the sum.
            _, rows, _ = attention_op(*inputs, *options)
        elif keeps_peaks(query.dtype, None, options[2]):
            rows = torch.stack([torch.zeros_like(M), M * math.log(2)])
        else:
            rows = M[None].contiguous()
        return attention_backward_op(do, *inputs, o, rows, seed, *options, False)[:3]


def _options(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> _Options:
    if dropout_p:
        raise NotImplementedError("the separate passes have no dropout; scaled_dot_product_attention has")
    if causal and mask is not None:
        raise ValueError("attn_mask and is_causal exclude each other")
    fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and q.shape[::3] == k.shape[::3]
    if not fits or (q.shape[1] % max(k.shape[1], 1) if grouped else k.shape[1] not in (1, q.shape[1])):
        raise ValueError(
            "query, key and value must be (batch, heads, length, dim), with equal heads unless enable_gqa; "
            f"found {', '.join(str(tuple(x.shape)) for x in (q, k, v))}"
        )
    return 0.0, bool(causal), default_scale(q) if scale is None else float(scale), "input"
