"""ATen's 8-bit matmuls, and ours, which has none of cuBLAS's limits on shapes and layouts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flag_gems.ops.quantized import matmul_kernels as kernels
from flag_gems.ops.quantized import workloads
from flag_gems.ops.quantized.matmuls import (
    ALL_SCALINGS,
    ATEN_SCALINGS,
    Scalings,
    as_vector,
    find_scalings,
    multiply_bytes,
    multiply_scaled,
    require_matrices,
)
from flag_gems.ops.quantized.scalings import BLOCK, FP8, dequantize
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tracing import needs_grad
from flag_gems.templates.gemm import Epilogue, Variation, multiply
from flag_gems.templates.mapping import copy
from flag_gems.templates.sizes import FLOATS, ceil_div

_RECIPES = {0: "tensor", 1: "row", 4: "group", 5: "block"}
"""By the value of `torch.nn.functional.ScalingType`."""


_ROWS_THAT_REPAY_WIDENING, _MOST_WIDENED_BYTES = 512, 2**27
"""On an H100 an INT8 weight that is widened in the main loop doubles a matmul's time, and a copy costs what
some 350 rows do."""


def quantized_mm_reference(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    use_fast_accum: bool = False,
) -> Tensor:
    out = dequantize(a, scale_a) @ dequantize(b, scale_b)
    return (out if bias is None else out + bias).to(out_dtype)


@declare(
    "quantized_mm",
    reference=quantized_mm_reference,
    cases=workloads.quantized_mm,
    custom_op=True,
    falls_back=False,
)
def quantized_mm_op(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    scale_a: TensorSpec,
    scale_b: TensorSpec,
    bias: TensorSpec | None,
    out_dtype: torch.dtype,
    use_fast_accum: bool,
) -> TensorSpec:
    scalings = find_scalings(a, b, scale_a, scale_b, ALL_SCALINGS)
    return multiply_scaled(ctx, a, b, scale_a, scale_b, scalings, bias, out_dtype, use_fast_accum)


@declare("scaled_mm", aten=("_scaled_mm", "_scaled_mm.out"), cases=workloads.scaled_mm)
def scaled_mm(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    scale_a: TensorSpec,
    scale_b: TensorSpec,
    bias: TensorSpec | None = None,
    scale_result: TensorSpec | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> TensorSpec:
    require(scale_result is None, "scale_result is given")
    scalings = find_scalings(a, b, scale_a, scale_b, ATEN_SCALINGS)
    return _multiply_as_aten(ctx, a, b, scale_a, scale_b, scalings, bias, out_dtype, use_fast_accum)


@declare("scaled_mm_v2", aten=("_scaled_mm_v2", "_scaled_mm_v2.out"), cases=workloads.scaled_mm_v2)
def scaled_mm_v2(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    scale_a: Sequence[TensorSpec],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[TensorSpec],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: TensorSpec | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> TensorSpec:
    """What `F.scaled_mm` calls."""
    require(all(len(x) == 1 for x in (scale_a, recipe_a, scale_b, recipe_b)), "scales have several levels")
    require(recipe_a[0] in _RECIPES and recipe_b[0] in _RECIPES, "no kernel for MX or NVFP4 scales")
    require(not any([*swizzle_a, *swizzle_b]), "scales are swizzled")
    require(tuple(contraction_dim) in ((), (1, 0)), "other dimensions are contracted")
    require_matrices(a, b)
    scalings = _RECIPES[recipe_a[0]], _RECIPES[recipe_b[0]]
    require(scalings in ATEN_SCALINGS, "the recipes do not go together")
    left = _by_lines(scale_a[0], scalings[0], a.shape[1])
    right = _by_lines(scale_b[0], scalings[1], a.shape[1])
    right = right.transpose(0, 1) if scalings[1] in ("group", "block") else right
    find_scalings(a, b, left, right, (scalings,))
    return _multiply_as_aten(ctx, a, b, left, right, scalings, bias, out_dtype, use_fast_accum)


def _by_lines(scale: TensorSpec, scaling: str, k: int) -> TensorSpec:
    """With k last. This overload puts it first in the scales of blocks, and pads it to a multiple of 4."""
    require(scaling == "tensor" or scale.ndim == 2, "a scale is not a matrix")
    if scaling != "block":
        return scale
    groups = ceil_div(k, BLOCK)
    require(scale.shape[0] == ceil_div(groups, 4) * 4, "the scales of blocks are not padded")
    return scale.narrow(0, 0, groups).transpose(0, 1)


def _multiply_as_aten(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    scale_a: TensorSpec,
    scale_b: TensorSpec,
    scalings: Scalings,
    bias: TensorSpec | None,
    out_dtype: torch.dtype | None,
    fast: bool,
) -> TensorSpec:
    ctx.require_dtypes(FP8, a, b)
    dtype = out_dtype or a.dtype
    require(dtype in FLOATS, "the result is not float16, bfloat16 or float32")
    if not ctx.conditions.on_cpu:
        require(b.shape[0] % 16 == b.shape[1] % 16 == 0, "k and n must be multiples of 16")
        require(a.strides[1] == b.strides[0] == 1, "a must be row-major and b column-major")
        require(torch.float8_e4m3fn in (a.dtype, b.dtype), "both operands are E5M2")
        require(
            bias is None or bias.dtype == dtype != torch.float32, "the bias must be of the result's half type"
        )
    return multiply_scaled(ctx, a, b, scale_a, scale_b, scalings, bias, dtype, fast)


@declare("int_mm", aten=("_int_mm", "_int_mm.out"), cases=workloads.int_mm)
def int_mm(ctx: Context, a: TensorSpec, b: TensorSpec) -> TensorSpec:
    ctx.require_dtypes((torch.int8,), a, b)
    m, n = require_matrices(a, b)
    suits_cublas = m > 16 and all(size and size % 8 == 0 for size in b.shape)
    require(suits_cublas or ctx.conditions.on_cpu, "m must be over 16, and k and n multiples of 8")
    out = ctx.empty((m, n), torch.int32)
    multiply_bytes(ctx, a, b, out, Epilogue(), Variation("int8", precision="int8"))
    return out


@declare("weight_int8pack_mm", aten=("_weight_int8pack_mm",), cases=workloads.weight_int8pack_mm)
def weight_int8pack_mm(ctx: Context, x: TensorSpec, weight: TensorSpec, scale: TensorSpec) -> TensorSpec:
    require(
        scale.ndim == 1 and (scale.dtype == x.dtype or not ctx.conditions.on_cpu), "the scales do not suit x"
    )
    return multiply_int8_weight(ctx, x, weight, scale, None)


def multiply_int8_weight(
    ctx: Context, x: TensorSpec, weight: TensorSpec, scale: TensorSpec, bias: TensorSpec | None
) -> TensorSpec:
    """x @ (weight * scale).T + bias, for a scale on each row of the weight."""
    ctx.require_dtypes(FLOATS, x, scale, bias)
    require(weight.dtype == torch.int8 and weight.ndim == 2, "the weight must be a matrix of int8")
    b = weight.transpose(0, 1)
    m, n = require_matrices(x, b)
    require(scale.shape in ((n,), (n, 1)), "there must be a scale for each row of the weight")
    require(bias is None or bias.shape == (n,), "there must be a bias for each row of the weight")
    out = ctx.empty((m, n), x.dtype)
    a, c, bias, scale = (
        x.unsqueeze(0),
        out.unsqueeze(0),
        bias and bias.expand((1, m, n)),
        as_vector(ctx, scale, n),
    )
    if m >= _ROWS_THAT_REPAY_WIDENING and weight.numel and ctx.target.is_hopper and x.dtype.itemsize == 2:
        _multiply_widened(ctx, a, weight, scale.view((n,), (1,)), bias, c)
        return out
    # The widened weights take registers, as a second tile of sums would.
    variation = Variation("int8 weights", {"add_step": kernels.add_widened_step}, two_sums=True)
    multiply(ctx, a, b.unsqueeze(0), c, Epilogue(kernels.scale_by_lines, bias, None, scale), variation)
    return out


def _multiply_widened(
    ctx: Context, a: TensorSpec, weight: TensorSpec, scale: TensorSpec, bias: TensorSpec | None, c: TensorSpec
) -> None:
    """Widens the weight once, some rows at a time, where the main loop would do so for each tile of a."""
    n, k = weight.shape
    height = ceil_div(n, ceil_div(2 * weight.numel, _MOST_WIDENED_BYTES) * 256) * 256
    scratch = ctx.empty((min(height, n), k), a.dtype)
    for first in range(0, n, height):
        rows = first, min(height, n - first)
        wide = copy(ctx, weight.narrow(0, *rows), scratch.narrow(0, 0, rows[1]))
        epilogue = Epilogue(
            kernels.scale_by_lines, bias and bias.narrow(2, *rows), None, scale.narrow(0, *rows)
        )
        multiply(ctx, a, wide.transpose(0, 1).unsqueeze(0), c.narrow(2, *rows), epilogue)


@quantized_mm_op.public
def quantized_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    use_fast_accum: bool = False,
) -> Tensor:
    """(a * scale_a) @ (b * scale_b) + bias, for two FP8 matrices or two of INT8."""
    if needs_grad((a, b, scale_a, scale_b, bias)):
        raise RuntimeError("quantized_mm has no gradient, and an input requires one. fp8_linear trains.")
    return quantized_mm_op(a, b, scale_a, scale_b, bias, out_dtype, use_fast_accum)
