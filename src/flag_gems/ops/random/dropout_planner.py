import torch

from flag_gems.ops.layout.formats import elementwise_strides, preserved_strides, suggested_order
from flag_gems.ops.mapping.operands import As
from flag_gems.ops.mapping.planner import copy, fill, map_elements
from flag_gems.ops.random import cases, distribution_kernels
from flag_gems.ops.random.cases import MASK, TENSOR
from flag_gems.ops.random.sampling import Distribution, sample
from flag_gems.ops.tile.dtypes import math_dtype
from flag_gems.ops.tile.sizes import ALL_DTYPES, ALL_FLOATS
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.scalars import Scalar, within
from flag_gems.runtime.specs import TensorSpec, equals


@declare(
    "native_dropout",
    aten=("native_dropout",),
    heavy=False,
    runtime_scalars=("p",),
    cases=cases.matrices(TENSOR, 0.1, True),
)
def native_dropout(
    ctx: Context, x: TensorSpec, p: Scalar, train: bool | None
) -> tuple[TensorSpec, TensorSpec]:
    on_cpu, strides = ctx.conditions.on_cpu, preserved_strides(x)
    unchanged = train is False or not x.numel
    ctx.require_dtypes(ALL_DTYPES if unchanged else ALL_FLOATS, x)
    out = ctx.empty_strided(x.shape, strides, x.dtype)
    kept = ctx.empty_strided(x.shape, strides, x.dtype if on_cpu and not x.numel else torch.bool)
    if unchanged:
        return copy(ctx, x, out), fill(ctx, kept, True)
    require(within(p, 0, 1), "p is not a probability")
    if equals(p, 1) and not on_cpu:
        return fill(ctx, out, 0), fill(ctx, kept, False)
    return sample(ctx, Distribution(), None, out, x, p, kept=kept), kept


@declare(
    "native_dropout_backward",
    aten=("native_dropout_backward",),
    heavy=False,
    runtime_scalars=("scale",),
    cases=cases.matrices(TENSOR, MASK, 1.25),
)
def native_dropout_backward(ctx: Context, grad: TensorSpec, kept: TensorSpec, scale: Scalar) -> TensorSpec:
    require(kept.broadcasts_to(grad.shape), "the mask does not broadcast to the gradient")
    if ctx.conditions.on_cpu:
        ctx.require_dtypes(ALL_DTYPES, grad, kept)
        require(kept.dtype in (torch.bool, grad.dtype), "the mask has another dtype")
        dtype = grad.dtype if grad.dtype.is_floating_point else ctx.conditions.default_dtype
        out = ctx.empty_strided(grad.shape, elementwise_strides(grad.shape, [grad, kept]), dtype)
    else:
        ctx.require_dtypes(ALL_FLOATS, grad)
        require(kept.dtype == torch.bool, "the mask is not bool")
        out = ctx.empty(grad.shape, grad.dtype, suggested_order(grad))
    operands = (As(operand, math_dtype(out.dtype)) for operand in (grad, kept, scale))
    map_elements(ctx, distribution_kernels.dropout_backward, [out], *operands)
    return out
