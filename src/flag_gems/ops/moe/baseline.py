"""The router is timed beside softmax and topk, and the experts beside a sort and PyTorch's grouped GEMM."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from flag_gems.ops.gate.reference import gated
from flag_gems.ops.moe import cases, planner, router_planner
from flag_gems.runtime.baseline import Baseline, declare_baseline


def _softmax_then_topk(logits: Tensor, k: int, renormalize: bool, *outs: Tensor) -> tuple[Tensor, Tensor]:
    weights, ids = logits.softmax(1, dtype=torch.float32).topk(k)
    return weights / weights.sum(1, keepdim=True) if renormalize else weights, ids.int()


def _whichever_tie(results: Sequence[Tensor], logits: Tensor, *_: object) -> list[Tensor]:
    return [results[0], logits.gather(1, results[1].long())]


def _grouped(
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
    """For the ids that `_route` makes, which every expert map that it makes leaves as they are."""
    ascending, order = ids.flatten().sort()
    experts = torch.arange(len(w1), dtype=ids.dtype, device=x.device)
    ends = torch.searchsorted(ascending, experts, right=True, out_int32=True)
    rows, factors = x[order // ids.shape[1]], weights.reshape(-1, 1)[order]
    rows = (rows * factors).to(x.dtype) if weigh_input else rows
    gate, up = torch._grouped_mm(rows, w1.mT, ends).chunk(2, 1)
    terms = torch._grouped_mm(gated(gate, up, activation), w2.mT, ends)
    terms = terms if weigh_input else terms * factors
    by_slot = torch.empty_like(terms).index_copy_(0, order, terms)
    return by_slot.unflatten(0, ids.shape).sum(1).to(x.dtype)


def _route(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, expert_map: Tensor | None, *_: object
) -> None:
    """Random routing, and matrices that keep activations within fp16."""
    for matrices in (w1, w2):
        matrices.mul_(matrices.shape[2] ** -0.5)
    best, chosen = torch.randn(len(x), len(w1), device=x.device).topk(min(ids.shape[1], len(w1)))
    weights[:, : best.shape[1]] = best.softmax(1)
    ids[:, : best.shape[1]] = chosen
    if expert_map is not None:
        expert_map.copy_(torch.arange(len(expert_map)))


declare_baseline(
    router_planner.topk_softmax,
    Baseline(_softmax_then_topk, functools.partial(cases.topk_softmax, tiny=True), comparable=_whichever_tie),
)
declare_baseline(
    planner.fused_experts,
    Baseline(_grouped, functools.partial(cases.fused_experts, tiny=True), make_valid=_route),
)
