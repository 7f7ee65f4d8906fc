"""Packed sequences and a paged cache, with the signatures that vLLM calls."""

import numbers
from typing import Any

import torch
from torch import Tensor

from flag_gems.functional.attention_ops import insist, varlen_op
from flag_gems.functional.attention_options import default_scale, window_sides
from flag_gems.functional.library import LibraryOp, attempt_in_place, leave_to_pytorch, needs_grad
from flag_gems.functional.tracing import autocast, is_traced, obstacle
from flag_gems.ops.cache import planner as cache_planner
from flag_gems.ops.tile.sizes import power_of_two

_HINTS = ("scheduler_metadata", "num_splits", "fa_version")
"""They choose among another library's kernels, and change no result."""
_DESCALES = ("q_descale", "k_descale", "v_descale")
"""They apply to FP8 alone, which is refused by its dtype. vLLM passes them with every dtype."""
_NEUTRAL = {"cp_world_size": 1, "cp_rank": 0}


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
        if not return_softmax_lse and attempt_in_place(varlen_op.op, (out,), *args, out):
            return out
    result, lse, _ = insist(varlen_op, "flash_attn_varlen_func", *args)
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


class _WritingOp(LibraryOp):
    """It has no results to put in order."""

    def _reference(self, *args: Any) -> Any:
        return self.op.reference(*args)


_cache_op = _WritingOp(
    cache_planner.reshape_and_cache,
    "(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slots) -> ()",
)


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
    elif not attempt_in_place(_cache_op.op, (key_cache, value_cache), *args):
        leave_to_pytorch(_cache_op.op, obstacle(args) or "no kernel for this dtype, device or overlap")
        _cache_op.op.reference(*args)


def _described(x: Tensor) -> str:
    return f"{tuple(x.shape)} of {x.dtype}"
