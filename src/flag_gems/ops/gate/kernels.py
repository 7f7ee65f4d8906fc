# mypy: allow-untyped-defs, allow-incomplete-defs
import triton
import triton.language as tl

from flag_gems.ops.pointwise.activation_kernels import (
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
