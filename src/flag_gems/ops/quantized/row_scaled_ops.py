"""The matmul of FP8 training: scales by row, with an adapter and an addend in the same launch."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.quantized import matmul_kernels, row_scaled_kernels, workloads
from flag_gems.ops.quantized.matmuls import along_depth, as_vector, fp8_variation, require_matrices
from flag_gems.ops.quantized.scalings import FP8
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec, same_elements
from flag_gems.runtime.torch_adapter import disable_autocast
from flag_gems.templates import gemm_kernels
from flag_gems.templates.gemm import (
    Epilogue,
    describe_problem,
    has_tma,
    has_whole_lines,
    is_persistent,
    multiply,
    plan_persistent,
)
from flag_gems.templates.sizes import FLOATS, SMALLEST_DOT, power_of_two

_VECTOR = 8
_HIGHEST_RANK = 64
"""Of an adapter whose two tiles the registers can hold beside the sums."""


def row_scaled_mm_reference(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor | None,
    addend: Tensor | None,
    hidden: Tensor | None,
    up: Tensor | None,
    out_dtype: torch.dtype,
    use_fast_accum: bool,
    out: Tensor | None = None,
) -> Tensor:
    with disable_autocast():
        sums = a.float() @ b.float() * scale_a
        sums = sums if scale_b is None else sums * scale_b
        sums = sums if hidden is None or up is None else sums.addmm_(hidden.float(), up.float())
    sums = sums if addend is None else sums + addend
    return sums.to(out_dtype) if out is None else out.copy_(sums)


@declare(
    "row_scaled_mm",
    reference=row_scaled_mm_reference,
    cases=workloads.row_scaled_mm,
    writes=("out",),
    custom_op=True,
    falls_back=False,
)
def row_scaled_mm_op(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    scale_a: TensorSpec,
    scale_b: TensorSpec | None,
    addend: TensorSpec | None,
    hidden: TensorSpec | None,
    up: TensorSpec | None,
    out_dtype: torch.dtype,
    use_fast_accum: bool,
    out: TensorSpec | None = None,
) -> TensorSpec:
    """a @ b * scale_a * scale_b + hidden @ up + addend, rounded once. `out` may be the addend."""
    ctx.require_dtypes(FP8, a, b)
    ctx.require_dtypes((torch.float32,), scale_a, scale_b)
    ctx.require_dtypes(FLOATS, addend, out_dtype)
    ctx.require_dtypes((torch.float16, torch.bfloat16), hidden, up)
    m, n = require_matrices(a, b)
    are_lines = scale_a.shape == (m, 1) and (scale_b is None or scale_b.shape == (1, n))
    require(are_lines, "the scales must be a column for a and a row for b")
    require(addend is None or addend.broadcasts_to((m, n)), "the addend does not broadcast")
    if hidden or up:
        is_adapter = hidden and up and hidden.dtype == up.dtype and require_matrices(hidden, up) == (m, n)
        require(is_adapter, "the adapter must be two matrices of one dtype, with the result's shape")
    out = ctx.output(out, (m, n), out_dtype)
    apart = None if addend is None or same_elements(addend, out) else addend
    ctx.require_writable(out, a, b, scale_a, scale_b, hidden, up, apart)

    a, b = along_depth(ctx, a, b)
    c, addend = out.unsqueeze(0), addend and addend.expand((1, m, n))
    scale_a, scale_b = as_vector(ctx, scale_a, m), scale_b and as_vector(ctx, scale_b, n)
    variation = fp8_variation(use_fast_accum)
    can_persist = has_tma(ctx) and is_persistent(describe_problem(ctx, a, b, c, Epilogue(extra=addend)))
    if can_persist and hidden and up and _fits_epilogue(hidden, up):
        variation = replace(variation, name=f"{variation.name} adapter", values=(hidden, up))
        ctx.launch(
            row_scaled_kernels.gemm_row_scaled,
            **plan_persistent(ctx, a, b, c, addend, variation) | _adapter_arguments(hidden, up),
            scale_a=scale_a,
            scale_b=scale_b,
        )
        ctx.flops += 2 * m * n * up.shape[0]
        return out
    if hidden and up:
        epilogue, addend = Epilogue(gemm_kernels.scale_and_add, addend), ctx.empty(c.shape, torch.float32)
        multiply(ctx, hidden.unsqueeze(0), up.unsqueeze(0), addend, epilogue)
    multiply(ctx, a, b, c, Epilogue(matmul_kernels.scale_by_lines, addend, scale_a, scale_b), variation)
    return out


def _stored(up: TensorSpec) -> TensorSpec:
    return up if up.strides[1] == 1 else up.transpose(0, 1)


def _fits_epilogue(hidden: TensorSpec, up: TensorSpec) -> bool:
    return up.shape[0] <= _HIGHEST_RANK and has_whole_lines(hidden) and has_whole_lines(_stored(up))


def _adapter_arguments(hidden: TensorSpec, up: TensorSpec) -> dict[str, Any]:
    return {
        "hidden": hidden,
        "hidden_stride": hidden.strides[0] // _VECTOR,
        "up": up,
        "up_stride": _stored(up).strides[0] // _VECTOR,
        "RANK": up.shape[0],
        "BLOCK_RANK": power_of_two(up.shape[0], SMALLEST_DOT),
        "UP_TRANSPOSED": up.strides[1] != 1,
    }
