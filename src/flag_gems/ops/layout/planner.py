from typing import Any

from flag_gems.ops.layout.kernels import pack
from flag_gems.ops.tile.sizes import ceil_div, power_of_two
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec

_RANK = 6


def contiguous_copy(ctx: Context, x: TensorSpec) -> TensorSpec:
    out = ctx.empty(x.shape, x.dtype)
    x = x.coalesced()
    require(x.ndim <= _RANK, f"more than {_RANK} dimensions with unrelated strides")
    x = x.expand((1,) * (_RANK - x.ndim) + x.shape)
    block = power_of_two(ctx.target.max_block // 16)
    sizes: dict[str, Any] = {f"size_{dim}": size for dim, size in enumerate(x.shape)}
    ctx.launch(
        pack,
        ceil_div(x.numel, block),
        **strided("x", x, *map(str, range(_RANK))),
        **sizes,
        out=out,
        count=x.numel,
        BLOCK=block,
        INDEX=ctx.index_type(x, out),
    )
    return out


def as_matrix(ctx: Context, x: TensorSpec, split: int) -> TensorSpec:
    """Dimensions before `split` as rows and the rest as columns: a view if there is one, else a copy."""
    matrix = x.as_matrix(split) or contiguous_copy(ctx, x).as_matrix(split)
    if matrix is None:  # Only a tensor with no elements gets here.
        return x.view((0, 0), (0, 0))
    return matrix


def with_contiguous_rows(ctx: Context, x: TensorSpec) -> TensorSpec:
    return x if x.strides[-1] == 1 or x.shape[-1] == 1 else contiguous_copy(ctx, x)
