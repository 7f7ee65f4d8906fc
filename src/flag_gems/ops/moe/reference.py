"""The router and the experts in PyTorch. No shape depends on data, so these can be traced."""

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.gate.reference import gated
from flag_gems.ops.tile.dtypes import math_dtype


def topk_softmax(logits: Tensor, k: int, renormalize: bool, *outs: Tensor) -> tuple[Tensor, ...]:
    logits, tokens = logits.to(math_dtype(logits.dtype)), logits.shape[0]
    ids = logits.sort(dim=1, descending=True, stable=True).indices[:, :k]
    weights = logits.gather(1, ids).softmax(1) if renormalize else logits.softmax(1).gather(1, ids)
    sources = torch.arange(k * tokens, dtype=torch.int32, device=logits.device).view(k, tokens).T
    results = weights, ids.int(), sources
    return tuple(map(Tensor.copy_, outs, results)) if outs else results


def fused_experts(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    activation: str,
    weigh_input: bool,
    inplace: bool = False,
) -> Tensor:
    """Every expert takes every token, and what was not asked for is dropped."""
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = F.pad(expert_map, (0, 1), value=-1)[torch.where(known, ids, -1)]
    total = torch.zeros_like(x, dtype=math_dtype(x.dtype))
    weights = weights.to(total.dtype).unsqueeze(2)
    rows = (x.unsqueeze(1) * weights).to(x.dtype) if weigh_input else x.unsqueeze(1)
    for expert in range(w1.shape[0]):
        gate, up = F.linear(rows, w1[expert]).tensor_split(2, dim=2)
        terms = F.linear(gated(gate, up, activation), w2[expert]).to(total.dtype)
        chosen = (ids == expert).unsqueeze(2)
        total = total + torch.where(chosen, terms if weigh_input else terms * weights, 0).sum(1)
    return x.copy_(total) if inplace else total.to(x.dtype)
