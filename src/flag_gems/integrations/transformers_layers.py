"""The layers of transformers that we know: how to recognise each, and what replaces it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flag_gems.functional.library import leave_to_pytorch
from flag_gems.functional.norm import rms_norm_op
from flag_gems.functional.rope import rope_op
from flag_gems.integrations.recognition import computes
from flag_gems.ops.norm.reference import rms_norm as reference_norm
from flag_gems.ops.rope.reference import rope as reference_rope

_EPS = 3e-5  # Not a default anywhere, so the trace shows that the layer reads its own.
_WIDE = "_to_copy(x, float32)"
_NORM = (
    f"mul(weight, _to_copy(mul({_WIDE}, rsqrt(add(mean(pow({_WIDE}, 2), [-1], True), {_EPS}))), bfloat16))"
)
_ROTATED = (
    "add(mul({x}, unsqueeze(cos, 1)),"
    " mul(cat([neg(slice({x}, 3, 8, end)), slice({x}, 3, 0, 8)], -1), unsqueeze(sin, 1)))"
)
_ROPE = f"[{_ROTATED.format(x='q')}, {_ROTATED.format(x='k')}]"


@functools.cache
def is_llama_norm(layer_type: type, forward: Callable[..., Any]) -> bool:
    def layer(x: Tensor, weight: Tensor) -> Tensor:
        scratch: Any = object.__new__(layer_type)
        torch.nn.Module.__init__(scratch)
        scratch.weight, scratch.variance_epsilon = weight, _EPS
        return forward(scratch, x)

    shapes: Any = {"x": (2, 3, 16), "weight": (16,)}
    return computes(layer, shapes, _NORM, lambda x, weight: reference_norm(x, None, weight, 1, _EPS, True)[0])


@functools.cache
def is_llama_rope(function: Callable[..., Any]) -> bool:
    def reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return reference_rope(q, k, cos, sin, None, False, True, q.dtype)

    shapes: Any = {"q": (2, 4, 3, 16), "k": (2, 2, 3, 16), "cos": (2, 3, 16), "sin": (2, 3, 16)}
    return computes(function, shapes, _ROPE, reference)


def attempt_norm(self: Any, hidden_states: Tensor) -> Tensor | None:
    results = rms_norm_op.attempt(hidden_states, None, self.weight, 1, float(self.variance_epsilon), True)
    return None if results is None else results[0]


def attempt_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
    same_dtypes = q.dtype == k.dtype and cos.dtype == sin.dtype
    if not (same_dtypes and unsqueeze_dim in (1, 2) and cos.ndim == 3 and cos.shape[-1] == q.shape[-1]):
        return leave_to_pytorch(rope_op.op, "not the shapes and dtypes that Llama passes")
    dtype = torch.promote_types(q.dtype, cos.dtype)
    return rope_op.attempt(q, k, cos, sin, None, False, unsqueeze_dim == 1, dtype)
