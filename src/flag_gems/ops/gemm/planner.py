"""ATen's matrix products."""

import torch

from flag_gems.ops.gemm import cases
from flag_gems.ops.gemm.epilogue_kernels import scale_and_add
from flag_gems.ops.gemm.template import Epilogue, multiply, sum_dtype
from flag_gems.ops.tile.dtypes import math_dtype
from flag_gems.ops.tile.sizes import ALL_FLOATS, NUMERIC
from flag_gems.runtime.context import Context
from flag_gems.runtime.overlap import same_elements
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.scalars import fits
from flag_gems.runtime.specs import ScalarSpec, TensorSpec, equals

Factor = ScalarSpec | float


@declare(
    "mm",
    aten=("mm", "mm.out", "mm.dtype", "mm.dtype_out"),
    writes=("out",),
    reference=torch.mm,
    cases=cases.mm,
)
def mm(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    out_dtype: torch.dtype | None = None,
    *,
    out: TensorSpec | None = None,
) -> TensorSpec:
    return _product(ctx, 2, a, b, out, out_dtype)


@declare(
    "bmm",
    aten=("bmm", "bmm.out", "bmm.dtype", "bmm.dtype_out"),
    writes=("out",),
    reference=torch.bmm,
    cases=cases.bmm,
)
def bmm(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    out_dtype: torch.dtype | None = None,
    *,
    out: TensorSpec | None = None,
) -> TensorSpec:
    return _product(ctx, 3, a, b, out, out_dtype)


@declare(
    "addmm",
    aten=("addmm", "addmm.out", "addmm_", "addmm.dtype", "addmm.dtype_out"),
    runtime_scalars=("beta", "alpha"),
    writes=("out",),
    reference=torch.addmm,
    cases=cases.addmm,
)
def addmm(
    ctx: Context,
    bias: TensorSpec,
    a: TensorSpec,
    b: TensorSpec,
    out_dtype: torch.dtype | None = None,
    *,
    beta: Factor = 1,
    alpha: Factor = 1,
    out: TensorSpec | None = None,
) -> TensorSpec:
    return _product(ctx, 2, a, b, out, out_dtype, bias, beta, alpha)


@declare(
    "baddbmm",
    aten=("baddbmm", "baddbmm.out"),
    runtime_scalars=("beta", "alpha"),
    writes=("out",),
    reference=torch.baddbmm,
    cases=cases.baddbmm,
)
def baddbmm(
    ctx: Context,
    bias: TensorSpec,
    a: TensorSpec,
    b: TensorSpec,
    *,
    beta: Factor = 1,
    alpha: Factor = 1,
    out: TensorSpec | None = None,
) -> TensorSpec:
    return _product(ctx, 3, a, b, out, None, bias, beta, alpha)


def _product(
    ctx: Context,
    rank: int,
    a: TensorSpec,
    b: TensorSpec,
    out: TensorSpec | None,
    out_dtype: torch.dtype | None,
    bias: TensorSpec | None = None,
    beta: Factor = 1,
    alpha: Factor = 1,
) -> TensorSpec:
    ctx.require_dtypes(NUMERIC if ctx.conditions.on_cpu else ALL_FLOATS, a, b, bias)
    dtype = out_dtype or a.dtype
    require(dtype in (a.dtype, math_dtype(a.dtype)), "out_dtype can only widen a half type to float32")
    require(b.dtype == a.dtype and (bias is None or bias.dtype in (a.dtype, dtype)), "dtypes differ")
    require(a.ndim == b.ndim == rank, f"operands must have {rank} dimensions")
    require(a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2], "shapes do not multiply")
    require(
        all(isinstance(x, ScalarSpec | int | float) for x in (alpha, beta)), "a factor is not a real number"
    )
    require(all(fits(x, math_dtype(dtype)) for x in (alpha, beta)), "a factor overflows the dtype")
    require(not equals(alpha, 0), "alpha is 0, where PyTorch's kernels differ over NaN")
    shape = (*a.shape[:-1], b.shape[-1])
    require(bias is None or (bias.broadcasts_to(shape) and not bias.on_host), "the bias does not broadcast")

    out = ctx.output(out, shape, dtype)
    # Each element of the bias is read by the program that then writes it, so `out` may be the bias.
    ctx.require_writable(out, a, b, None if bias is None or same_elements(bias, out) else bias)

    def batched(x: TensorSpec) -> TensorSpec:
        return x if rank == 3 else x.view((1, *x.shape), (0, *x.strides))

    epilogue = Epilogue()
    if bias is not None:
        epilogue = Epilogue(
            scale_and_add,
            extra=None if equals(beta, 0) else batched(bias.expand(shape)),
            alpha=None if equals(alpha, 1) else ctx.number(alpha, sum_dtype(dtype)),
            beta=None if equals(beta, 1) else ctx.number(beta, sum_dtype(dtype)),
        )
    multiply(ctx, batched(a), batched(b), batched(out), epilogue)
    return out
