import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils.flop_counter import register_flop_formula

from flag_gems.functional.library import Gradient, LibraryOp, leave_to_pytorch
from flag_gems.functional.tracing import autocast, is_traced, obstacle
from flag_gems.ops.attention import planner
from flag_gems.runtime.specs import TensorSpec

# Scripts `view` the result, so it must lie in memory as that of the kernel that PyTorch would have run.
_STOCK_LAYOUTS = {SDPBackend.MATH.value: "contiguous", SDPBackend.EFFICIENT_ATTENTION.value: "tokens"}


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    q, k, v, mask, *ctx.options, layout = inputs
    ctx.layout = "tokens" if layout == "input" and q.is_cpu else layout
    ctx.save_for_backward(q, k, v, mask, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Any, ...]:
    if grad is None:
        return (None,) * 8
    saved = ctx.saved_tensors
    *grads, grad_mask = _attention_backward(grad, *saved, *ctx.options, ctx.layout, ctx.needs_input_grad[3])
    if grad_mask is not None:
        grad_mask = grad_mask.sum_to_size(saved[3].shape).to(saved[3].dtype)
    return *grads, grad_mask, None, None, None, None


def _backward_orders(grad: TensorSpec, q: TensorSpec, k: TensorSpec, v: TensorSpec, *rest: Any) -> list[Any]:
    return [planner.memory_order(rest[-2], x.order) for x in (q, k, v)]


_attention = LibraryOp(
    planner.attention,
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout_p, bool causal, float scale, str layout)"
    " -> (Tensor, Tensor, Tensor)",
    Gradient(_save, _backward),
    lambda q, *rest: [planner.memory_order(rest[-1], q.order)],
    tags=(torch.Tag.nondeterministic_seeded,),
)
_attention_backward = LibraryOp(
    planner.attention_backward,
    "(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor out, Tensor rows, Tensor seed,"
    " float dropout_p, bool causal, float scale, str layout, bool needs_mask)"
    " -> (Tensor, Tensor, Tensor, Tensor?)",
    orders=_backward_orders,
)


# Counted as PyTorch counts its own attention, with no discount for a causal mask.
def forward_flops(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(q[:3]) * k[2] * (q[3] + v[3])


def backward_flops(grad: torch.Size, q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(q[:3]) * k[2] * (3 * q[3] + 2 * v[3])


register_flop_formula(torch.ops.flag_gems.attention)(forward_flops)
register_flop_formula(torch.ops.flag_gems.attention_backward)(backward_flops)


def attempt_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    routed: bool = False,
) -> Tensor | None:
    """ATen's `scaled_dot_product_attention`, or None when PyTorch must compute it."""
    tensors = (query, key, value, attn_mask)
    reason = obstacle(tensors)
    if not reason and not (torch._C._get_flash_sdp_enabled() or torch._C._get_mem_efficient_sdp_enabled()):
        reason = "sdpa_kernel asks for one of PyTorch's other backends"
    operands = None if reason else _in_four_dims(*tensors, enable_gqa)
    if operands is None:
        leave_to_pytorch(planner.attention, reason or "shapes do not broadcast")
        return None
    if scale is None:
        scale = 1 / math.sqrt(max(int(query.shape[-1]), 1))
    layout = _stock_layout(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    results = _attention.attempt(*operands, float(dropout_p), is_causal, float(scale), layout, routed=routed)
    if results is None:
        return None
    out = results[0]
    if layout == "contiguous" and out.requires_grad:
        out = out.clone()  # PyTorch's composed path lets a script overwrite the result; backward reads ours.
    if query.ndim == key.ndim == 4:
        return out
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3])
    return out.view(*batch, *out.shape[-min(3, max(query.ndim, key.ndim)) :])


def _stock_layout(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, grouped: bool
) -> str:
    if is_traced(q) or not (q.is_cuda or q.is_cpu):
        return "input" if q.ndim == 4 else "contiguous"
    try:
        backend = torch._fused_sdp_choice(q, k, v, mask, dropout_p, causal, enable_gqa=grouped)
    except (RuntimeError, IndexError):  # Invalid input, which the planner declines.
        return "contiguous"
    return _STOCK_LAYOUTS.get(backend, "input")


def _in_four_dims(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool
) -> Sequence[Any] | None:
    """(batch, heads, length, dim) views, with the batch expanded; None if the shapes do not broadcast."""
    if q.ndim == k.ndim == v.ndim == 4:
        (q_batch, heads, _, _), (k_batch, k_heads, _, _), (v_batch, v_heads, _, _) = q.shape, k.shape, v.shape
        if q_batch == k_batch == v_batch and k_heads == v_heads:
            return (q, k, v, mask) if grouped or k_heads in (1, heads) else None
    rank = max(q.ndim, k.ndim)
    if min(q.ndim, k.ndim, v.ndim) < 2 + grouped or v.ndim > rank:
        return None
    if mask is not None and not 2 <= mask.ndim <= rank:
        return None
    q, k, v = (x[(None,) * (4 - x.ndim)] for x in (q, k, v))
    if not grouped and k.shape[-3] not in (1, q.shape[-3]):
        return None
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3])
        v = v.expand(*batch, k.shape[-3], -1, -1)
        return [
            x if x is None else x[(None,) * (3 - x.ndim)].expand(*batch, -1, -1, -1).flatten(0, -4)
            for x in (q, k, v, mask)
        ]
    except RuntimeError:
        return None


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` on Triton, with or without `enable()`."""
    query, key, value, attn_mask = autocast(query, key, value, attn_mask)
    args = (query, key, value, attn_mask, dropout_p, is_causal)
    overload = torch.ops.aten.scaled_dot_product_attention.default
    if torch.compiler.is_dynamo_compiling():  # It would not trace the checks, and needs none of them.
        return overload(*args, scale=scale, enable_gqa=enable_gqa)
    out = attempt_attention(*args, scale, enable_gqa)
    return overload.decompose(*args, scale=scale, enable_gqa=enable_gqa) if out is None else out
