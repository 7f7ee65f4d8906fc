"""The largest and smallest elements, where they are, and `any` and `all`, the extremes of truth."""

from collections.abc import Sequence

import torch

from flag_gems.ops.reduce import cases, reductions
from flag_gems.ops.reduce.reductions import Reduction
from flag_gems.ops.reduce.template import Dims, new_result, reduce_into, reduced_dims
from flag_gems.ops.tile.sizes import ALL_DTYPES, NUMERIC
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec

Pair = tuple[TensorSpec, TensorSpec]


def _searched_dims(ctx: Context, x: TensorSpec, dim: Dims) -> Sequence[int]:
    ctx.require_dtypes(ALL_DTYPES, x)
    dims = reduced_dims(x, dim)
    require(all(x.shape[dim] for dim in dims), "an empty dimension has no extreme")
    return dims


def _declare_extreme(name: str, plain: Reduction, located: Reduction) -> None:
    def value(ctx: Context, x: TensorSpec, dim: Dims = None, keepdim: bool = False) -> TensorSpec:
        dims = _searched_dims(ctx, x, dim)
        out = new_result(ctx, x, dims, keepdim, x.dtype)
        reduce_into(ctx, plain, x, dims, out)
        return out

    def position(ctx: Context, x: TensorSpec, dim: int | None = None, keepdim: bool = False) -> TensorSpec:
        ctx.require_dtypes(NUMERIC, x)
        dims = _searched_dims(ctx, x, dim)
        indices = new_result(ctx, x, dims, keepdim, torch.int64)
        reduce_into(ctx, located, x, dims, None, indices)
        return indices

    def both(ctx: Context, x: TensorSpec, dim: int, keepdim: bool = False) -> Pair:
        dims = _searched_dims(ctx, x, dim)
        values, indices = (new_result(ctx, x, dims, keepdim, dtype) for dtype in (x.dtype, torch.int64))
        reduce_into(ctx, located, x, dims, values, indices)
        return values, indices

    declare(name, aten=(name, f"{name}.unary_out"), heavy=False, cases=cases.whole)(value)
    declare(f"a{name}", aten=(f"a{name}", f"a{name}.out"), heavy=False, cases=cases.rows)(value)
    declare(f"arg{name}", aten=(f"arg{name}", f"arg{name}.out"), heavy=False, cases=cases.logits)(position)
    overloads = (f"{name}.dim", f"{name}.dim_{name}")
    declare(f"{name}_dim", aten=overloads, heavy=False, cases=cases.along_a_row)(both)


def _declare_truth(name: str, reduction: Reduction) -> None:
    def truth(ctx: Context, x: TensorSpec, dim: Dims = None, keepdim: bool = False) -> TensorSpec:
        ctx.require_dtypes(ALL_DTYPES, x)
        dtype = torch.uint8 if x.dtype == torch.uint8 else torch.bool
        # Unlike the other reductions, these two take an empty list to mean no dimension.
        dims = reduced_dims(x, dim) if dim is None or isinstance(dim, int) or dim else ()
        out = new_result(ctx, x, dims, keepdim, dtype)
        reduce_into(ctx, reduction, x, dims, out)
        return out

    overloads = [name, *(f"{name}.{variant}" for variant in ("all_out", "dim", "out", "dims", "dims_out"))]
    declare(name, aten=overloads, heavy=False, cases=cases.whole)(truth)


_declare_extreme("max", reductions.MAX, reductions.ARGMAX)
_declare_extreme("min", reductions.MIN, reductions.ARGMIN)
_declare_truth("any", reductions.ANY)
_declare_truth("all", reductions.ALL)


@declare("aminmax", aten=("aminmax", "aminmax.out"), heavy=False, cases=cases.whole)
def aminmax(ctx: Context, x: TensorSpec, *, dim: int | None = None, keepdim: bool = False) -> Pair:
    dims = _searched_dims(ctx, x, dim)
    least, most = (new_result(ctx, x, dims, keepdim, x.dtype) for _ in range(2))
    reduce_into(ctx, reductions.RANGE, x, dims, least, most)
    return least, most
