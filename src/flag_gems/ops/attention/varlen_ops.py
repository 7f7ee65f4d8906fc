import numbers
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.attention import cache_kernels, launches, reference, sequence_kernels, workloads
from flag_gems.ops.attention.call import Call, Sequences, check, check_saved
from flag_gems.ops.attention.programmable_ops import (
    default_scale,
    gradients_with_options,
    save_with_options,
    window_sides,
)
from flag_gems.runtime.calls import leave_to_pytorch
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.declaration import Gradient, Named, SymInt, declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tracing import autocast, is_traced, needs_grad, obstacle
from flag_gems.templates.mapping import with_contiguous_rows
from flag_gems.templates.sizes import FLOATS, ceil_div, gather_cost, power_of_two, warps_for

# Attention on sequences packed as (tokens, heads, dim), whose keys are packed too or lie in pages.
#
# Masks align bottom-right: a sequence's last query is at its last key.

_CHECKED_SEQUENCES, _CHECKED_PAGES = 256, (8, 128)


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
    out: TensorSpec | None = None,
) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    """Returns the result, the log-sum-exp as (heads, tokens), and statistics for backward.

    `k_bounds` has where each sequence's keys start or, with a `table` of pages, how many they are.
    """
    sequences = _sequences(ctx, q_starts, k_bounds, table, most_queries, most_keys)
    call = _call(ctx, q, k, v, slopes, sinks, sequences, left, right, softcap, scale)
    tokens, heads, _ = q.shape
    if out is not None:
        require(out.shape == (tokens, heads, v.shape[-1]) and out.strides[2] == 1, "out has another layout")
        ctx.require_writable(out, q, k, v, slopes, sinks)
    out = ctx.output(out, (tokens, heads, v.shape[-1]), q.dtype)
    lse = ctx.empty((heads, tokens), torch.float32)
    rows = ctx.empty((call.planes, 1, heads, tokens), torch.float32)
    _check_on_device(ctx, call, sequences)
    launches.forward(ctx, call, _as_batch(out), rows, lse=lse)
    return out, lse, rows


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
) -> tuple[TensorSpec, TensorSpec, TensorSpec, TensorSpec | None, TensorSpec | None]:
    """Gradients of q, k and v; and those of the slopes and the sinks, as (heads, tokens) terms."""
    require(table is None, "pages have no gradient")
    sequences = _sequences(ctx, q_starts, k_bounds, table, most_queries, most_keys)
    call = _call(ctx, q, k, v, slopes, sinks, sequences, left, right, softcap, scale)
    check_saved(call, _as_batch(grad), _as_batch(out), rows)
    terms = (q.shape[1], q.shape[0])
    require(not grad_lse or grad_lse.shape == terms, "grad_lse has another shape")
    grad_q, grad_k, grad_v = (ctx.empty(x.shape, x.dtype) for x in (q, k, v))
    of_slopes, of_sinks = (
        ctx.empty(terms, torch.float32) if x else None for x in (needs_slopes and slopes, sinks)
    )
    grads = launches.Gradients(
        _as_batch(grad_q), _as_batch(grad_k), _as_batch(grad_v), None, of_slopes, of_sinks
    )
    launches.backward(ctx, call, _as_batch(grad), _as_batch(out), rows, grads, grad_lse=grad_lse)
    return grad_q, grad_k, grad_v, of_slopes, of_sinks


def _check_on_device(ctx: Context, call: Call, sequences: Sequences) -> None:
    table = sequences.table
    width = max(table.shape[1], 1) if table else 1
    rows, cols = _CHECKED_PAGES if table else (_CHECKED_SEQUENCES, 1)
    ctx.launch(
        sequence_kernels.check_sequences,
        ceil_div(sequences.count, rows) * ceil_div(width, cols),
        checks_indices=True,
        **strided("table", table, "row"),
        q_starts=sequences.q_starts,
        k_starts=sequences.k_starts,
        k_lengths=sequences.k_lengths,
        sequences=sequences.count,
        queries=call.q.shape[2],
        keys=call.keys,
        pages=table and call.k.shape[0],
        left=min(call.left, call.keys) if table and call.left is not None else None,
        PAGE=table and call.k.shape[2],
        ROWS=rows,
        COLS=cols,
    )


def _as_batch(x: TensorSpec) -> TensorSpec:
    return (x.unsqueeze(0) if x.ndim == 3 else x).transpose(1, 2)


def _sequences(
    ctx: Context,
    q_starts: TensorSpec,
    k_bounds: TensorSpec,
    table: TensorSpec | None,
    most_queries: int,
    most_keys: int,
) -> Sequences:
    integers = all(x.dtype in (torch.int32, torch.int64) for x in (q_starts, k_bounds, table) if x)
    require(integers, "cu_seqlens_q, cu_seqlens_k, seqused_k and block_table must be int32 or int64")
    require(q_starts.ndim == 1 and q_starts.numel > 1, "cu_seqlens_q must be a vector of 2 elements or more")
    count = q_starts.numel - 1
    if table is None:
        require(k_bounds.shape == q_starts.shape, f"cu_seqlens_k must have the shape ({count + 1},)")
    else:
        require(k_bounds.shape == (count,), f"seqused_k must have the shape ({count},)")
        require(table.ndim == 2 and table.shape[0] == count, f"block_table must be a matrix of {count} rows")
        table = with_contiguous_rows(ctx, table)
    q_starts, k_bounds = (with_contiguous_rows(ctx, x) for x in (q_starts, k_bounds))
    k_starts, k_lengths = (None, k_bounds) if table else (k_bounds, None)
    return Sequences(q_starts, k_starts, k_lengths, table, most_queries, most_keys)


def _call(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    slopes: TensorSpec | None,
    sinks: TensorSpec | None,
    sequences: Sequences,
    left: int | None,
    right: int | None,
    softcap: float | None,
    scale: float,
) -> Call:
    require(q.ndim == 3, "q must be (tokens, heads, dim)")
    if sequences.table:
        paged = k.ndim == v.ndim == 4 and k.shape[1] > 0
        require(paged, "with a block_table, k and v must be (blocks, block_size, heads, dim)")
    else:
        require(k.ndim == v.ndim == 3, "without a block_table, k and v must be (tokens, heads, dim)")
    q, k, v = map(_as_batch, (q, k, v))
    call = Call(
        q,
        k,
        v,
        scale,
        left=left,
        right=right,
        softcap=softcap,
        slopes=slopes,
        sinks=sinks,
        sequences=sequences,
    )
    check(ctx, call)
    return call


def reshape_and_cache_reference(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    if not slots.numel():
        return
    # Selecting the kept tokens would wait for the device, so a skipped one repeats a kept one's write.
    kept = slots >= 0
    tokens = torch.where(kept, torch.arange(slots.shape[0], device=slots.device), kept.int().argmax())
    slots = slots[tokens].clamp(min=0)
    for new, cache in ((key, key_cache), (value, value_cache)):
        place = (slots // cache.shape[1], slots % cache.shape[1])
        cache[place] = torch.where(kept[tokens, None, None], new[tokens], cache[place])


_TILE = 2048


@declare(
    "reshape_and_cache",
    reference=reshape_and_cache_reference,
    writes=("key_cache", "value_cache"),
    cases=workloads.reshape_and_cache,
    custom_op=True,
)
def reshape_and_cache_op(
    ctx: Context,
    key: TensorSpec,
    value: TensorSpec,
    key_cache: TensorSpec,
    value_cache: TensorSpec,
    slots: TensorSpec,
) -> None:
    """Token i of (tokens, heads, dim) goes to row `slots[i]` of (pages, rows, heads, dim), or nowhere."""
    ctx.require_dtypes(FLOATS, key)
    require(key.dtype == value.dtype == key_cache.dtype == value_cache.dtype, "dtypes differ")
    require(
        slots.ndim == 1 and slots.dtype in (torch.int32, torch.int64), "slots are not a vector of indices"
    )
    for new, cache in ((key, key_cache), (value, value_cache)):
        fits = new.ndim == 3 and new.shape[0] >= slots.numel and new.shape[1:] == cache.shape[2:]
        require(fits and cache.shape[:3] == key_cache.shape[:3], "shapes differ")
        ctx.require_writable(cache, key, value, slots)
    pages, page, heads, dim = key_cache.shape
    require(page > 0, "pages have no rows")

    width = power_of_two(max(dim, value.shape[2]))
    adjacent = all(x.strides[-1] == 1 for x in (key, value, key_cache, value_cache))
    tile = _TILE if adjacent else _TILE // gather_cost(ctx.target)
    height = power_of_two(heads, most=max(tile // width, 1))
    ctx.launch(
        cache_kernels.cache_tokens,
        slots.numel * ceil_div(heads, height),
        warps=warps_for(height * width, 16 // key.dtype.itemsize, ctx.target.warp_size),
        checks_indices=True,
        **strided("key", key, "token", "head", "feature"),
        **strided("value", value, "token", "head", "feature"),
        **strided("key_cache", key_cache, "page", "row", "head", "feature"),
        **strided("value_cache", value_cache, "page", "row", "head", "feature"),
        **strided("slots", slots, "token"),
        capacity=pages * page,
        HEADS=heads,
        DIM=dim,
        V_DIM=value.shape[2],
        PAGE=page,
        BLOCK_HEADS=height,
        BLOCK_DIM=width,
        INDEX=ctx.index_type(key, value, key_cache, value_cache, slots),
    )


# Packed sequences and a paged cache, with the signatures that vLLM calls.

_HINTS = ("scheduler_metadata", "num_splits", "fa_version")
"""They choose among another library's kernels, and change no result."""
_DESCALES = ("q_descale", "k_descale", "v_descale")
"""They apply to FP8 alone, which is refused by its dtype. vLLM passes them with every dtype."""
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
    `seqused_k` keys in the blocks of its row of `block_table`. `s_aux` holds a sink for each head.
    """
    _refuse(
        {
            "q_v": q_v,
            "dropout_p": dropout_p or None,
            "return_attn_probs": return_attn_probs or None,
            **options,
        }
    )
    most_keys = k.shape[0] if block_table is None else block_table.shape[-1] * k.shape[1]
    max_seqlen_q = _longest("max_seqlen_q", max_seqlen_q, q.shape[0])
    max_seqlen_k = _longest("max_seqlen_k", max_seqlen_k, most_keys)
    if not torch.compiler.is_compiling():
        # They only guide the plan, which would otherwise be made anew at each step of decoding.
        max_seqlen_q, max_seqlen_k = power_of_two(max_seqlen_q), power_of_two(max_seqlen_k)
    q, k, v = autocast(q, k, v) if block_table is None else (q, k, v)
    args = (
        *(q, k, v, alibi_slopes, s_aux),
        *(cu_seqlens_q, _key_bounds(cu_seqlens_k, seqused_k, block_table), block_table),
        *(max_seqlen_q, max_seqlen_k, *window_sides("window_size", window_size, causal)),
        float(softcap) if softcap else None,
        default_scale(q) if softmax_scale is None else float(softmax_scale),
    )
    if out is not None:
        shape = (*q.shape[:-1], v.shape[-1])
        if (tuple(out.shape), out.dtype) != (shape, q.dtype):
            raise ValueError(f"out must be {shape} of {q.dtype}; found {tuple(out.shape)} of {out.dtype}")
        if not return_softmax_lse and varlen_op.attempt_in_place((out,), *args, out):
            return out
    result, lse, _ = varlen_op(*args)
    result = result if out is None else out.copy_(result)
    return (result, lse) if return_softmax_lse else result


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
        raise NotImplementedError("flash_attn_varlen_func does not support seqused_k without a block_table")
    return lengths


@reshape_and_cache_op.public
def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Writes token i of `key` and `value` to row `slot_mapping[i]` of the caches; a negative slot is skipped.

    The caches are (blocks, block_size, heads, dim). The scales apply only to an FP8 cache, which is refused.
    """
    if kv_cache_dtype not in ("auto", str(key_cache.dtype).removeprefix("torch.")):
        raise NotImplementedError(
            f"reshape_and_cache_flash does not support kv_cache_dtype={kv_cache_dtype!r}; pass 'auto'"
        )
    if slot_mapping.ndim != 1 or slot_mapping.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"slot_mapping must be a vector of int32 or int64; found {_described(slot_mapping)}")
    for name, new, cache in (("key", key, key_cache), ("value", value, value_cache)):
        fits = new.ndim == 3 and new.shape[0] >= slot_mapping.shape[0] and new.shape[1:] == cache.shape[2:]
        if not fits or cache.shape[:3] != key_cache.shape[:3] or not new.dtype == cache.dtype == key.dtype:
            raise ValueError(
                f"{name} must be (tokens, heads, dim) with a token for each slot, and {name}_cache (blocks, "
                f"block_size, heads, dim) of the same dtype; found {_described(new)} and {_described(cache)}"
            )
    args = (key.detach(), value.detach(), key_cache, value_cache, slot_mapping)
    if needs_grad(args):
        raise NotImplementedError("reshape_and_cache_flash has no gradient, and a cache requires one")
    if is_traced(key) and not obstacle(args):
        torch.ops.flag_gems.reshape_and_cache(*args)
    elif not reshape_and_cache_op.attempt_in_place((key_cache, value_cache), *args):
        leave_to_pytorch(
            reshape_and_cache_op, obstacle(args) or "no kernel for this dtype, device or overlap"
        )
        reshape_and_cache_op.reference(*args)


def _described(x: Tensor) -> str:
    return f"{tuple(x.shape)} of {x.dtype}"
