"""Attention with a window, a cap, ALiBi, sinks and a user's hooks."""

from collections.abc import Sequence

import torch

from flag_gems.ops.attention import hooks as hook_sets
from flag_gems.ops.attention import launches, option_cases, option_reference, tiles
from flag_gems.ops.attention.call import Call, check, check_saved
from flag_gems.ops.attention.planner import has_one_query, memory_order
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec

_FIELDS = len(tiles.CONFIG_FIELDS)


@declare(
    "programmable_attention",
    reference=option_reference.programmable,
    cases=option_cases.programmable,
    is_decoding=has_one_query,
    backward_arguments=lambda results, *args: (results[0], None, results[0], results[2], False, *args),
    may_do_less=True,
)
def programmable_attention(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    slopes: TensorSpec | None,
    sinks: TensorSpec | None,
    mask: TensorSpec | None,
    left: int | None,
    right: int | None,
    offset: int,
    softcap: float | None,
    scale: float,
    hooks: str | None,
    config: Sequence[int] | None,
    layout: str,
) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    """Returns the result, each row's log-sum-exp, and its statistics for backward.

    `config` has `tiles.CONFIG_FIELDS` for the forward pass, and then for the backward pass.
    """
    own = (config or ())[:_FIELDS]
    call = Call(
        q,
        k,
        v,
        scale,
        mask,
        0,
        left,
        right,
        offset,
        softcap,
        slopes,
        sinks,
        hook_sets.named(hooks),
        None,
        own,
    )
    check(ctx, call)
    out = ctx.empty((*q.shape[:3], v.shape[3]), q.dtype, memory_order(layout, q.order))
    lse, rows = ctx.empty(q.shape[:3], torch.float32), ctx.empty((call.planes, *q.shape[:3]), torch.float32)
    # PyTorch has no fused kernel that changes scores, and under a mask it computes every tile.
    ctx.does_less = call.changes_scores or call.sinks is not None or launches.skips_many_tiles(call)
    launches.forward(ctx, call, out, rows, lse=lse)
    return out, lse, rows


@declare(
    "programmable_attention_backward",
    reference=option_reference.programmable_backward,
    cases=option_cases.programmable_backward,
)
def programmable_attention_backward(
    ctx: Context,
    grad: TensorSpec,
    grad_lse: TensorSpec | None,
    out: TensorSpec,
    rows: TensorSpec,
    needs_slopes: bool,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    slopes: TensorSpec | None,
    sinks: TensorSpec | None,
    mask: TensorSpec | None,
    left: int | None,
    right: int | None,
    offset: int,
    softcap: float | None,
    scale: float,
    hooks: str | None,
    config: Sequence[int] | None,
    layout: str,
) -> tuple[TensorSpec, TensorSpec, TensorSpec, TensorSpec | None, TensorSpec | None]:
    """Gradients of q, k and v; and those of the slopes and the sinks, as a term for each query."""
    own = (config or ())[_FIELDS:]
    call = Call(
        q,
        k,
        v,
        scale,
        mask,
        0,
        left,
        right,
        offset,
        softcap,
        slopes,
        sinks,
        hook_sets.named(hooks),
        None,
        own,
    )
    check(ctx, call)
    check_saved(call, grad, out, rows)
    require(not grad_lse or grad_lse.shape == q.shape[:3], "grad_lse has another shape")
    grad_q, grad_k, grad_v = (ctx.empty(x.shape, x.dtype, memory_order(layout, x.order)) for x in (q, k, v))
    of_slopes, of_sinks = (
        ctx.empty(q.shape[:3], torch.float32) if x else None for x in (needs_slopes and slopes, sinks)
    )
    grads = launches.Gradients(grad_q, grad_k, grad_v, slopes=of_slopes, sinks=of_sinks)
    launches.backward(ctx, call, grad, out, rows, grads, grad_lse=grad_lse)
    return grad_q, grad_k, grad_v, of_slopes, of_sinks
