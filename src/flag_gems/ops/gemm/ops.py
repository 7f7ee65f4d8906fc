"""ATen's matrix products."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.gemm import kernels, workloads
from flag_gems.runtime import calls
from flag_gems.runtime.calls import leave_to_pytorch
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Op
from flag_gems.runtime.specs import (
    ALIGNMENT,
    ScalarSpec,
    TensorSpec,
    dense_strides,
    equals,
    fits,
    same_elements,
)
from flag_gems.runtime.tracing import autocast, is_traced, needs_grad, obstacle
from flag_gems.templates import gemm_kernels, gemm_tiles
from flag_gems.templates.gemm import Epilogue, describe_problem, multiply, operand, sum_dtype
from flag_gems.templates.sizes import ALL_FLOATS, FLOATS, NUMERIC, ceil_div, math_dtype

Factor = ScalarSpec | float


@declare(
    "mm",
    aten=("mm", "mm.out", "mm.dtype", "mm.dtype_out"),
    writes=("out",),
    reference=torch.mm,
    cases=workloads.mm,
)
def mm_op(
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
    cases=workloads.bmm,
)
def bmm_op(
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
    cases=workloads.addmm,
)
def addmm_op(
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
    cases=workloads.baddbmm,
)
def baddbmm_op(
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
            gemm_kernels.scale_and_add,
            extra=None if equals(beta, 0) else batched(bias.expand(shape)),
            alpha=None if equals(alpha, 1) else ctx.number(alpha, sum_dtype(dtype)),
            beta=None if equals(beta, 1) else ctx.number(beta, sum_dtype(dtype)),
        )
    multiply(ctx, batched(a), batched(b), batched(out), epilogue)
    return out


# `_grouped_mm`: a product for each group, whose sizes only the device knows.

_CHECKED_OFFSETS = 256


@declare("grouped_mm", aten=("_grouped_mm",), cases=workloads.grouped_mm)
def grouped_mm(
    ctx: Context,
    a: TensorSpec,
    b: TensorSpec,
    offs: TensorSpec | None = None,
    bias: TensorSpec | None = None,
    out_dtype: torch.dtype | None = None,
) -> TensorSpec:
    ctx.require_dtypes(FLOATS, a, b)
    require(a.dtype == b.dtype and out_dtype in (None, a.dtype), "dtypes differ")
    require(bias is None, "a bias is given")
    require(a.ndim in (2, 3) and b.ndim in (2, 3), "operands must have 2 or 3 dimensions")
    require(a.shape[-1] == b.shape[-2], "shapes do not multiply")
    require(all(_has_aligned_lines(ctx, x) for x in (a, b)), "rows or columns are not aligned to 16 bytes")
    require((offs is None) == (a.ndim == b.ndim == 3), "offsets go with an operand of 2 dimensions")
    require(offs is None or (offs.ndim, offs.dtype) == (1, torch.int32), "offsets must be a vector of int32")
    groups = (offs or a).shape[0]
    require(all(x.ndim == 2 or x.shape[0] == groups for x in (a, b)), "the numbers of groups differ")

    m, n = a.shape[-2], b.shape[-1]
    out = _padded(ctx, (groups, m, n) if a.ndim == b.ndim else (m, n), a.dtype)
    if offs is None:
        multiply(ctx, a, b, out, Epilogue())
    elif out.numel:
        require(max(*a.shape, n, out.numel // 256) < INT32_LIMIT, "a dimension is too long")
        ctx.flops += 2 * m * n * a.shape[-1]
        _check_on_device(ctx, offs, a.shape[-1] if a.ndim == b.ndim else m if a.ndim == 2 else n)
        if a.ndim == b.ndim:
            _multiply_depth_groups(ctx, a, b, out, offs)
        elif a.ndim == 2:
            multiply_row_groups(ctx, a, b, out, offs)
        else:
            multiply_row_groups(ctx, b.transpose(0, 1), a.transpose(1, 2), out.transpose(0, 1), offs)
    return out


def _check_on_device(ctx: Context, offs: TensorSpec, length: int) -> None:
    ctx.launch(
        kernels.check_offsets,
        ceil_div(offs.numel, _CHECKED_OFFSETS),
        checks_indices=True,
        **strided("offsets", offs, "group"),
        groups=offs.numel,
        length=length,
        BLOCK=_CHECKED_OFFSETS,
    )


def _has_aligned_lines(ctx: Context, x: TensorSpec) -> bool:
    """What ATen asks of an operand."""
    (rows, cols), (down, across) = x.shape[-2:], x.strides[-2:]
    by_columns, by_rows = down == 1 and across >= max(rows, 1), across == 1 and down >= max(cols, 1)
    pitch = (across if by_columns else down) * x.dtype.itemsize
    return (by_columns or by_rows) and pitch % ALIGNMENT == 0 and (x.aligned or ctx.conditions.on_cpu)


def _padded(ctx: Context, shape: tuple[int, ...], dtype: torch.dtype) -> TensorSpec:
    """ATen aligns each row, so that the result can be an operand. Its ROCm build does not."""
    unit = 1 if torch.version.hip else ALIGNMENT // dtype.itemsize
    return ctx.empty_strided(shape, dense_strides((*shape[:-1], ceil_div(shape[-1], unit) * unit)), dtype)


def multiply_row_groups(ctx: Context, a: TensorSpec, b: TensorSpec, c: TensorSpec, offs: TensorSpec) -> None:
    """c[rows of g] = a[rows of g] @ b[g], where `offs` holds the end of each group."""
    (groups, k, n), m = b.shape, a.shape[0]
    problem = describe_problem(ctx, a.unsqueeze(0), b, c.unsqueeze(0), Epilogue())
    problem = replace(problem, batch=groups, m=ceil_div(m, max(groups, 1)))
    if a.strides[1] != 1:  # A group may start anywhere in a line of memory.
        problem = replace(problem, vectorised=False, describable=False)
    variant = _choose(ctx, "rows", problem)
    bands, steps = m // variant.block_m + groups + 1, ceil_div(k, variant.block_k)
    ctx.launch(
        kernels.gemm_row_groups,
        bands * ceil_div(n, variant.block_n),
        **operand(ctx, "a", a.unsqueeze(0), (variant.block_m, variant.block_k), variant.tma),
        **operand(ctx, "b", b, (variant.block_k, variant.block_n), variant.tma),
        **strided("c", c, "row", "col"),
        **_common_arguments(ctx, variant, a, b, c, offs),
        m=m,
        n=n,
        k=k if not variant.tma and steps * variant.block_k > k else None,
        bands=bands,
        steps=steps,
    )


def _multiply_depth_groups(
    ctx: Context, a: TensorSpec, b: TensorSpec, c: TensorSpec, offs: TensorSpec
) -> None:
    (groups, m, n), k = c.shape, a.shape[1]
    problem = describe_problem(ctx, a.unsqueeze(0), b.unsqueeze(0), c, Epilogue())
    vectorised = problem.vectorised and problem.layout == "tn"  # Else a group may start anywhere in a line.
    problem = replace(problem, batch=groups, k=ceil_div(k, groups), vectorised=vectorised, describable=False)
    variant = _choose(ctx, "depth", problem)
    ctx.launch(
        kernels.gemm_depth_groups,
        gemm_tiles.units(variant, problem),
        **strided("a", a, "row", "col"),
        **strided("b", b, "row", "col"),
        **strided("c", c, "batch", "row", "col"),
        **_common_arguments(ctx, variant, a, b, c, offs),
        m=m,
        n=n,
        k=k,
    )


def _choose(ctx: Context, divided: str, problem: gemm_tiles.Problem) -> gemm_tiles.GemmVariant:
    """The GEMM's tile for groups of even size. These schedules neither split k nor persist."""

    def simple(variant: gemm_tiles.GemmVariant) -> gemm_tiles.GemmVariant:
        return replace(variant, splits=1, persistent=False, halve_store=False)

    variant = ctx.choose(
        f"{divided} {problem.shape_class}",
        simple(gemm_tiles.default_variant(problem, ctx.target)),
        lambda: dict.fromkeys(map(simple, gemm_tiles.candidates(problem, ctx.target))),
    )
    require(problem.describable or not variant.tma, "TMA cannot address the operands")
    ctx.why_slower = gemm_tiles.why_slower(problem, ctx.target) or ctx.why_slower
    return variant


def _common_arguments(
    ctx: Context,
    variant: gemm_tiles.GemmVariant,
    a: TensorSpec,
    b: TensorSpec,
    c: TensorSpec,
    offs: TensorSpec,
) -> dict[str, Any]:
    if a.dtype == torch.bfloat16 and ctx.target.descriptors:
        ctx.why_slower = "PyTorch has a persistent grouped kernel for bf16 on this chip"
    return {
        **strided("offsets", offs, "group"),
        "groups": offs.shape[0],
        "warps": variant.warps,
        "stages": variant.stages,
        "BLOCK_M": variant.block_m,
        "BLOCK_N": variant.block_n,
        "BLOCK_K": variant.block_k,
        "GROUP": variant.group,
        "PRECISION": ctx.dot_precision(a.dtype),
        "INDEX": ctx.index_type(a, b, c, offs),
    }


# Matrix products that run on Triton whether or not `enable()` was called.


@mm_op.public
def mm(a: Tensor, b: Tensor) -> Tensor:
    return _direct_product(mm_op, (a, b), {})


@bmm_op.public
def bmm(A: Tensor, B: Tensor) -> Tensor:
    return _direct_product(bmm_op, (A, B), {})


@addmm_op.public
def addmm(bias: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _direct_product(addmm_op, (bias, mat1, mat2), {"beta": beta, "alpha": alpha})


@baddbmm_op.public
def baddbmm(bias: Tensor, A: Tensor, B: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _direct_product(baddbmm_op, (bias, A, B), {"beta": beta, "alpha": alpha})


def _direct_product(op: Op, tensors: Any, factors: dict[str, float]) -> Tensor:
    tensors = autocast(*tensors)
    reason = obstacle(tensors) or ("it is being traced" if is_traced(tensors[0]) else None)
    # While the op is patched, the fallback comes back through ATen and is counted there.
    patched = op.name in calls.settings.patched
    if reason and not patched:
        leave_to_pytorch(op, reason)
    prepared = None if reason else calls.prepare(op, tensors, factors, tentative=patched)
    if prepared is None:
        return op.reference(*tensors, **factors)
    if needs_grad(tensors):
        return _Product.apply(prepared, factors, *tensors)
    program, slots = prepared
    return program(slots)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prepared: Any, factors: dict[str, float], *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors[-2:])
        ctx.alpha, ctx.beta = factors.get("alpha", 1), factors.get("beta", 1)
        program, slots = prepared
        return program(slots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        *needs_bias, needs_a, needs_b = ctx.needs_input_grad[2:]
        multiply: Any = mm if a.ndim == 2 else bmm
        # Autograd sums the bias's gradient over the dimensions that were broadcast.
        grad_bias = [_times(grad, ctx.beta) if needed else None for needed in needs_bias]
        grad_a = _times(multiply(grad, b.mT), ctx.alpha) if needs_a else None
        grad_b = _times(multiply(a.mT, grad), ctx.alpha) if needs_b else None
        return None, None, *grad_bias, grad_a, grad_b


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
