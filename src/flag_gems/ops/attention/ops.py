"""Attention on (batch, heads, length, dim), with causal masks aligned top-left as in SDPA."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils.flop_counter import register_flop_formula

from flag_gems.ops.attention import growth, launches, reference, workloads
from flag_gems.ops.attention.call import (
    Call,
    Gradients,
    check,
    check_saved,
    gradient_orders,
    new_gradients,
    new_result,
    result_orders,
)
from flag_gems.runtime import calls
from flag_gems.runtime.calls import leave_to_pytorch
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import Gradient, Named, declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Adapter
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.torch_adapter import is_efficient_sdp_enabled, is_flash_sdp_enabled
from flag_gems.runtime.tracing import autocast, is_plain_eager, is_traced, obstacle

# Scripts `view` the result, so it must lie in memory as that of the kernel that PyTorch would have run.
_STOCK_LAYOUTS = {SDPBackend.MATH.value: "contiguous", SDPBackend.EFFICIENT_ATTENTION.value: "tokens"}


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
    weighs_speed: bool | None = None,
) -> Tensor | None:
    """ATen's `scaled_dot_product_attention`, or None when PyTorch must compute it.

    `weighs_speed` is None for a call of our own function.
    """
    if dropout_p and weighs_speed is not None:
        weighs_speed = calls.settings.auto  # Random draws are PyTorch's in the interpreter too.
    tensors = (query, key, value, attn_mask)
    is_plain = is_plain_eager(tensors) and not (query.is_nested or key.is_nested or value.is_nested)
    reason = None if is_plain else obstacle(tensors)
    if not reason and not (is_flash_sdp_enabled() or is_efficient_sdp_enabled()):
        reason = "sdpa_kernel asks for one of PyTorch's other backends"
    operands = None if reason else _in_four_dims(*tensors, enable_gqa)
    if operands is None:
        leave_to_pytorch(attention_op, reason or "shapes do not broadcast")
        return None
    if scale is None:
        scale = 1 / math.sqrt(int(query.shape[-1]) or 1)
    if (is_plain or not is_traced(query)) and (query.is_cuda or query.is_cpu):
        layout = _stock_layout(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    else:
        layout = "input" if query.ndim == 4 else "contiguous"
    results = attention_op.attempt(
        *operands,
        float(dropout_p),
        is_causal,
        float(scale),
        layout,
        weighs_speed=bool(weighs_speed),
        is_plain=is_plain,
    )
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
    try:
        backend = torch._fused_sdp_choice(q, k, v, mask, dropout_p, causal, enable_gqa=grouped)
    except (RuntimeError, IndexError):  # Invalid input, which the planner declines.
        return "contiguous"
    return _STOCK_LAYOUTS.get(backend, "input")


def _in_four_dims(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool
) -> Sequence[Any] | None:
    """(batch, heads, length, dim) views, with the batch expanded; None if the shapes do not broadcast."""
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    is_four_dims = len(q_shape) == len(k_shape) == len(v_shape) == 4
    if is_four_dims and q_shape[0] == k_shape[0] == v_shape[0] and k_shape[1] == v_shape[1]:
        return (q, k, v, mask) if grouped or k_shape[1] in (1, q_shape[1]) else None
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


def _save(call: Any, out: Tensor, rows: Tensor, seed: Tensor) -> Named:
    inputs = {"q": call.q, "k": call.k, "v": call.v, "mask": call.mask}
    layout = "tokens" if call.layout == "input" and call.q.is_cpu else call.layout
    return inputs | {"out": out, "rows": rows, "seed": seed, "layout": layout}


def _gradients(saved: Any, needs: Any, grad: Tensor) -> Named:
    tensors = saved.q, saved.k, saved.v, saved.mask, saved.out, saved.rows, saved.seed
    options = saved.dropout_p, saved.causal, saved.scale, saved.layout
    q, k, v, mask = attention_backward_op(grad, *tensors, *options, needs.mask)
    if mask is not None:
        mask = mask.sum_to_size(saved.mask.shape).to(saved.mask.dtype)
    return {"q": q, "k": k, "v": v, "mask": mask}


@declare(
    "attention",
    aten=("scaled_dot_product_attention",),
    aliases=(
        "*scaled_dot_product*attention*",
        "*flash_attention*",
        "*efficient_attention*",
        "*cudnn_attention*",
    ),
    reference=reference.attention,
    cases=workloads.attention,
    growth=growth.of_sdpa,
    is_random=lambda q, k, v, mask, dropout_p, *_: dropout_p > 0,
    adapter=Adapter({"scaled_dot_product_attention": attempt_attention}),
    gradient=Gradient(_save, _gradients),
    orders=result_orders,
    backward_arguments=lambda call, out, rows, seed: (
        *(out, call.q, call.k, call.v, call.mask, out, rows, seed),
        *(call.dropout_p, call.causal, call.scale, call.layout, False),
    ),
    may_do_less=True,
)
def attention_op(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    mask: TensorSpec | None,
    dropout_p: float,
    causal: bool,
    scale: float,
    layout: str,
) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    """Returns the result, and for backward each row's softmax statistics and the dropout seed."""
    call = _call(ctx, q, k, v, mask, dropout_p, causal, scale)
    out = new_result(ctx, call, layout)
    rows = ctx.empty((call.planes, *q.shape[:3]), torch.float32)
    seed = ctx.seed() if dropout_p else ctx.empty((0,), torch.int64)
    _weigh_against_stock(ctx, layout)
    launches.forward(ctx, call, out, rows, seed=seed)
    return out, rows, seed


@declare(
    "attention_backward",
    reference=reference.attention_backward,
    cases=workloads.attention_backward,
    is_random=lambda grad, q, k, v, mask, out, rows, seed, dropout_p, *_: dropout_p > 0,
    custom_op=True,
    orders=gradient_orders,
)
def attention_backward_op(
    ctx: Context,
    grad: TensorSpec,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    mask: TensorSpec | None,
    out: TensorSpec,
    rows: TensorSpec,
    seed: TensorSpec,
    dropout_p: float,
    causal: bool,
    scale: float,
    layout: str,
    needs_mask: bool,
) -> tuple[TensorSpec, TensorSpec, TensorSpec, TensorSpec | None]:
    """Gradients of q, k, v and, not yet summed over its broadcast dimensions, of an additive mask."""
    call = _call(ctx, q, k, v, mask, dropout_p, causal, scale)
    check_saved(call, grad, out, rows)
    require(
        (seed.shape, seed.dtype) == ((int(dropout_p > 0),), torch.int64), "the seed is not the forward pass's"
    )
    grad_q, grad_k, grad_v = new_gradients(ctx, call, layout)
    grad_mask = ctx.empty((*q.shape[:3], k.shape[2]), torch.float32) if mask and needs_mask else None
    grads = Gradients(grad_q, grad_k, grad_v, grad_mask)
    _weigh_against_stock(ctx, layout)
    launches.backward(ctx, call, grad, out, rows, grads, seed=seed)
    return grad_q, grad_k, grad_v, grad_mask


def is_unfused_in_stock(layout: str) -> bool:
    """Only PyTorch's math backend, which writes out every score, gives a contiguous result."""
    return layout == "contiguous"


def _weigh_against_stock(ctx: Context, layout: str) -> None:
    if is_unfused_in_stock(layout):
        ctx.does_less, ctx.class_suffix = True, " unfused"


def _call(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    mask: TensorSpec | None,
    dropout_p: float,
    causal: bool,
    scale: float,
) -> Call:
    call = Call(q, k, v, scale, mask, dropout_p, right=0 if causal else None)
    check(ctx, call)
    require(not (mask and causal), "both a mask and is_causal")
    return call


# Counted as PyTorch counts its own attention, with no discount for a causal mask.
def forward_flops(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(q[:3]) * k[2] * (q[3] + v[3])


def backward_flops(grad: torch.Size, q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(q[:3]) * k[2] * (3 * q[3] + 2 * v[3])


register_flop_formula(torch.ops.flag_gems.attention)(forward_flops)
register_flop_formula(torch.ops.flag_gems.attention_backward)(backward_flops)


@attention_op.public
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
