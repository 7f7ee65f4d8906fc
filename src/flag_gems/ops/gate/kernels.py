# mypy: allow-untyped-defs, allow-incomplete-defs
import triton
import triton.language as tl

from flag_gems.ops.pointwise.kernels import (
    gelu,
    gelu_backward,
    gelu_tanh,
    gelu_tanh_backward,
    silu,
    silu_backward,
)


@triton.jit
def gated(gate, up, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        opened = silu(gate)
    elif ACTIVATION == "gelu":
        opened = gelu(gate)
    else:
        opened = gelu_tanh(gate)
    return opened * up


@triton.jit
def gated_backward(grad, gate, up, ACTIVATION: tl.constexpr):
    """The activation is computed again, which costs less than keeping it."""
    if ACTIVATION == "silu":
        grad_gate = silu_backward(grad * up, gate)
    elif ACTIVATION == "gelu":
        grad_gate = gelu_backward(grad * up, gate)
    else:
        grad_gate = gelu_tanh_backward(grad * up, gate)
    return grad_gate, gated(gate, grad, ACTIVATION)


@triton.jit
def gated_backward_and_product(grad, gate, up, ACTIVATION: tl.constexpr):
    grad_gate, grad_up = gated_backward(grad, gate, up, ACTIVATION)
    return grad_gate, grad_up, gated(gate, up, ACTIVATION)


@triton.jit
def _clamped(gate, up, slope, gate_max, up_min, up_max, shift):
    """NaN stays NaN, as in `torch.clamp`."""
    up = tl.where(up < up_min, up_min, up)
    return tl.where(gate > gate_max, gate_max, gate) * slope, tl.where(up > up_max, up_max, up) + shift


@triton.jit
def clamped_gated(gate, up, slope, inverse, gate_max, up_min, up_max, shift, ACTIVATION: tl.constexpr):
    steep, shifted = _clamped(gate, up, slope, gate_max, up_min, up_max, shift)
    return gated(steep, shifted * inverse, ACTIVATION)


@triton.jit
def clamped_gated_backward(
    grad,
    gate,
    up,
    slope,
    inverse,
    gate_max,
    up_min,
    up_max,
    shift,
    PASSES_AT_BOUND: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    steep, shifted = _clamped(gate, up, slope, gate_max, up_min, up_max, shift)
    grad_gate, grad_up = gated_backward(grad, steep, shifted, ACTIVATION)
    if PASSES_AT_BOUND:
        gate_is_free, up_is_free = gate <= gate_max, (up >= up_min) & (up <= up_max)
    else:
        gate_is_free, up_is_free = gate < gate_max, (up > up_min) & (up < up_max)
    return tl.where(gate_is_free, grad_gate, 0.0), tl.where(up_is_free, grad_up * inverse, 0.0)
