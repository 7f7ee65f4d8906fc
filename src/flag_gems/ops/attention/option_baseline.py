"""The options are timed beside FlexAttention, and beside what a script does without it: SDPA under a mask,
or the whole score matrix where no mask can stand for the option."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.attention import option_cases, programmable_planner, varlen_planner, varlen_reference
from flag_gems.ops.attention.option_reference import Attention
from flag_gems.runtime import calls
from flag_gems.runtime.baseline import (
    Baseline,
    Call,
    Implementation,
    backward_call,
    compiled,
    declare_baseline,
)
from flag_gems.runtime.registry import Case, Op


def _without_flex(call: Attention) -> Tensor:
    if call.softcap or call.hooks or call.slopes is not None or call.sinks is not None:
        return call.forward()[0]
    return F.scaled_dot_product_attention(
        call.q, call.k, call.v, call.seen(), scale=call.scale, enable_gqa=True
    )


def _stock(*args: Any) -> Tensor:
    return _without_flex(Attention(*args[:-2]))


def _stock_varlen(*args: Any) -> Tensor:
    call, queries, _ = varlen_reference.padded(*args)
    return queries.pack(_without_flex(call))


@functools.cache
def _flex_for(
    shape: tuple[int, int], device: str, left: int, right: int, softcap: float | None
) -> Implementation:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def in_window(batch: Tensor, head: Tensor, row: Tensor, col: Tensor) -> Tensor:
        return (col >= row - left) & (col <= row + right)

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return torch.tanh(score / softcap) * softcap if softcap else score

    blocks = create_block_mask(in_window, None, None, *shape, device)
    return functools.partial(compiled(flex_attention), score_mod=capped, block_mask=blocks, enable_gqa=True)


def _flex(*args: Any) -> Tensor:
    call = Attention(*args[:-2])
    if call.offset or any(x is not None for x in (call.slopes, call.sinks, call.mask, call.hooks)):
        raise NotImplementedError("it is set up for a window and a cap only")
    shape = (call.q.shape[2], call.k.shape[2])
    sides = (sum(shape) if side is None else side for side in (call.left, call.right))
    return _flex_for(shape, str(call.q.device), *sides, call.softcap)(
        call.q, call.k, call.v, scale=call.scale
    )


def _small_slopes(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, *_: Any) -> None:
    if slopes is not None:
        slopes.uniform_(0, 0.5)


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


def _bind_backward(forward: Implementation, grad: Tensor, *saved_and_args: Any) -> Call:
    q, k, v, *options = saved_and_args[4:]
    return backward_call(lambda *inputs: forward(*inputs, *options), (q, k, v), (grad,))


def _result_and_lse(results: Sequence[Tensor], *_: Any) -> Sequence[Tensor]:
    """The form of the statistics kept for backward depends on the dtype."""
    return results[:2]


def _declare(op: Op, backward: Op, stock: Implementation, make_valid: Any, **details: Any) -> None:
    def save_forward(
        grad: Tensor, grad_lse: Tensor | None, out: Tensor, rows: Tensor, _: bool, *args: Any
    ) -> None:
        make_valid(*args)
        if grad_lse is not None:
            grad_lse.zero_()
        if not grad.is_meta:
            result, _lse, statistics = calls.run(op, *args)
            out.copy_(result)
            rows.copy_(statistics)

    tiny, tiny_backward = (functools.partial(x.cases, tiny=True) for x in (op, backward))
    declare_baseline(op, Baseline(stock, tiny, make_valid=make_valid, comparable=_result_and_lse, **details))
    details.pop("at_length", None)
    declare_baseline(
        backward, Baseline(stock, tiny_backward, make_valid=save_forward, bind=_bind_backward, **details)
    )


def _at_length(dtype: torch.dtype, length: int, width: int) -> Case:
    heads = width // 64
    return option_cases.causal_case(f"length {length}", dtype, (heads, max(heads // 4, 1), length, 64), 1023)


_declare(
    programmable_planner.programmable_attention,
    programmable_planner.programmable_attention_backward,
    _stock,
    _small_slopes,
    compiled_rivals={"FlexAttention": _flex},
    at_length=_at_length,
)
_declare(
    varlen_planner.varlen_attention, varlen_planner.varlen_attention_backward, _stock_varlen, _equal_lengths
)
