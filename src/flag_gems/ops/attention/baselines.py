"""Plain attention is timed beside SDPA, each of its fused backends, and FlexAttention."""

import contextlib
import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flag_gems.ops.attention import flex, ops, workloads
from flag_gems.ops.attention.reference import Attention
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import calls
from flag_gems.runtime.baseline import (
    Baseline,
    Call,
    Implementation,
    backward_call,
    declare_baseline,
)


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
    with sdpa_kernel(SDPBackend.MATH) if ops.is_unfused_in_stock(layout) else contextlib.nullcontext():
        return F.scaled_dot_product_attention(
            q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=grouped
        )


def _sdpa_on(backend: SDPBackend, *args: Any) -> Tensor:
    with sdpa_kernel(backend):
        in_any_layout: Any = (*args[:-1], "input")
        return _sdpa(*in_any_layout)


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
    if dropout_p:
        raise NotImplementedError("it has no dropout")
    return flex.attend(Attention(q, k, v, scale, mask, right=0 if causal else None))


def _save_forward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *saved_and_options: Any
) -> None:
    saved, options = saved_and_options[:3], saved_and_options[3:-1]
    for tensor, result in zip(saved, calls.run(OPS["attention"], q, k, v, mask, *options), strict=True):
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


_BACKENDS = {
    "SDPA flash": functools.partial(_sdpa_on, SDPBackend.FLASH_ATTENTION),
    "SDPA efficient": functools.partial(_sdpa_on, SDPBackend.EFFICIENT_ATTENTION),
    "SDPA cuDNN": functools.partial(_sdpa_on, SDPBackend.CUDNN_ATTENTION),
}

declare_baseline(
    OPS["attention"],
    Baseline(
        _sdpa,
        workloads.tiny_attention,
        _BACKENDS,
        {"FlexAttention": _flex},
        is_random=lambda q, k, v, mask, dropout_p, *_: dropout_p > 0,
        comparable=lambda results, *_: results[:1],  # The form of what backward reads depends on the dtype.
        at_length=workloads.at_length,
        at_new_length=workloads.at_new_length,
    ),
)
declare_baseline(
    OPS["attention_backward"],
    Baseline(
        _sdpa,
        lambda dtype: map(workloads.plain_backward_of, workloads.tiny_attention(dtype)),
        _BACKENDS,
        {"FlexAttention": _flex},
        make_valid=_save_forward,
        bind=_bind_backward,
        is_random=lambda grad, q, k, v, mask, out, rows, seed, dropout_p, *_: dropout_p > 0,
        at_new_length=lambda case: workloads.plain_backward_of(
            workloads.at_new_length(workloads.plain_forward_of(case))
        ),
        at_length=lambda *sizes: workloads.plain_backward_of(workloads.at_length(*sizes)),
    ),
)
