import math

import torch

from flag_gems.ops.layout.planner import contiguous_copy
from flag_gems.ops.optim import cases, norm_kernels
from flag_gems.ops.optim.batching import Job, launch_jobs
from flag_gems.ops.optim.rows import require_lists
from flag_gems.ops.optim.tiles import choose_variant
from flag_gems.ops.tile.dtypes import math_dtype
from flag_gems.ops.tile.sizes import ALL_FLOATS
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec

_ORDERS = {0: "0", 1: "1", 2: "2", math.inf: "inf", -math.inf: "-inf"}
_PARTIALS_AT_ONCE = 1024


@declare("foreach_norm", aten=("_foreach_norm.Scalar",), cases=cases.lists(cases.TENSORS, 2))
def foreach_norm(
    ctx: Context, tensors: list[TensorSpec], ord: int | float = 2, dtype: torch.dtype | None = None
) -> tuple[TensorSpec, ...]:
    """Partial results are combined in a fixed order, so a norm repeats exactly."""
    require_lists(tensors)
    ctx.require_dtypes(ALL_FLOATS, *tensors, dtype)
    require(not isinstance(ord, bool), "the order is a bool")
    require(all(torch.promote_types(x.dtype, dtype) == dtype for x in tensors if dtype), "dtype= narrows")
    require(0 <= ord < math.inf or all(x.numel for x in tensors), "an empty tensor has no norm of this order")
    outs = [ctx.empty((), dtype or x.dtype) for x in tensors]
    variant = choose_variant(ctx, tensors, vectors=2 if ord in _ORDERS else 1)
    counts = [sum(variant.programs(size) for _, size in variant.pieces(x.numel)) for x in tensors]
    buffers = {
        kind: ctx.empty((sum(counts),), kind) for kind in dict.fromkeys(math_dtype(out.dtype) for out in outs)
    }

    chunks, totals, place = [], [], 0
    for x, out, count in zip(tensors, outs, counts, strict=True):
        partials = buffers[math_dtype(out.dtype)]
        shared = {"partials": partials, "ORDER": _ORDERS.get(ord, "p"), "EXTREME": math.isinf(ord)}
        last = {"root": ctx.number(1 / (ord or 1), partials.dtype), "BLOCK": _PARTIALS_AT_ONCE}
        totals.append(Job(1, {"out": out, "place": place, "count": count}, shared | last))
        shared |= {"p": ctx.number(ord, partials.dtype), **variant.arguments}
        array = x if x.packed else contiguous_copy(ctx, x)
        for start, size in variant.pieces(x.numel):
            own = {"x": array.view((size,), (1,), start), "size": size, "place": place}
            chunks.append(Job(variant.programs(size), own, shared))
            place += variant.programs(size)
    launch_jobs(ctx, "partial_norms", norm_kernels.partial_norms, chunks, variant.warps)
    launch_jobs(ctx, "norms", norm_kernels.norms, totals)
    return tuple(outs)
