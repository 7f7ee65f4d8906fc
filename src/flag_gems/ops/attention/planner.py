"""Attention on (batch, heads, length, dim), with causal masks aligned top-left as in SDPA."""

import torch

from flag_gems.ops.attention import cases, launches, reference
from flag_gems.ops.attention.call import Call, check, check_saved
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec


def memory_order(layout: str, like: tuple[int, ...]) -> tuple[int, ...]:
    """A result's order in memory: "contiguous", "tokens" (heads inside tokens) or "input" (`like`)."""
    if layout == "input":
        return (*(dim for dim in like if dim != 3), 3)
    return (0, 2, 1, 3) if layout == "tokens" else (0, 1, 2, 3)


def has_one_query(q: torch.Tensor, *_: object) -> bool:
    return q.shape[2:3] == (1,)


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
    cases=cases.attention,
    is_decoding=has_one_query,
    is_random=lambda q, k, v, mask, dropout_p, *_: dropout_p > 0,
    backward_arguments=lambda results, *args: (results[0], *args[:4], *results, *args[4:], False),
    may_do_less=True,
)
def attention(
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
    out = ctx.empty((*q.shape[:3], v.shape[3]), q.dtype, memory_order(layout, q.order))
    rows = ctx.empty((call.planes, *q.shape[:3]), torch.float32)
    seed = ctx.seed() if dropout_p else ctx.empty((0,), torch.int64)
    _weigh_against_stock(ctx, layout)
    launches.forward(ctx, call, out, rows, seed=seed)
    return out, rows, seed


@declare(
    "attention_backward",
    reference=reference.attention_backward,
    cases=cases.attention_backward,
    is_random=lambda grad, q, k, v, mask, out, rows, seed, dropout_p, *_: dropout_p > 0,
)
def attention_backward(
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
    grad_q, grad_k, grad_v = (ctx.empty(x.shape, x.dtype, memory_order(layout, x.order)) for x in (q, k, v))
    grad_mask = ctx.empty((*q.shape[:3], k.shape[2]), torch.float32) if mask and needs_mask else None
    grads = launches.Gradients(grad_q, grad_k, grad_v, grad_mask)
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
