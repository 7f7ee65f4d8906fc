"""Attention on packed sequences, with vLLM's arguments. A sequence's last query is at its last key."""

import numbers
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.attention import launches, packing, reference, workloads
from flag_gems.ops.attention.cache_ops import expanded_scale
from flag_gems.ops.attention.call import FP8, Gradients, check_saved
from flag_gems.ops.attention.packing import as_batch
from flag_gems.ops.attention.paged_ops import fp8_attention_op
from flag_gems.ops.attention.programmable_ops import (
    default_scale,
    gradients_with_options,
    save_with_options,
    window_sides,
)
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import Gradient, Named, SymInt, declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tracing import autocast, is_traced
from flag_gems.templates.sizes import power_of_two


def _gradients(saved: Any, needs: Any, grad: Tensor | None, grad_lse: Tensor | None) -> Named:
    if saved.table is not None:
        raise NotImplementedError("flash_attn_varlen_func has no gradient with a block_table")
    if needs.slopes and saved.slopes.ndim > 1:
        raise NotImplementedError(
            "flash_attn_varlen_func has a gradient only for alibi_slopes of shape (heads,)"
        )
    return gradients_with_options(varlen_backward_op, saved, needs, grad, grad_lse)


@declare(
    "varlen_attention",
    reference=reference.varlen,
    writes=("out",),
    cases=workloads.varlen,
    gradient=Gradient(save_with_options, _gradients),
    falls_back=False,
)
def varlen_op(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    slopes: TensorSpec | None,
    sinks: TensorSpec | None,
    q_starts: TensorSpec,
    k_bounds: TensorSpec,
    table: TensorSpec | None,
    most_queries: SymInt,
    most_keys: SymInt,
    left: int | None,
    right: int | None,
    softcap: float | None,
    scale: float,
    deterministic: bool = False,
    out: TensorSpec | None = None,
) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    """Returns the result, the log-sum-exp as (heads, tokens), and statistics for backward.

    `k_bounds` has where each sequence's keys start or, with a `table` of pages, how many they are.
    `deterministic` is for the backward pass.
    """
    sequences = packing.sequences_of(ctx, q_starts, k_bounds, table, most_queries, most_keys)
    call = packing.call_of(
        ctx, q, k, v, scale, sequences, slopes=slopes, sinks=sinks, left=left, right=right, softcap=softcap
    )
    return packing.forward(ctx, call, sequences, out)


@declare(
    "varlen_attention_backward",
    reference=reference.varlen_backward,
    cases=workloads.varlen_backward,
    custom_op=True,
)
def varlen_backward_op(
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
    q_starts: TensorSpec,
    k_bounds: TensorSpec,
    table: TensorSpec | None,
    most_queries: SymInt,
    most_keys: SymInt,
    left: int | None,
    right: int | None,
    softcap: float | None,
    scale: float,
    deterministic: bool = False,
) -> tuple[TensorSpec, TensorSpec, TensorSpec, TensorSpec | None, TensorSpec | None]:
    """Gradients of q, k and v; and those of the slopes and the sinks, as (heads, tokens) terms."""
    require(table is None, "pages have no gradient")
    sequences = packing.sequences_of(ctx, q_starts, k_bounds, table, most_queries, most_keys)
    call = packing.call_of(
        ctx, q, k, v, scale, sequences, slopes=slopes, sinks=sinks, left=left, right=right, softcap=softcap
    )
    call = replace(call, deterministic=deterministic)
    check_saved(call, as_batch(grad), as_batch(out), rows)
    terms = (q.shape[1], q.shape[0])
    require(not grad_lse or grad_lse.shape == terms, "grad_lse has another shape")
    grad_q, grad_k, grad_v = (ctx.empty(x.shape, x.dtype) for x in (q, k, v))
    of_slopes, of_sinks = (
        ctx.empty(terms, torch.float32) if x else None for x in (needs_slopes and slopes, sinks)
    )
    grads = Gradients(as_batch(grad_q), as_batch(grad_k), as_batch(grad_v), None, of_slopes, of_sinks)
    launches.backward(ctx, call, as_batch(grad), as_batch(out), rows, grads, grad_lse=grad_lse)
    return grad_q, grad_k, grad_v, of_slopes, of_sinks


_HINTS = ("scheduler_metadata", "num_splits", "fa_version")
"""They choose among another library's kernels, and change no result."""
_DESCALES = ("q_descale", "k_descale", "v_descale")
"""They apply to FP8 alone, but vLLM passes them with every dtype."""
_NEUTRAL = {"cp_world_size": 1, "cp_rank": 0}


@varlen_op.public
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | list[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    *,
    s_aux: Tensor | None = None,
    **options: Any,
) -> Any:
    """Attention on sequences packed as (tokens, heads, dim); each one's last query is at its last key.

    k and v are packed at `cu_seqlens_k`; or they are (blocks, block_size, heads, dim), and each sequence has
    `seqused_k` keys in the blocks of its row of `block_table`, or with no table in a block of its own.
    `s_aux` holds a sink for each head. An FP8 cache is multiplied by `k_descale` and `v_descale`.
    """
    _refuse(
        {
            "q_v": q_v,
            "dropout_p": dropout_p or None,
            "return_attn_probs": return_attn_probs or None,
            **options,
        }
    )
    if block_table is None and seqused_k is not None and k.ndim == 4:
        block_table = torch.arange(k.shape[0], dtype=torch.int32, device=k.device)[:, None]
    most_keys = k.shape[0] if block_table is None else block_table.shape[-1] * k.shape[1]
    max_seqlen_q = _longest("max_seqlen_q", max_seqlen_q, q.shape[0])
    max_seqlen_k = _longest("max_seqlen_k", max_seqlen_k, most_keys)
    if not torch.compiler.is_compiling():
        # They only guide the plan, which would otherwise be made anew at each step of decoding.
        max_seqlen_q, max_seqlen_k = power_of_two(max_seqlen_q), power_of_two(max_seqlen_k)
    q, k, v = autocast(q, k, v) if block_table is None else (q, k, v)
    op = varlen_op
    last: tuple[Any, ...] = (bool(deterministic),)
    if k.dtype in (*FP8, torch.uint8):
        op, last = fp8_attention_op, _descales(q, k, block_table, options)
        q = q.to(torch.bfloat16 if out is None else out.dtype) if q.dtype in FP8 else q
    args = (
        *(q, k, v, alibi_slopes, s_aux),
        *(cu_seqlens_q, _key_bounds(cu_seqlens_k, seqused_k, block_table), block_table),
        *(max_seqlen_q, max_seqlen_k, *window_sides("window_size", window_size, causal)),
        float(softcap) if softcap else None,
        default_scale(q) if softmax_scale is None else float(softmax_scale),
        *last,
    )
    if out is not None:
        shape = (*q.shape[:-1], v.shape[-1])
        if (tuple(out.shape), out.dtype) != (shape, q.dtype):
            raise ValueError(f"out must be {shape} of {q.dtype}; found {tuple(out.shape)} of {out.dtype}")
        if not return_softmax_lse and op.attempt_in_place((out,), *args, out):
            return out
    result, lse, *_ = op(*args)
    result = result if out is None else out.copy_(result)
    return (result, lse) if return_softmax_lse else result


def _descales(q: Tensor, k: Tensor, table: Tensor | None, options: dict[str, Any]) -> tuple[Tensor, ...]:
    if table is None or k.ndim != 4 or k.dtype not in FP8:
        raise ValueError(
            "an FP8 cache must be (blocks, block_size, heads, dim) with a block_table, and one of bytes "
            f"must be viewed as float8_e4m3fn or float8_e5m2; found {tuple(k.shape)} of {k.dtype}"
        )
    shape = (table.shape[0], k.shape[2])
    of_k, of_v = (expanded_scale(name, options.get(name), shape, k) for name in _DESCALES[1:])
    if q.dtype in FP8:  # Both multiply the scores.
        of_k = of_k * expanded_scale("q_descale", options.get("q_descale"), shape, k)
    return of_k, of_v


def _longest(name: str, given: Any, bound: int) -> Any:
    if isinstance(given, int | torch.SymInt):
        return given
    if isinstance(given, Tensor) and not given.ndim and not given.is_floating_point():
        # It only guides the plan, so it is not worth a wait for the device or a break in a graph.
        return int(given) if given.is_cpu and not is_traced(given) else bound
    if isinstance(given, numbers.Integral):
        return int(given)
    raise TypeError(f"{name} must be an int, and comes before its cu_seqlens; found {type(given).__name__}")


def _refuse(options: dict[str, Any]) -> None:
    for name, value in options.items():
        neutral = value is None or (name in _NEUTRAL and value == _NEUTRAL[name])
        if not (neutral or name in _HINTS or name in _DESCALES):
            raise NotImplementedError(f"flash_attn_varlen_func does not support {name}")


def _key_bounds(starts: Tensor | None, lengths: Tensor | None, table: Tensor | None) -> Tensor:
    if starts is not None and lengths is None:
        return starts if table is None else starts.diff()
    if lengths is None or starts is not None:
        raise ValueError("flash_attn_varlen_func takes exactly one of cu_seqlens_k and seqused_k")
    if table is None:
        raise NotImplementedError(
            "seqused_k needs a block_table, or k and v of (sequences, length, heads, dim)"
        )
    return lengths
