"""Small kernels that an argument makes good or bad, and launches of them."""

import torch
import triton
import triton.language as tl

from flag_gems.runtime.context import Conditions, Context
from flag_gems.runtime.specs import TensorSpec


@triton.jit(do_not_specialize=["opaque_size"])
def copy(x, out, size, opaque_size, BLOCK: tl.constexpr):
    """A mask on `opaque_size` may end anywhere, so each element is moved alone."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    if opaque_size is not None:
        inside = at < opaque_size
    tl.device_assert(size > 0, "nothing to copy")
    tl.store(out + at, tl.load(x + at, inside), inside)


@triton.jit
def running_sum(x, out, steps, divisor, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for step in range(steps):
        row = step
        if divisor is not None:
            row = divisor // (step + 1)
        total += tl.load(x + row * BLOCK + at)
    tl.store(out + at, total)


@triton.jit
def product(a, b, out, steps, M: tl.constexpr, K: tl.constexpr, FLAW: tl.constexpr):
    m, k = tl.arange(0, M), tl.arange(0, K)
    total = tl.zeros((M, M), tl.float32)
    for step in range(steps):
        x = tl.load(a + step * M * K + m[:, None] * K + k[None, :])
        y = tl.load(b + step * M * K + k[:, None] * M + m[None, :])
        if FLAW == "widened":
            total = tl.dot(x.to(tl.float32), y.to(tl.float32), total, input_precision="ieee")
        else:
            total = tl.dot(x, y, total)
        if FLAW == "prints":
            tl.device_print("step", step)
    tl.store(out + m[:, None] * M + m[None, :], total.to(out.dtype.element_ty))


@triton.jit
def described_copy(x, out):
    out.store([0, 0], x.load([0, 0]))


@triton.jit
def with_assembly(x, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    y = tl.inline_asm_elementwise("ex2.approx.f32 $0, $1;", "=r,r", [tl.load(x + at)], tl.float32, True, 1)
    tl.store(out + at, y)


def _launch(target, kernel, **arguments):
    ctx = Context(Conditions(target), first_buffer=0)
    ctx.launch(kernel, 1, **arguments)
    return ctx.steps[0]


def copying(target, block=1024, opaque=False, address=0, **options):
    x = TensorSpec((4096,), (1,), torch.float32, address=address)
    size = {"size": 4096, "opaque_size": 4096 if opaque else None}
    return _launch(target, copy, x=x, out=x, BLOCK=block, **size, **options)


def summing(target, per_thread, divisor=None, warps=1):
    x = TensorSpec.dense((2**20,), torch.float32)
    block = per_thread * warps * target.warp_size
    return _launch(target, running_sum, x=x, out=x, steps=7, divisor=divisor, BLOCK=block, warps=warps)


def multiplying(target, flaw=None, m=64, k=32, **options):
    x = TensorSpec.dense((4096, 4096), torch.bfloat16)
    return _launch(target, product, a=x, b=x, out=x, steps=7, M=m, K=k, FLAW=flaw, **options)


def describing(target):
    x = Context(Conditions(target), 0).descriptor(TensorSpec.dense((64, 64), torch.bfloat16), (32, 64))
    return _launch(target, described_copy, x=x, out=x)


def assembling(target):
    x = TensorSpec.dense((128,), torch.float32)
    return _launch(target, with_assembly, x=x, out=x, BLOCK=128)
