"""`nonzero`: the host reads how many there are, and a running count then gives each its place."""

import torch
from torch import Tensor
from torch._prims_common.wrappers import _resize_output_check

from flag_gems.ops.forms import form
from flag_gems.ops.mapping.operands import Addresses, Inside, Position
from flag_gems.ops.mapping.planner import map_elements
from flag_gems.ops.reduce.planner import count_nonzero
from flag_gems.ops.scan import cases
from flag_gems.ops.scan import nonzero_kernels as kernels
from flag_gems.ops.scan.planner import running_sum
from flag_gems.ops.tile.sizes import ALL_DTYPES
from flag_gems.runtime import calls
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.plan import NeedsData, require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec


def _reference(x: Tensor, size: int | None = None, out: Tensor | None = None) -> Tensor:
    return torch.nonzero(x, out=out)


@declare("nonzero", aten=("nonzero", "nonzero.out"), heavy=False, reference=_reference, cases=cases.nonzero)
def nonzero(
    ctx: Context, x: TensorSpec, size: int | None = None, out: TensorSpec | None = None
) -> TensorSpec:
    """`size` is the number of nonzero elements. ATen's call lacks it, and the host calls again with it."""
    ctx.require_dtypes(ALL_DTYPES, x)
    if out:
        require(out.dtype == torch.int64, "out= has another dtype")
        ctx.require_writable(out, x)
    if size is None and x.numel:
        raise NeedsData(_count_then_place)
    size = size or 0
    out = ctx.output(out, (size, x.ndim), torch.int64, (1, size))
    if not out.numel:
        return out

    flags = ctx.empty(x.shape, torch.bool)
    map_elements(ctx, kernels.is_set, [flags], x)
    flat = flags.view((x.numel,), (1,))
    ranks = running_sum(ctx, flat, 0, torch.int32 if x.numel < INT32_LIMIT else torch.int64)
    direct = x.ndim == 1 and out.contiguous
    found = out if direct else ctx.empty((size, 1), torch.int64)
    operands = (flat, ranks, Position((1,)), Addresses(found, (0,)), Inside(), size)
    map_elements(ctx, kernels.compact, [], *operands, shape=flat.shape, cost=4)
    for dim in range(0 if direct else x.ndim):
        map_elements(
            ctx, kernels.coordinate, [out.narrow(1, dim, 1)], found, flags.strides[dim], x.shape[dim]
        )
    return out


def _count_then_place(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    size = int(calls.run(count_nonzero, x, []))
    if out is None:
        return calls.run(nonzero, x, size)
    if out.shape != (size, x.ndim):
        _resize_output_check(out, (size, x.ndim))  # For PyTorch's warning.
        out.resize_(0)
    return calls.run(form(nonzero, "nonzero.out"), x, size, out=out)
