"""A call of attention on PyTorch's FlexAttention, for the benchmarks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.attention.reference import Attention
from flag_gems.runtime.baseline import Implementation, compiled


def attend(call: Attention) -> Tensor:
    if call.hooks.given or (call.mask is not None and call.mask.dtype != torch.bool):
        raise NotImplementedError("it is set up for neither hooks nor an additive mask")
    blocks = _block_mask(
        (call.q.shape[2], call.k.shape[2]),
        call.q.device,
        call.offset,
        call.left,
        call.right,
        call.mask,
        call.q_segments,
        call.k_segments,
    )
    score_mod = _score_mod(call.offset, call.softcap, call.slopes)
    flex = functools.partial(
        _compiled(), call.q, call.k, call.v, score_mod, blocks, call.scale, enable_gqa=True
    )
    if call.sinks is None:
        return flex()
    out, lse = flex(return_lse=True)
    return _with_sinks(out, lse, call.sinks)


@functools.cache
def _compiled() -> Implementation:
    from torch.nn.attention.flex_attention import flex_attention

    return compiled(flex_attention)


@compiled
def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    return (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(out.dtype)


def _score_mod(offset: int, softcap: float | None, slopes: Tensor | None) -> Callable[..., Tensor]:
    def changed(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, col: Tensor) -> Tensor:
        if softcap:
            score = torch.tanh(score / softcap) * softcap
        if slopes is not None:
            score = (
                score
                - (slopes[head] if slopes.ndim == 1 else slopes[batch, head]) * (col - row - offset).abs()
            )
        return score

    return changed


@functools.lru_cache(1)  # A model makes it once for all its layers, so that is not timed.
def _block_mask(
    lengths: tuple[int, int],
    device: torch.device,
    offset: int,
    left: int | None,
    right: int | None,
    mask: Tensor | None,
    q_segments: Tensor | None,
    k_segments: Tensor | None,
) -> Any:
    from torch.nn.attention.flex_attention import and_masks, create_block_mask

    rules: list[Callable[..., Tensor]] = []
    if left is not None:
        rules.append(lambda batch, head, row, col: col >= row + offset - left)
    if right is not None:
        rules.append(lambda batch, head, row, col: col <= row + offset + right)
    if mask is not None:
        seen = mask.expand(-1, -1, *lengths)
        rules.append(lambda batch, head, row, col: seen[batch % len(seen), head % seen.shape[1], row, col])
    if q_segments is not None and k_segments is not None:
        rules.append(lambda batch, head, row, col: q_segments[batch, row] == k_segments[batch, col])
    if not rules:
        return None
    batch = max((len(x) for x in (mask, q_segments) if x is not None), default=1)
    heads = 1 if mask is None else mask.shape[1]
    return create_block_mask(and_masks(*rules), batch, heads, *lengths, str(device))
