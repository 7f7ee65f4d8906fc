"""The gate in PyTorch: the fallback, the source of higher derivatives, and what tests compare with."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](gate) * up


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    if activation == "silu":  # ATen's silu_backward has no derivative.
        opened = torch.sigmoid(gate)
        grad_gate = grad * up * opened * (1 + gate * (1 - opened))
    else:
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate=approximate)
    return grad_gate, gated(gate, grad, activation)


def clamped_gated(gate: Tensor, up: Tensor, activation: str, *constants: float) -> Tensor:
    slope, gate_max, up_min, up_max, shift = constants
    opened = ACTIVATIONS[activation](gate.clamp(max=gate_max) * slope) / slope
    return opened * (up.clamp(up_min, up_max) + shift)


def clamped_gated_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str, *constants: float
) -> tuple[Tensor, Tensor]:
    slope, gate_max, up_min, up_max, shift = constants
    clamped = gate.clamp(max=gate_max) * slope, up.clamp(up_min, up_max) + shift
    grad_gate, grad_up = gated_backward(grad, *clamped, activation)
    return grad_gate.where(gate <= gate_max, 0), (grad_up / slope).where((up >= up_min) & (up <= up_max), 0)
