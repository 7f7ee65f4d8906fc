# mypy: allow-untyped-defs, allow-incomplete-defs
"""Kernels that walk lists of tensors as flat arrays, a chunk to a program."""

import triton
import triton.language as tl

from flag_gems.ops.pointwise.kernels import pow as power
from flag_gems.runtime.math_library import libdevice
from flag_gems.templates.tile_kernels import cast, complement, number

# Walking one chunk of a flat array. `inside` is None in whole blocks, which keeps their accesses wide.


@triton.jit
def chunk_bounds(chunk, size, blocks, BLOCK: tl.constexpr):
    """Where the chunk begins, where its whole blocks end, and where it ends."""
    begin = chunk * blocks * BLOCK
    end = tl.minimum(begin + blocks * BLOCK, size)
    return begin, end // BLOCK * BLOCK, end


@triton.jit
def read(x, at, inside, DTYPE: tl.constexpr):
    if inside is None:
        values = tl.load(x + at)
    else:
        values = tl.load(x + at, inside, other=0)
    return cast(values, DTYPE)


@triton.jit
def write(x, at, inside, values):
    tl.store(x + at, cast(values, x.dtype.element_ty), inside)


@triton.jit
def square_root(x):
    """Correctly rounded; in fp32 `tl.sqrt` is an approximation."""
    if x.dtype == tl.float32:
        result = tl.sqrt_rn(x)
    else:
        result = tl.sqrt(x)
    return result


@triton.jit
def larger(x, y):
    """NaN wins."""
    return tl.where((y > x) | (y != y), y, x)


# out = function(x, y, z, factor) at each element, and the functions. Each ignores what its op lacks.


@triton.jit
def function(x, y, z, factor):
    """The hook. Unbound, it fills with the scalar."""
    return y


@triton.jit
def _operand(array, at, inside, otherwise, COMMON: tl.constexpr):
    if array is None:
        values = tl.broadcast_to(otherwise, at.shape)
    else:
        values = cast(read(array, at, inside, COMMON), otherwise.dtype)
    return values


@triton.jit
def _apply(out, x, y, z, scalar, factor, at, inside, COMMON: tl.constexpr):
    result = function(
        _operand(x, at, inside, scalar, COMMON),
        _operand(y, at, inside, scalar, COMMON),
        _operand(z, at, inside, scalar, COMMON),
        factor,
    )
    if out is None:
        write(x, at, inside, cast(result, COMMON))
    else:
        write(out, at, inside, cast(result, COMMON))


@triton.jit
def elementwise(
    chunk, out, x, y, z, size, value, value_tensor, factor, blocks,
    COMMON: tl.constexpr, MATH: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr,
):  # fmt: skip
    """With no `out`, x is updated. `value`, or the element of `value_tensor`, stands for an absent array."""
    if value_tensor is None:
        scalar = number(value, MATH)
    else:
        scalar = cast(tl.load(value_tensor), MATH)
    weight = number(factor, MATH)
    begin, whole, end = chunk_bounds(chunk, size, blocks, BLOCK)
    for first in range(begin, whole, BLOCK):
        _apply(out, x, y, z, scalar, weight, first + tl.arange(0, BLOCK), None, COMMON)
    for first in range(whole, end, TAIL):
        at = first + tl.arange(0, TAIL)
        _apply(out, x, y, z, scalar, weight, at, at < end, COMMON)


@triton.jit
def _quotient(x, y):
    """Correctly rounded; in fp32 `/` is an approximation."""
    if x.dtype == tl.float32:
        result = tl.div_rn(x, y)
    else:
        result = x / y
    return result


@triton.jit
def add(x, y, z, factor):
    return x + factor * y


@triton.jit
def sub(x, y, z, factor):
    return x - factor * y


@triton.jit
def mul(x, y, z, factor):
    return x * y


@triton.jit
def div(x, y, z, factor):
    return _quotient(x, y)


@triton.jit
def addcmul(x, y, z, factor):
    return x + factor * (y * z)


@triton.jit
def addcdiv(x, y, z, factor):
    return x + factor * _quotient(y, z)


@triton.jit
def lerp(x, y, z, factor):
    # Measured from the nearer end, so that weights of 0 and 1 give the ends exactly.
    return tl.where(tl.abs(z) < 0.5, x + z * (y - x), y - (y - x) * (1 - z))


@triton.jit
def maximum(x, y, z, factor):
    return larger(x, y)


@triton.jit
def minimum(x, y, z, factor):
    return tl.where((y < x) | (y != y), y, x)


@triton.jit
def neg(x, y, z, factor):
    return x * cast(tl.full((), -1, tl.int32), x.dtype)  # Triton's -x is 0 - x, which never gives -0.


@triton.jit
def reciprocal(x, y, z, factor):
    return _quotient(tl.full(x.shape, 1, x.dtype), x)


@triton.jit
def sqrt(x, y, z, factor):
    return square_root(x)


@triton.jit
def power_of_scalar(x, y, z, factor):
    return power(y, x)


# One step of Adam or AdamW, in one pass over each parameter, its gradient and its moments.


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


@triton.jit
def _stored(x, like):
    return cast(cast(x, like.dtype.element_ty), x.dtype)


@triton.jit
def _update_by_steps(
    param, grad, mean, square, at, inside, shrink, l2, gain1, beta2, gain2, unbias, eps, step_size,
    MAXIMIZE: tl.constexpr, L2: tl.constexpr,
):  # fmt: skip
    p = read(param, at, inside, eps.dtype)
    g = read(grad, at, inside, eps.dtype)
    m = read(mean, at, inside, eps.dtype)
    v = read(square, at, inside, eps.dtype)
    if MAXIMIZE:
        g = -g
    if L2:
        g = _stored(g + l2 * p, param)
    m = _stored(lerp(m, g, gain1, None), param)
    v = _stored(_stored(v * beta2, param) + gain2 * (g * g), param)
    root = _stored(_stored(_quotient(_stored(square_root(v), param), unbias), param) + eps, param)
    write(mean, at, inside, m)
    write(square, at, inside, v)
    write(param, at, inside, _stored(p * shrink, param) + step_size * _quotient(m, root))


@triton.jit
def adam_by_steps(
    chunk, param, grad, mean, square, size, shrink, l2, gain1, beta2, gain2, unbias, eps, step_size, blocks,
    MAXIMIZE: tl.constexpr, L2: tl.constexpr, MATH: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr,
):  # fmt: skip
    """It rounds wherever PyTorch's eight passes store, since in a half type that changes the training."""
    kept, decay, floor = number(shrink, MATH), number(l2, MATH), number(eps, MATH)
    new1, old2, new2 = number(gain1, MATH), number(beta2, MATH), number(gain2, MATH)
    correction, rate = number(unbias, MATH), number(step_size, MATH)
    begin, whole, end = chunk_bounds(chunk, size, blocks, BLOCK)
    for first in range(begin, whole, BLOCK):
        _update_by_steps(
            param, grad, mean, square, first + tl.arange(0, BLOCK), None,
            kept, decay, new1, old2, new2, correction, floor, rate, MAXIMIZE, L2,
        )  # fmt: skip
    for first in range(whole, end, TAIL):
        at = first + tl.arange(0, TAIL)
        _update_by_steps(
            param, grad, mean, square, at, at < end,
            kept, decay, new1, old2, new2, correction, floor, rate, MAXIMIZE, L2,
        )  # fmt: skip


# Loss scaling: unscaling gradients, and moving the scale.


@triton.jit
def _unscaled(x, at, inside, factor):
    """Returns 0 for a finite element, and NaN for any other."""
    values = read(x, at, inside, factor.dtype)
    write(x, at, inside, values * factor)
    return values * 0


@triton.jit
def unscale(
    chunk, x, size, found_inf, inv_scale, blocks, MATH: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr
):
    factor = cast(tl.load(inv_scale), MATH)
    begin, whole, end = chunk_bounds(chunk, size, blocks, BLOCK)
    marks, tail_marks = tl.zeros((BLOCK,), MATH), tl.zeros((TAIL,), MATH)
    for first in range(begin, whole, BLOCK):
        marks += _unscaled(x, first + tl.arange(0, BLOCK), None, factor)
    for first in range(whole, end, TAIL):
        at = first + tl.arange(0, TAIL)
        tail_marks += _unscaled(x, at, at < end, factor)
    mark = tl.sum(marks, 0) + tl.sum(tail_marks, 0)
    if mark != mark:
        tl.store(found_inf, 1.0)  # Programs that race here all store the same value.


@triton.jit(do_not_specialize=["interval"])
def update_scale(scale, streak, found_inf, growth, backoff, interval):
    """`streak` counts the steps since the scale last changed."""
    old, steps = tl.load(scale), tl.load(streak) + 1
    overflowed, due = tl.load(found_inf) != 0, steps == interval
    grown = tl.where(due & (tl.abs(old * growth) < float("inf")), old * growth, old)
    tl.debug_barrier()  # Every thread reads these, and one writes them.
    tl.store(scale, tl.where(overflowed, old * backoff, grown))
    tl.store(streak, tl.where(overflowed | due, 0, steps))


# Each tensor's p-norm: a partial result for each chunk, then one program for each tensor.
#
# ORDER is "0", "1", "2", "inf", "-inf", or "p" for any other. The infinite ones take a maximum, the rest a
# sum.


@triton.jit
def _term(x, p, ORDER: tl.constexpr):
    if ORDER == "2":
        term = x * x
    elif ORDER == "0":
        term = tl.where(x != 0, 1, 0).to(x.dtype)
    elif ORDER == "p":
        term = libdevice.pow(tl.abs(x), tl.broadcast_to(p, x.shape))
    elif ORDER == "-inf":
        term = -tl.abs(x)
    else:
        term = tl.abs(x)
    return term


@triton.jit
def _nothing(SIZE: tl.constexpr, MATH: tl.constexpr, EXTREME: tl.constexpr):
    return tl.full((SIZE,), float("-inf") if EXTREME else 0, MATH)


@triton.jit
def _combined(a, b, EXTREME: tl.constexpr):
    return larger(a, b) if EXTREME else a + b


@triton.jit
def _total(terms, EXTREME: tl.constexpr):
    if EXTREME:
        total = tl.max(terms, 0) + tl.sum(tl.where(terms != terms, terms, 0), 0)  # tl.max drops NaN.
    else:
        total = tl.sum(terms, 0)
    return total


@triton.jit
def partial_norms(
    chunk, x, size, place, partials, p, blocks,
    ORDER: tl.constexpr, EXTREME: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr,
):  # fmt: skip
    """The tensor's partial results start at `place`."""
    MATH: tl.constexpr = partials.dtype.element_ty
    power = number(p, MATH)
    begin, whole, end = chunk_bounds(chunk, size, blocks, BLOCK)
    terms, tail = _nothing(BLOCK, MATH, EXTREME), _nothing(TAIL, MATH, EXTREME)
    for first in range(begin, whole, BLOCK):
        values = read(x, first + tl.arange(0, BLOCK), None, MATH)
        terms = _combined(terms, _term(values, power, ORDER), EXTREME)
    for first in range(whole, end, TAIL):
        at = first + tl.arange(0, TAIL)
        last = _term(read(x, at, at < end, MATH), power, ORDER)
        tail = tl.where(at < end, _combined(tail, last, EXTREME), tail)
    tl.store(partials + place + chunk, _combined(_total(terms, EXTREME), _total(tail, EXTREME), EXTREME))


@triton.jit
def norms(
    chunk, out, place, count, partials, root, ORDER: tl.constexpr, EXTREME: tl.constexpr, BLOCK: tl.constexpr
):
    MATH: tl.constexpr = partials.dtype.element_ty
    terms = _nothing(BLOCK, MATH, EXTREME)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        terms = tl.where(
            at < count, _combined(terms, read(partials + place, at, at < count, MATH), EXTREME), terms
        )
    total = tl.abs(_total(terms, EXTREME))
    if ORDER == "2":
        total = square_root(total)
    if ORDER == "p":
        total = libdevice.pow(total, number(root, MATH))
    tl.store(out, cast(total, out.dtype.element_ty))
