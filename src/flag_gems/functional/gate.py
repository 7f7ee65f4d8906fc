"""SwiGLU and GeGLU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.functional.library import Gradient, LibraryOp
from flag_gems.ops.gate import planner


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    gate, up, ctx.activation = inputs
    ctx.save_for_backward(gate, up)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return *_gated_backward(grad, *ctx.saved_tensors, ctx.activation), None


gated_op = LibraryOp(
    planner.gated, "(Tensor gate, Tensor up, str activation) -> Tensor", Gradient(_save, _backward)
)
_gated_backward = LibraryOp(
    planner.gated_backward, "(Tensor grad, Tensor gate, Tensor up, str activation) -> (Tensor, Tensor)"
)


def _gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if gate.shape != up.shape or gate.dtype != up.dtype:
        dtype = torch.result_type(gate, up)
        gate, up = torch.broadcast_tensors(gate.to(dtype), up.to(dtype))
    return gated_op(gate, up, activation)


def silu_and_mul(A: Tensor, B: Tensor) -> Tensor:
    """silu(A) * B."""
    return _gated(A, B, "silu")


def gelu_and_mul(x: Tensor, y: Tensor, approximate: str = "none") -> Tensor:
    """gelu(x) * y."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}; it must be 'none' or 'tanh'")
    return _gated(x, y, "gelu" if approximate == "none" else "gelu_tanh")
