"""The router is timed beside softmax and topk, and the experts beside a sort and PyTorch's grouped GEMM."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.ops.gate.ops import gated_reference
from flag_gems.ops.moe.reference import Gate
from flag_gems.ops.moe.workloads import (
    biased_experts,
    biased_experts_backward,
    fused_experts,
    topk_softmax,
    trained_experts,
    trained_experts_backward,
)
from flag_gems.runtime import calls
from flag_gems.runtime.baseline import (
    Baseline,
    Call,
    Implementation,
    Work,
    backward_call,
    declare_baseline,
    never,
    plain_baseline,
)
from flag_gems.runtime.specs import TensorSpec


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
    terms = torch._grouped_mm(gated_reference(gate, up, activation), w2.mT, ends)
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


def _chosen_experts(
    work: Work,
    x: TensorSpec,
    w1: TensorSpec,
    w2: TensorSpec,
    weights: TensorSpec,
    ids: TensorSpec,
    *_: object,
) -> Work:
    """An expert that no token chooses is not read. This is their expected share under `_route`."""
    idle = max(1 - ids.shape[1] / w1.shape[0], 0) ** x.shape[0]
    return replace(work, read=work.read - round(idle * (w1.nbytes + w2.nbytes)))


declare_baseline(
    OPS["topk_softmax"],
    Baseline(_softmax_then_topk, functools.partial(topk_softmax, tiny=True), comparable=_whichever_tie),
)
declare_baseline(OPS["moe_sum"], plain_baseline(OPS["moe_sum"]))


def _random_ids(ids: Tensor, experts: int, *_: object) -> None:
    ids.random_(experts)


declare_baseline(
    OPS["moe_align_block_size"],
    plain_baseline(OPS["moe_align_block_size"], make_valid=_random_ids, times_stock=never),
)
declare_baseline(
    OPS["fused_experts"],
    Baseline(_grouped, functools.partial(fused_experts, tiny=True), make_valid=_route, work=_chosen_experts),
)


def _save_forward(grad: Tensor, projected: Tensor, wanted: Any, *args: Any) -> None:
    _route(*args)
    if not grad.is_meta:
        projected.copy_(calls.run(OPS["trained_experts"], *args)[1])


def _bind_backward(forward: Implementation, grad: Tensor, projected: Tensor, wanted: Any, *args: Any) -> Call:
    x, w1, w2, weights, *rest = args
    return backward_call(lambda *learned: forward(*learned, *rest), (x, w1, w2, weights), (grad,))


declare_baseline(
    OPS["trained_experts"],
    Baseline(
        _grouped, functools.partial(trained_experts, tiny=True), make_valid=_route, work=_chosen_experts
    ),
)
declare_baseline(
    OPS["trained_experts_backward"],
    Baseline(
        _grouped,
        functools.partial(trained_experts_backward, tiny=True),
        make_valid=_save_forward,
        bind=_bind_backward,
    ),
)


def _grouped_with_bias(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, bias: Tensor | None, *gate: Any
) -> Tensor:
    ascending, order = ids.flatten().sort()
    experts = torch.arange(len(w1), dtype=ids.dtype, device=x.device)
    ends = torch.searchsorted(ascending, experts, right=True, out_int32=True)
    both = torch._grouped_mm(x[order // ids.shape[1]], w1.mT, ends)
    if bias is not None:  # By a matmul, since the gradient of indexing sums in 16 bits.
        both = torch.addmm(both, (ascending.unsqueeze(1) == experts).to(x.dtype), bias)
    hidden = Gate(*gate).forward(both)
    terms = torch._grouped_mm(hidden, w2.mT, ends) * weights.reshape(-1, 1)[order]
    return torch.empty_like(terms).index_copy_(0, order, terms).unflatten(0, ids.shape).sum(1).to(x.dtype)


def _route_biased(*args: Any) -> None:
    x, w1, w2, weights, ids, *_ = args
    _route(x, w1, w2, weights, ids, None)


def _save_biased_forward(grad: Tensor, projected: Tensor, wanted: Any, *args: Any) -> None:
    _route_biased(*args)
    if not grad.is_meta:
        projected.copy_(calls.run(OPS["biased_experts"], *args)[1])


def _bind_biased_backward(
    forward: Implementation, grad: Tensor, projected: Tensor, wanted: Any, *args: Any
) -> Call:
    x, w1, w2, weights, ids, bias, *gate = args

    def run(x: Tensor, w1: Tensor, w2: Tensor, bias: Tensor, weights: Tensor) -> Any:
        return forward(x, w1, w2, weights, ids, bias, *gate)

    return backward_call(run, (x, w1, w2, bias, weights), (grad,))


declare_baseline(
    OPS["biased_experts"],
    Baseline(
        _grouped_with_bias,
        functools.partial(biased_experts, tiny=True),
        make_valid=_route_biased,
        work=_chosen_experts,
    ),
)
declare_baseline(
    OPS["biased_experts_backward"],
    Baseline(
        _grouped_with_bias,
        functools.partial(biased_experts_backward, tiny=True),
        make_valid=_save_biased_forward,
        bind=_bind_biased_backward,
    ),
)
