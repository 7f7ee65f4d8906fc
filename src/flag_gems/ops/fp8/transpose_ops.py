"""Turns FP8 rows into the operands of a sum over those rows, as both matmuls of a backward pass are.

The matrix units read FP8 only along the sum, where a scale must not vary. So the values are transposed, and
rounded again to the largest of their scales. That reads one byte an element, and never the unquantised
tensor. A weight's gradient has two such operands. They share each token's ratio to the largest evenly, which
doubles the range between tokens that survives.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.fp8 import transpose_kernels, workloads
from flag_gems.ops.fp8.rows import E4M3, Fp8Rows, require_rows
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import ALIGNMENT, TensorSpec
from flag_gems.templates.sizes import ceil_div

_SCALES_BLOCK = 4096


def common_scale_reference(scales: Tensor, others: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's factor, and the scale that the rows then have in common."""
    shares = scales if others is None else scales.sqrt() * others.sqrt()
    common = shares.amax(-2, keepdim=True).clamp(min=2.0**-126)
    return shares / common, common


def _reference(a: Tensor, scales_a: Tensor, b: Tensor | None, scales_b: Tensor | None) -> tuple[Any, ...]:
    factors, common = common_scale_reference(scales_a, scales_b)

    def transposed(x: Tensor) -> tuple[Tensor, Tensor]:
        values = F.pad((x.float() * factors).mT, (0, 0 if b is None else -x.shape[-2] % ALIGNMENT))
        return values.to(E4M3).contiguous(), common.expand(*values.shape[:-1], 1).contiguous()

    return *transposed(a), *((None, None) if b is None else transposed(b))


@declare("fp8_transpose", reference=_reference, cases=workloads.fp8_transpose, custom_op=True)
def fp8_transpose_op(
    ctx: Context, a: TensorSpec, scales_a: TensorSpec, b: TensorSpec | None, scales_b: TensorSpec | None
) -> tuple[TensorSpec, TensorSpec, TensorSpec | None, TensorSpec | None]:
    """a^T and its scales, for a matrix or a batch. With b, also b^T, and zeros pad the sum to whole vectors.

    Then only a^T @ b is right, not each by itself.
    """
    require(a.ndim == 2 or (a.ndim == 3 and a.contiguous and b is None), "a is no matrix or batch of them")
    require_rows(ctx, a, scales_a)
    require((b is None) == (scales_b is None), "b and its scales go together")
    if b and scales_b:
        require(b.shape[:-1] == a.shape[:-1], "the operands have different numbers of rows")
        require_rows(ctx, b, scales_b)
    matrices, rows = a.shape[0] if a.ndim == 3 else 1, a.shape[-2]
    require(matrices * max(*a.shape, *(b or a).shape) < INT32_LIMIT, "a dimension is too long")
    padded, tile = ceil_div(rows, ALIGNMENT) * ALIGNMENT if b else rows, transpose_kernels.TILE.value
    factors, common = common_scales(ctx, matrices, scales_a.numel, scales_a, scales_b, rows=rows)

    def transposed(x: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
        lines = (*x.shape[:-2], x.shape[-1])
        out, scales = ctx.empty((*lines, padded), E4M3), ctx.empty((*lines, 1), torch.float32)
        ctx.launch(
            transpose_kernels.transpose_rows,
            matrices * ceil_div(rows, tile) * ceil_div(x.shape[-1], tile),
            warps=8,
            x=x,
            factors=factors,
            common=common,
            out=out,
            out_scales=scales,
            rows=rows,
            cols=x.shape[-1],
            padded_rows=padded,
            x_row=x.strides[-2] if rows > 1 else x.shape[-1],
            INDEX=ctx.index_type(x, out),
        )
        return out, scales

    first, second = transposed(a), transposed(b) if b else (None, None)
    return *first, second[0], second[1]


def common_scales(
    ctx: Context, groups: int, count: int, scales: TensorSpec, others: TensorSpec | None, **grouping: Any
) -> tuple[TensorSpec, TensorSpec]:
    """Tiles of factors for `count` rows, and each group's scale. `grouping` is as the kernel takes it."""
    tile = transpose_kernels.TILE.value
    factors, common = (
        ctx.empty((count // tile + groups + 1, tile), torch.float32),
        ctx.empty((groups,), torch.float32),
    )
    grouping = dict.fromkeys(["picks", "other_picks", "ends", "rows"]) | grouping
    ctx.launch(
        transpose_kernels.common_scales,
        groups,
        warps=16,
        **grouping,
        scales=scales,
        others=others,
        factors=factors,
        common=common,
        BLOCK=min(_SCALES_BLOCK, ctx.target.max_block),
    )
    return factors, common


def transposed(rows: Fp8Rows) -> Fp8Rows:
    return Fp8Rows(*fp8_transpose_op(*rows, None, None)[:2])
