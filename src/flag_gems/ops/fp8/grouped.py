"""Plans the experts' grouped matmuls in FP8."""

from dataclasses import replace
from typing import NamedTuple

from flag_gems.ops.fp8 import grouped_kernels
from flag_gems.ops.fp8.rows import E4M3
from flag_gems.ops.fp8.transpose_ops import common_scales
from flag_gems.ops.gemm.grouped_ops import row_arguments, row_variant
from flag_gems.ops.quantized.matmuls import fp8_variation
from flag_gems.runtime.context import Context
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates import gemm_tiles
from flag_gems.templates.gemm import Epilogue, describe_problem, operand, result, varied
from flag_gems.templates.sizes import ceil_div


class Operand(NamedTuple):
    """FP8 rows and their scales: a weight's, or one for each place."""

    values: TensorSpec
    scales: TensorSpec
    picks: TensorSpec | None = None
    """Each place's row, if they are not in order."""


def multiply_places(
    ctx: Context,
    x: Operand,
    weight: Operand,
    ends: TensorSpec,
    out: TensorSpec,
    bias: TensorSpec | None = None,
) -> TensorSpec:
    """out[place] = x[place] @ weight[expert]^T + bias[expert]."""
    operands = x.values, weight.values.transpose(1, 2), out
    arguments = row_arguments(ctx, row_variant(ctx, *operands, x.picks), *operands, ends, x.picks)
    arguments["PRECISION"] = "fp8_fast"
    ctx.launch(
        grouped_kernels.scaled_row_groups,
        **arguments,
        a_scales=x.scales,
        b_scales=weight.scales,
        bias=bias,
    )
    ctx.flops += 2 * out.numel * x.values.shape[1]
    return out


def sum_over_places(
    ctx: Context, left: Operand, right: Operand, ends: TensorSpec, slots: int, out: TensorSpec
) -> None:
    """out[expert] = left[its places]^T @ right[its places]."""
    groups, m, n = out.shape
    factors, common = common_scales(
        ctx, groups, slots, left.scales, right.scales, picks=left.picks, other_picks=right.picks, ends=ends
    )
    a, b = (_transposed(ctx, x, factors, ends, slots).unsqueeze(0) for x in (left, right))
    b = b.transpose(1, 2)
    problem = replace(
        describe_problem(ctx, a, b, out, Epilogue()), batch=groups, k=ceil_div(slots, groups), unsplit=True
    )
    variation = fp8_variation(fast=False)
    variant = gemm_tiles.default_variant(varied(problem, variation), ctx.target)
    variant = replace(
        variant, block_k=min(variant.block_k, factors.shape[1]), splits=1, persistent=False, halve_store=False
    )
    ctx.launch(
        grouped_kernels.scaled_depth_groups,
        gemm_tiles.units(variant, problem),
        warps=variant.warps,
        stages=variant.stages,
        **operand(ctx, "a", a, (variant.block_m, variant.block_k), variant.tma),
        **operand(ctx, "b", b, (variant.block_k, variant.block_n), variant.tma),
        **result(ctx, out, variant, problem.widens),
        common=common,
        offsets=ends,
        m=m,
        n=n,
        BLOCK_M=variant.block_m,
        BLOCK_N=variant.block_n,
        BLOCK_K=variant.block_k,
        GROUP=variant.group,
        PRECISION=variation.precision,
        INDEX=ctx.index_type(a, b, out),
    )
    ctx.flops += 2 * slots * m * n


def _transposed(ctx: Context, x: Operand, factors: TensorSpec, ends: TensorSpec, slots: int) -> TensorSpec:
    cols, (tiles, tile) = x.values.shape[1], factors.shape
    out = ctx.empty((cols, tiles * tile), E4M3)
    ctx.launch(
        grouped_kernels.transpose_places,
        tiles * ceil_div(cols, tile),
        warps=8,
        x=x.values,
        picks=x.picks,
        factors=factors,
        offsets=ends,
        out=out,
        groups=ends.numel,
        slots=slots,
        tiles=tiles,
        cols=cols,
        x_row=x.values.strides[0],
        out_row=out.strides[0],
        INDEX=ctx.index_type(x.values, out),
    )
    return out
