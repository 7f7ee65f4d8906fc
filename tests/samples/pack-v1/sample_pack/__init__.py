"""A pack as it was written against the first `flag_gems.authoring`."""

import triton
import triton.language as tl

from flag_gems.authoring import FLOATS, Case, Operator, TensorSpec, ceil_div, elementwise_operands


@triton.jit
def kernel(out, x, numel, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, 2 * tl.load(x + offsets, offsets < numel), offsets < numel)


def plan(ctx, x):
    ctx.require_dtypes(FLOATS, x)
    out, x = elementwise_operands(ctx, x)
    ctx.launch(kernel, ceil_div(x.numel, 256), out=out, x=x, numel=x.numel, BLOCK=256)
    return out


def cases(dtype, tiny=False):
    yield Case("rows", (TensorSpec.dense((3, 5) if tiny else (4096, 4096), dtype),))


doubled = Operator("doubled", plan, reference=lambda x: 2 * x, cases=cases)
