"""Plans matmuls of 8-bit matrices on the GEMM template."""

import torch

from flag_gems.ops.quantized import matmul_kernels as hooks
from flag_gems.ops.quantized.scalings import BLOCK, FP8, scale_shape
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.plan import Decline, require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.triton_adapter.source import bind_hooks
from flag_gems.templates import gemm_kernels
from flag_gems.templates.gemm import Epilogue, Variation, multiply
from flag_gems.templates.mapping import copy
from flag_gems.templates.sizes import FLOATS

Scalings = tuple[str, str]
"""Of a, and of b's transpose."""

ATEN_SCALINGS = (
    ("tensor", "tensor"),
    ("row", "row"),
    ("block", "group"),
    ("group", "block"),
    ("group", "group"),
)
ALL_SCALINGS = (
    *ATEN_SCALINGS[:2],
    ("tensor", "row"),
    ("row", "tensor"),
    *ATEN_SCALINGS[2:],
    ("block", "block"),
)
"""Simplest first. Where the shapes fit several, they mean the same."""


def require_matrices(a: TensorSpec, b: TensorSpec) -> tuple[int, int]:
    """The shape of a @ b."""
    require(a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0], "shapes do not multiply")
    return a.shape[0], b.shape[1]


def find_scalings(
    a: TensorSpec, b: TensorSpec, scale_a: TensorSpec, scale_b: TensorSpec, among: tuple[Scalings, ...]
) -> Scalings:
    (m, n), k = require_matrices(a, b), a.shape[1]

    def fits(scaling: str, shape: tuple[int, ...], lines: int) -> bool:
        return set(shape) <= {1} if scaling == "tensor" else shape == scale_shape(scaling, lines, k)

    for left, right in among:
        if fits(left, scale_a.shape, m) and fits(right, scale_b.shape[::-1], n):
            return left, right
    raise Decline("the scales' shapes are not those of a pair of scalings that go together")


def multiply_scaled(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    scale_a: TensorSpec,
    scale_b: TensorSpec,
    scalings: Scalings,
    bias: TensorSpec | None,
    out_dtype: torch.dtype,
    fast: bool,
) -> TensorSpec:
    """(a * scale_a) @ (b * scale_b) + bias."""
    ctx.require_dtypes((torch.int8,) if a.dtype == torch.int8 else FP8, a, b)
    ctx.require_dtypes(FLOATS, bias, out_dtype)
    require(scale_a.dtype == scale_b.dtype == torch.float32, "scales must be float32")
    out = ctx.empty(require_matrices(a, b), out_dtype)
    m, n = out.shape
    require(bias is None or bias.shape == (n,), "the bias must be a vector with an element for each column")
    bias = bias and bias.expand((1, m, n))
    if scalings[0] in ("group", "block"):
        require(a.dtype in FP8, "INT8 takes scales for tensors and rows only")
        epilogue = Epilogue(gemm_kernels.scale_and_add, bias)
        variation = _scaling_each_step(scale_a, scale_b, scalings, a.shape[1])
    else:
        variation = Variation("int8", precision="int8") if a.dtype == torch.int8 else fp8_variation(fast)
        if scalings == ("tensor", "tensor"):
            epilogue = Epilogue(hooks.scale_by_tensors, bias, scale_a, scale_b)
        else:
            vectors = as_vector(ctx, scale_a, m), as_vector(ctx, scale_b, n)
            epilogue = Epilogue(hooks.scale_by_lines, bias, *vectors)
    if variation.two_sums:
        ctx.why_slower = "the matrix units wait while each step's sum is added"
    multiply_bytes(ctx, a, b, out, epilogue, variation)
    return out


def _scaling_each_step(scale_a: TensorSpec, scale_b: TensorSpec, scalings: Scalings, k: int) -> Variation:
    require(max(scale_a.span, scale_b.span) < INT32_LIMIT, "the scales span too much memory")
    names = ("row_scales", "column_scales")
    blocks = {name: hooks.block_scale for name, own in zip(names, scalings, strict=True) if own == "block"}
    return Variation(
        name=f"fp8 {' '.join(scalings)}",
        hooks={"add_step": bind_hooks(hooks.add_scaled_step, **blocks)},
        values=(scale_a, *scale_a.strides, scale_b, *scale_b.strides[::-1], k),
        precision="fp8_fast",
        two_sums=True,
        longest_side=BLOCK,
    )


def as_vector(ctx: Context, scale: TensorSpec, length: int) -> TensorSpec:
    """A contiguous scale for each line."""
    if scale.numel == length and scale.contiguous:
        return scale
    spread = scale.view((length,), (sum(scale.coalesced().strides),))
    return copy(ctx, spread, ctx.empty((length,), scale.dtype))


def fp8_variation(fast: bool) -> Variation:
    precision = "fp8_fast" if fast else "fp8"
    return Variation(precision, precision=precision, two_sums=not fast)


def along_depth(ctx: Context, a: TensorSpec, b: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
    """As batches of one. The matrix units read 8 bits only along k, so what lies otherwise is copied."""

    def contiguous_rows(x: TensorSpec) -> TensorSpec:
        if x.strides[1] == 1 or x.shape[1] <= 1:
            return x
        ctx.why_slower = "an operand has to be transposed"
        return copy(ctx, x, ctx.empty(x.shape, x.dtype))

    return contiguous_rows(a).unsqueeze(0), contiguous_rows(b.transpose(0, 1)).transpose(0, 1).unsqueeze(0)


def multiply_bytes(
    ctx: Context, a: TensorSpec, b: TensorSpec, c: TensorSpec, epilogue: Epilogue, variation: Variation
) -> None:
    multiply(ctx, *along_depth(ctx, a, b), c.unsqueeze(0), epilogue, variation)
