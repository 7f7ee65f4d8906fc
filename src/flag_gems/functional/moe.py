"""A mixture of experts, with vLLM's arguments and layouts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flag_gems.functional.inference import refused_gradient
from flag_gems.functional.library import LibraryOp, attempt_in_place, leave_to_pytorch, needs_grad
from flag_gems.ops.gate.reference import ACTIVATIONS
from flag_gems.ops.moe import planner, router_planner

_router = LibraryOp(
    router_planner.topk_softmax, "(Tensor logits, int k, bool renormalize) -> (Tensor, Tensor, Tensor)"
)
_experts = LibraryOp(
    planner.fused_experts,
    "(Tensor x, Tensor w1, Tensor w2, Tensor weights, Tensor ids, Tensor? expert_map, str activation, "
    "bool weigh_input) -> Tensor",
    refused_gradient("fused_experts_impl", "train with torch._grouped_mm, which enable() runs on Triton"),
)


def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
) -> None:
    """Fills the first three, of (tokens, k), from the softmax of `gating_output`, of (tokens, experts)."""
    _check("gating_output", gating_output, ("tokens", "experts"))
    tokens, experts = gating_output.shape
    _check("topk_weights", topk_weights, (tokens, "k"))
    k = topk_weights.shape[1]
    _check("topk_indices", topk_indices, (tokens, k), integer=True)
    _check("token_expert_indices", token_expert_indices, (tokens, k), integer=True)
    if not 0 < k <= experts:
        raise ValueError(f"topk_weights asks for {k} experts of {experts}; k must be from 1 to {experts}")

    args, outs = (gating_output, k, bool(renormalize)), (topk_weights, topk_indices, token_expert_indices)
    if needs_grad(args):
        leave_to_pytorch(_router.op, "a gradient is wanted")
        _router.op.reference(*args, *outs)
    elif not attempt_in_place(_router.op, outs, *args, *outs):
        for out, result in zip(outs, _router(*args), strict=True):
            out.copy_(result)


def fused_experts_impl(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool = False,
    activation: str = "silu",
    apply_router_weight_on_input: bool = False,
    *,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    **options: object,
) -> Tensor:
    """Each token's weighted sum of `w2[e] @ (activation(gate) * up)`, where `gate, up = w1[e] @ token`.

    An id that names no expert adds nothing. vLLM's other options may be passed as None or False.
    """
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"fused_experts_impl does not support {name}")
    if activation not in ACTIVATIONS:
        raise NotImplementedError(f"activation is {activation!r}; it must be one of {', '.join(ACTIVATIONS)}")
    _check("hidden_states", hidden_states, ("tokens", "hidden"))
    tokens, width = hidden_states.shape
    _check("w2", w2, ("experts", width, "intermediate"))
    _check("w1", w1, (w2.shape[0], 2 * w2.shape[2], width))
    _check("topk_ids", topk_ids, (tokens, "k"), integer=True)
    _check("topk_weights", topk_weights, topk_ids.shape)
    if not hidden_states.dtype == w1.dtype == w2.dtype:
        raise TypeError(
            f"hidden_states, w1 and w2 must share a dtype: {hidden_states.dtype}, {w1.dtype}, {w2.dtype}"
        )
    if expert_map is not None:
        length = "global experts" if global_num_experts == -1 else global_num_experts
        _check("expert_map", expert_map, (length,), integer=True)
    elif global_num_experts not in (-1, w1.shape[0]):
        raise ValueError(f"global_num_experts is {global_num_experts} and w1 has {len(w1)}; pass expert_map")

    weigh_input = bool(apply_router_weight_on_input)
    args = hidden_states, w1, w2, topk_weights, topk_ids, expert_map, activation, weigh_input
    if not inplace:
        return _experts(*args)
    if not attempt_in_place(_experts.op, [hidden_states], *args, True):
        hidden_states.copy_(_experts(*args))
    return hidden_states


def _check(name: str, x: Tensor, shape: Sequence[int | str], integer: bool = False) -> None:
    """A word in `shape` stands for any size."""
    sizes = zip(x.shape, shape, strict=False)
    if x.ndim != len(shape) or any(not isinstance(wanted, str) and size != wanted for size, wanted in sizes):
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be ({', '.join(map(str, shape))})")
    if not (x.dtype in (torch.int32, torch.int64) if integer else x.is_floating_point() and x.itemsize > 1):
        accepted = "int32 or int64" if integer else "a floating type of 16 bits or more"
        raise TypeError(f"{name} is {x.dtype}; it must be {accepted}")
