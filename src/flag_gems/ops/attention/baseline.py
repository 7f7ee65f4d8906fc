"""Attention is timed beside SDPA, each of its fused backends, and FlexAttention."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flag_gems.ops.attention import option_baseline, planner
from flag_gems.ops.attention.reference import keeps_peaks
from flag_gems.runtime import calls
from flag_gems.runtime.baseline import (
    Baseline,
    Call,
    Implementation,
    backward_call,
    compiled,
    declare_baseline,
)
from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

__all__ = ["option_baseline"]

dense = TensorSpec.dense


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float,
    layout: str,
) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    # The script's own call may have had a shape that no fused backend takes, such as five dimensions.
    with sdpa_kernel(SDPBackend.MATH) if planner.is_unfused_in_stock(layout) else contextlib.nullcontext():
        return F.scaled_dot_product_attention(
            q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=grouped
        )


def _sdpa_on(backend: SDPBackend, *args: Any) -> Tensor:
    with sdpa_kernel(backend):
        in_any_layout: Any = (*args[:-1], "input")
        return _sdpa(*in_any_layout)


@functools.cache
def _causal_blocks(queries: int, keys: int, device: torch.device) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    return create_block_mask(lambda batch, head, row, col: row >= col, None, None, queries, keys, str(device))


@functools.cache
def _compiled_flex() -> Implementation:
    from torch.nn.attention.flex_attention import flex_attention

    return compiled(flex_attention)


def _flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float,
    *_: str,
) -> Tensor:
    if mask is not None or dropout_p:
        raise NotImplementedError("it takes no mask tensor and no dropout")
    blocks = _causal_blocks(q.shape[2], k.shape[2], q.device) if causal else None
    return _compiled_flex()(q, k, v, block_mask=blocks, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


def _save_forward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *saved_and_options: Any
) -> None:
    saved, options = saved_and_options[:3], saved_and_options[3:-1]
    for tensor, result in zip(saved, calls.run(planner.attention, q, k, v, mask, *options), strict=True):
        tensor.copy_(result)


def _bind_backward(
    forward: Implementation, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, *saved_and_options: Any
) -> Call:
    *options, needs_mask = saved_and_options[3:]
    if needs_mask:
        # Ours is not yet summed over the mask's broadcast dimensions, so it has no counterpart to compare.
        with_mask = backward_call(lambda *inputs: forward(*inputs, *options), (q, k, v, mask), (grad,))
        return lambda: with_mask()[:3]
    return backward_call(lambda *inputs: forward(*inputs, mask, *options), (q, k, v), (grad,))


def _case(
    label: str,
    dtype: torch.dtype,
    length: int,
    heads: int,
    mask: torch.dtype | None = None,
    drop: float = 0.0,
) -> Case:
    q, kv = (dense((1, length, count, 64), dtype).transpose(1, 2) for count in (heads, max(heads // 4, 1)))
    padding = None if mask is None else dense((1, 1, length, length), mask)
    return Case(label, (q, kv, kv, padding, drop, mask is None, 0.125, "input"))


def _tiny(dtype: torch.dtype) -> Iterator[Case]:
    yield _case("tiny causal", dtype, 136, 2)
    yield _case("tiny boolean mask", dtype, 24, 2, torch.bool)
    yield _case("tiny additive mask dropout", dtype, 40, 1, dtype, 0.25)


def _at_length(dtype: torch.dtype, length: int, width: int) -> Case:
    return _case(f"length {length}", dtype, length, width // 64)


def _at_new_length(case: Case) -> Case:
    """The same call, longer by a few tokens that no script is likely to have met."""
    q, k, v, mask, *options = case.args
    q, k, v = (dense((*x.shape[:2], x.shape[2] + 13, x.shape[3]), x.dtype, x.order) for x in (q, k, v))
    mask = mask and dense((1, 1, q.shape[2], k.shape[2]), mask.dtype)
    return Case(case.label, (q, k, v, mask, *options))


def _forward_of(case: Case) -> Case:
    return Case(case.label, (*case.args[1:5], *case.args[8:-1]))


def _backward_of(case: Case) -> Case:
    q, k, v, mask, dropout_p, causal, scale, layout = case.args
    planes = 1 + keeps_peaks(q.dtype, mask.dtype if mask else None, scale)
    rows, seed = dense((planes, *q.shape[:3]), torch.float32), dense((int(dropout_p > 0),), torch.int64)
    out = dense((*q.shape[:3], v.shape[3]), q.dtype, q.order)
    return Case(case.label, (out, q, k, v, mask, out, rows, seed, dropout_p, causal, scale, layout, False))


_BACKENDS = {
    "SDPA flash": functools.partial(_sdpa_on, SDPBackend.FLASH_ATTENTION),
    "SDPA efficient": functools.partial(_sdpa_on, SDPBackend.EFFICIENT_ATTENTION),
    "SDPA cuDNN": functools.partial(_sdpa_on, SDPBackend.CUDNN_ATTENTION),
}

declare_baseline(
    planner.attention,
    Baseline(
        _sdpa,
        _tiny,
        _BACKENDS,
        {"FlexAttention": _flex},
        is_random=lambda q, k, v, mask, dropout_p, *_: dropout_p > 0,
        comparable=lambda results, *_: results[:1],  # The form of what backward reads depends on the dtype.
        at_length=_at_length,
        at_new_length=_at_new_length,
    ),
)
declare_baseline(
    planner.attention_backward,
    Baseline(
        _sdpa,
        lambda dtype: map(_backward_of, _tiny(dtype)),
        _BACKENDS,
        {"FlexAttention": _flex},
        make_valid=_save_forward,
        bind=_bind_backward,
        is_random=lambda grad, q, k, v, mask, out, rows, seed, dropout_p, *_: dropout_p > 0,
        at_new_length=lambda case: _backward_of(_at_new_length(_forward_of(case))),
        at_length=lambda *sizes: _backward_of(_at_length(*sizes)),
    ),
)
