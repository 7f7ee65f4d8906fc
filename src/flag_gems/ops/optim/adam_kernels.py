# mypy: allow-untyped-defs, allow-incomplete-defs
"""One step of Adam or AdamW, in one pass over each parameter, its gradient and its moments."""

import triton
import triton.language as tl

from flag_gems.ops.optim.chunk_kernels import chunk_bounds, larger, read, square_root, write
from flag_gems.ops.tile.complement_kernels import complement
from flag_gems.ops.tile.kernels import cast, number
from flag_gems.runtime.math_library import libdevice


@triton.jit
def _bias_correction(gain, step):
    """1 - beta^step, where gain = 1 - beta. Written so, it does not cancel in the first steps."""
    return -libdevice.expm1(step * libdevice.log1p(-gain))


@triton.jit
def _update(
    param, grad, mean, square, peak, at, inside,
    scale, lr, decay, beta1, gain1, beta2, gain2, step_size, unbias, eps,
    SCALED: tl.constexpr, MAXIMIZE: tl.constexpr, DECAY: tl.constexpr,
):  # fmt: skip
    # Every load comes before the first store, which the compiler must assume to alias them.
    p = read(param, at, inside, lr.dtype)
    g = read(grad, at, inside, lr.dtype)
    m = read(mean, at, inside, lr.dtype)
    v = read(square, at, inside, lr.dtype)
    if peak is not None:
        highest = read(peak, at, inside, lr.dtype)
    if SCALED:
        g = g / scale
        write(grad, at, inside, g)
    if MAXIMIZE:
        g = -g
    if DECAY == "decoupled":
        p -= lr * decay * p
    if DECAY == "l2":
        g += decay * p
    m = beta1 * m + gain1 * g
    v = beta2 * v + gain2 * g * g
    write(mean, at, inside, m)
    write(square, at, inside, v)
    if peak is not None:
        v = larger(highest, v)
        write(peak, at, inside, v)
    write(param, at, inside, p - step_size * m / (square_root(v) * unbias + eps))


@triton.jit
def adam(
    chunk, param, grad, mean, square, peak, step, size, lr, lr_tensor, beta1, beta1_bits, beta2, beta2_bits,
    weight_decay, eps, grad_scale, found_inf, blocks,
    MAXIMIZE: tl.constexpr, DECAY: tl.constexpr, MATH: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr,
):  # fmt: skip
    """`peak` is AMSGrad's largest `square` so far. With a `grad_scale`, the unscaled gradient is stored."""
    if lr_tensor is None:
        rate = number(lr, MATH)
    else:
        rate = cast(tl.load(lr_tensor), MATH)
    if grad_scale is None:
        scale = tl.full((), 1, MATH)
    else:
        scale = cast(tl.load(grad_scale), MATH)
    keep1, keep2 = number(beta1, MATH), number(beta2, MATH)
    gain1, gain2 = complement(keep1, beta1_bits), complement(keep2, beta2_bits)
    steps = cast(tl.load(step), MATH)
    step_size = rate / _bias_correction(gain1, steps)
    unbias = 1 / square_root(_bias_correction(gain2, steps))
    decay, floor = number(weight_decay, MATH), number(eps, MATH)

    begin, whole, end = chunk_bounds(chunk, size, blocks, BLOCK)
    if found_inf is not None:
        skipped = tl.load(found_inf) == 1
        whole, end = tl.where(skipped, begin, whole), tl.where(skipped, begin, end)
    for first in range(begin, whole, BLOCK):
        _update(
            param, grad, mean, square, peak, first + tl.arange(0, BLOCK), None,
            scale, rate, decay, keep1, gain1, keep2, gain2, step_size, unbias, floor,
            grad_scale is not None, MAXIMIZE, DECAY,
        )  # fmt: skip
    for first in range(whole, end, TAIL):
        at = first + tl.arange(0, TAIL)
        _update(
            param, grad, mean, square, peak, at, at < end,
            scale, rate, decay, keep1, gain1, keep2, gain2, step_size, unbias, floor,
            grad_scale is not None, MAXIMIZE, DECAY,
        )  # fmt: skip
