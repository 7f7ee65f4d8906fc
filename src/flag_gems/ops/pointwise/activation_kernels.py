# mypy: allow-untyped-defs, allow-incomplete-defs
"""Activations and their gradients. Each `grad` is the gradient of the activation's result."""

from dataclasses import replace

import triton
import triton.language as tl

from flag_gems.ops.pointwise.declaration import elementwise, gradient_forms
from flag_gems.ops.pointwise.promotion import FLOAT, INT_TO_FLOAT, NUMBERS, SAME_FLOAT, SAME_NUMBER
from flag_gems.runtime.math_library import libdevice


@elementwise(SAME_NUMBER, ("relu", "relu_"))
def relu(x):
    return tl.where(x < 0, tl.zeros_like(x), x)


@elementwise(replace(NUMBERS, swapped=True), gradient_forms("threshold_backward"), inputs=2, settings=(0,))
def threshold_backward(grad, x, threshold):
    return tl.where(x <= threshold, tl.zeros_like(grad), grad)


@elementwise(SAME_FLOAT)
def leaky_relu(x, negative_slope=0.01):
    return tl.where(x > 0, x, x * negative_slope)


@triton.jit
def leaky_relu_backward(grad, x, negative_slope):
    return tl.where(x > 0, grad, grad * negative_slope)


@elementwise(FLOAT, gradient_forms("hardtanh_backward"), inputs=2, settings=(-1, 1))
def hardtanh_backward(grad, x, low, high):
    return tl.where((x <= low) | (x >= high), 0, grad)


@elementwise(INT_TO_FLOAT)
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@elementwise(FLOAT, gradient_forms("sigmoid_backward"))
def sigmoid_backward(grad, y):
    return grad * (1 - y) * y


@elementwise(FLOAT, gradient_forms("tanh_backward"))
def tanh_backward(grad, y):
    return grad * (1 - y * y)


@elementwise(SAME_FLOAT)
def silu(x):
    return x / (1 + tl.exp(-x))


@elementwise(FLOAT, gradient_forms("silu_backward"))
def silu_backward(grad, x):
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@triton.jit
def _normal_cdf(x):
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def _fitted_cdf(x):
    """GELU's (1 + tanh(u)) / 2, as sigmoid(2u): one exp, and no cancelling for negative x."""
    return sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))


@triton.jit
def gelu(x):
    return x * _normal_cdf(x)


@triton.jit
def gelu_backward(grad, x):
    return grad * (_normal_cdf(x) + x * tl.exp(-0.5 * x * x) * 0.3989422804014327)


@triton.jit
def gelu_tanh(x):
    return x * _fitted_cdf(x)


@triton.jit
def gelu_tanh_backward(grad, x):
    gate = _fitted_cdf(x)
    return grad * (gate + x * gate * (1 - gate) * 1.5957691216057308 * (1 + 0.134145 * x * x))


@elementwise(SAME_FLOAT)
def elu(x, alpha=1, scale=1, input_scale=1):
    return scale * tl.where(x > 0, x, alpha * libdevice.expm1(x * input_scale))


@triton.jit
def elu_backward(grad, x, alpha, scale, input_scale, IS_RESULT: tl.constexpr):
    curve = x + alpha * scale if IS_RESULT else alpha * scale * tl.exp(x * input_scale)
    return grad * tl.where(x <= 0, input_scale * curve, scale)


@elementwise(SAME_FLOAT, ("softplus", "softplus.out"))
def softplus(x, beta=1, threshold=20):
    return tl.where(x * beta > threshold, x, libdevice.log1p(tl.exp(x * beta)) / beta)


@elementwise(FLOAT, gradient_forms("softplus_backward"), inputs=2, settings=(1, 20))
def softplus_backward(grad, x, beta, threshold):
    return tl.where(x * beta > threshold, grad, grad * sigmoid(x * beta))
