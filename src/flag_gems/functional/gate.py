"""SwiGLU and GeGLU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.functional.library import Gradient, LibraryOp
from flag_gems.ops.gate import planner
from flag_gems.runtime.registry import Op


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    gate, up, *ctx.options = inputs
    ctx.save_for_backward(gate, up)


def _differentiable(forward: Op, backward: Op, options: str) -> LibraryOp:
    gradients = LibraryOp(backward, f"(Tensor grad, Tensor gate, Tensor up, {options}) -> (Tensor, Tensor)")

    def differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return *gradients(grad, *ctx.saved_tensors, *ctx.options), *[None] * len(ctx.options)

    return LibraryOp(
        forward, f"(Tensor gate, Tensor up, {options}) -> Tensor", Gradient(_save, differentiate)
    )


gated_op = _differentiable(planner.gated, planner.gated_backward, "str activation")
clamped_gated_op = _differentiable(
    planner.clamped_gated,
    planner.clamped_gated_backward,
    "str activation, float slope, float gate_max, float up_min, float up_max, float shift",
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
