"""What attention with windows, caps, documents or pages is checked against and timed beside.

Without a fused kernel PyTorch computes every score, so that only checks the result. The rivals are
FlexAttention and FlashAttention's packed kernel.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.attention import flex, reference, workloads
from flag_gems.ops.attention.cache_ops import quantized
from flag_gems.ops.attention.reference import Attention
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import calls
from flag_gems.runtime.baseline import (
    Baseline,
    Call,
    Implementation,
    Work,
    backward_call,
    declare_baseline,
    never,
)
from flag_gems.runtime.specs import TensorSpec

_DOCUMENTS = 8
_ROWS_AT_ONCE = 256


def _dense(call: Attention) -> Tensor:
    if call.softcap or call.hooks.given or call.slopes is not None or call.sinks is not None:
        return call.forward()[0]
    return F.scaled_dot_product_attention(
        call.q, call.k, call.v, call.seen(), scale=call.scale, enable_gqa=True
    )


def _stock_with_options(*args: Any) -> Tensor:
    return _dense(reference.with_options(*args))


def _stock_varlen(*args: Any) -> Tensor:
    call, queries, _ = reference.padded(*args)
    return queries.pack(_dense(call))


def _flex_with_options(*args: Any) -> Tensor:
    return flex.attend(reference.with_options(*args))


def _flash_packed(q: Tensor, k: Tensor, v: Tensor, slopes: Any, sinks: Any, *rest: Any) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    q_starts, k_starts, table, most_queries, most_keys, left, right, softcap, scale, *_ = rest
    if softcap or any(x is not None for x in (slopes, sinks, table)):
        raise NotImplementedError("it is set up for packed sequences and a window only")
    sides = (-1 if side is None else side for side in (left, right))
    options = {"scale": scale, "window_size": tuple(sides)}
    if "enable_gqa" in (varlen_attn.__kwdefaults__ or ()):
        options["enable_gqa"] = True
    return varlen_attn(q, k, v, q_starts, k_starts, most_queries, most_keys, **options)


def _slopes_and_documents(*args: Any) -> None:
    call = reference.with_options(*args)
    if call.slopes is not None:
        call.slopes.uniform_(0, 0.5)
    for ids in (call.q_segments, call.k_segments):
        if ids is not None:
            ids.copy_(torch.arange(ids.shape[1]) * _DOCUMENTS // ids.shape[1])


def _within_documents(work: Work, *args: Any) -> Work:
    """The plan cannot know where documents end, and counts the scores between them."""
    call = reference.with_options(*args)
    if call.q_segments is None:
        return work
    queries, keys = call.q.shape[2], call.k.shape[2]
    rows = torch.arange(queries)
    left, right = (queries + keys if side is None else side for side in (call.left, call.right))
    first, end = (rows + call.offset - left).clamp(min=0), (rows + call.offset + right + 1).clamp(max=keys)
    of_key, of_query = (torch.arange(length) * _DOCUMENTS // length for length in (keys, queries))
    own_first, own_end = (torch.searchsorted(of_key, of_query, right=after) for after in (False, True))
    counted = int((end - first).clamp(min=0).sum())
    seen = int((end.minimum(own_end) - first.maximum(own_first)).clamp(min=0).sum())
    return replace(work, flops=work.flops * seen // max(counted, 1))


def _exact_gradients(
    grad: Tensor, grad_lse: Any, out: Tensor, rows: Tensor, _: bool, *args: Any
) -> list[Tensor]:
    """A fused backward takes delta from the saved `out`, which is rounded. Where a row has one or two keys,
    the terms cancel and that rounding is all that is left. So this takes delta from `out` too.
    """
    call = reference.with_options(*args)
    call = replace(call, q=call.q.double(), k=call.k.double(), v=call.v.double())
    of_q, of_k, of_v = (torch.zeros_like(x) for x in (call.q, call.k, call.v))
    mask = None if call.mask is None else call.mask.expand(-1, -1, call.q.shape[2], -1)
    for first in range(0, call.q.shape[2], _ROWS_AT_ONCE):
        some = slice(first, first + _ROWS_AT_ONCE)
        part = replace(
            call,
            q=call.q[:, :, some],
            offset=call.offset + first,
            mask=None if mask is None else mask[:, :, some],
            q_segments=None if call.q_segments is None else call.q_segments[:, some],
        ).backward(grad[:, :, some].double(), out=out[:, :, some].double())
        of_q[:, :, some] = part.q
        of_k += part.k
        of_v += part.v
    return [of_q, of_k, of_v]


def _equal_lengths(q: Tensor, k: Tensor, v: Tensor, slopes: Any, sinks: Any, *tables: Any) -> None:
    """Pages are handed out in a random order."""
    q_starts, k_bounds, table, most_queries, most_keys, *_ = tables
    count = len(q_starts) - 1
    if len(q) > count * most_queries or (table is None and len(k) > count * most_keys):
        raise ValueError("a sequence would be longer than the longest")
    q_starts.copy_(torch.arange(count + 1) * len(q) // count)
    if table is None:
        k_bounds.copy_(torch.arange(count + 1) * len(k) // count)
    else:
        k_bounds.fill_(min(most_keys, table.shape[1] * k.shape[1]))
        table.copy_(torch.randperm(table.numel()).view(table.shape) % len(k))


def _bind_options_backward(forward: Implementation, grad: Tensor, *saved_and_args: Any) -> Call:
    q, k, v, *options = saved_and_args[4:]
    return backward_call(lambda *inputs: forward(*inputs, *options), (q, k, v), (grad,))


def _result_and_lse(results: Sequence[Tensor], *_: Any) -> Sequence[Tensor]:
    """The form of the statistics kept for backward depends on the dtype."""
    return results[:2]


def _with_backward(name: str, forward: Baseline, **of_backward: Any) -> None:
    def save_forward(
        grad: Tensor, grad_lse: Tensor | None, out: Tensor, rows: Tensor, _: bool, *args: Any
    ) -> None:
        forward.make_valid(*args)
        if grad_lse is not None:
            grad_lse.zero_()
        if not grad.is_meta:
            result, _lse, statistics = calls.run(OPS[name], *args)
            out.copy_(result)
            rows.copy_(statistics)

    op = OPS[f"{name}_backward"]
    backward = replace(
        forward,
        tiny=functools.partial(op.cases, tiny=True),
        make_valid=save_forward,
        bind=_bind_options_backward,
        at_length=None,
        work=lambda work, *saved_and_args: forward.work(work, *saved_and_args[5:]),
        **of_backward,
    )
    declare_baseline(OPS[name], replace(forward, comparable=_result_and_lse))
    declare_baseline(op, backward)


_with_backward(
    "programmable_attention",
    Baseline(
        _stock_with_options,
        functools.partial(workloads.programmable, tiny=True),
        compiled_rivals={"FlexAttention": _flex_with_options},
        make_valid=_slopes_and_documents,
        at_length=workloads.windowed_at_length,
        times_stock=never,
        work=_within_documents,
    ),
    exact=_exact_gradients,
)
_with_backward(
    "varlen_attention",
    Baseline(
        _stock_varlen,
        functools.partial(workloads.varlen, tiny=True),
        {"FlashAttention": _flash_packed},
        make_valid=_equal_lengths,
        times_stock=never,
    ),
)


def _stock_widened(*args: Any) -> Tensor:
    call, queries = reference.widened(*args)
    return queries.pack(_dense(replace(call, k=call.k.to(call.q.dtype), v=call.v.to(call.q.dtype))))


def _positive(*scales: Tensor | None) -> None:
    for scale in (x for x in scales if x is not None):
        scale.as_strided((), ()).fill_(0.75)


def _valid_fp8(*args: Any) -> None:
    _equal_lengths(*args)
    _positive(*args[14:16])


declare_baseline(
    OPS["fp8_attention"],
    Baseline(
        _stock_widened, functools.partial(workloads.fp8, tiny=True), make_valid=_valid_fp8, times_stock=never
    ),
)
declare_baseline(
    OPS["latent_attention"],
    Baseline(
        lambda *args: _stock_widened(*reference.latent_as_fp8(*args)),
        functools.partial(workloads.latent, tiny=True),
        make_valid=lambda *args: _valid_fp8(*reference.latent_as_fp8(*args)),
        times_stock=never,
    ),
)


# Writing to the cache is timed beside the two indexed assignments that a script would make.


def _assign_to_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *scales: Tensor
) -> None:
    place = (slots // key_cache.shape[1], slots % key_cache.shape[1])
    if scales:
        key, value = (quantized(x, by, key_cache.dtype) for x, by in zip((key, value), scales, strict=True))
    key_cache[place], value_cache[place] = key[: len(slots)], value[: len(slots)]


def _distinct_slots(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *scales: Tensor
) -> None:
    slots.copy_(torch.randperm(key_cache.shape[0] * key_cache.shape[1])[: len(slots)])
    _positive(*scales)


def _new_tokens_only(
    work: Work, key: TensorSpec, value: TensorSpec, key_cache: TensorSpec, value_cache: TensorSpec, *_: Any
) -> Work:
    written = (key.numel + value.numel) * key_cache.dtype.itemsize
    return replace(work, read=work.read - key_cache.nbytes - value_cache.nbytes, written=written)


declare_baseline(
    OPS["reshape_and_cache"],
    Baseline(
        _assign_to_cache,
        functools.partial(workloads.reshape_and_cache, tiny=True),
        make_valid=_distinct_slots,
        comparable=lambda results, key, value, key_cache, value_cache, *_: (key_cache, value_cache),
        work=_new_tokens_only,
    ),
)
