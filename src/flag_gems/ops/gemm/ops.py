"""ATen's matmuls."""

from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.gemm import workloads
from flag_gems.ops.gemm.tiny import are_tiny, multiply_tiny
from flag_gems.runtime import calls
from flag_gems.runtime.calls import leave_to_pytorch
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Op
from flag_gems.runtime.specs import ScalarSpec, TensorSpec, equals, fits, same_elements
from flag_gems.runtime.tracing import autocast, is_traced, needs_grad, obstacle
from flag_gems.templates import gemm_kernels
from flag_gems.templates.gemm import Epilogue, multiply, sum_dtype
from flag_gems.templates.sizes import ALL_FLOATS, NUMERIC, math_dtype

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
    return _plan_matmul(ctx, 2, a, b, out, out_dtype)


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
    return _plan_matmul(ctx, 3, a, b, out, out_dtype)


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
    return _plan_matmul(ctx, 2, a, b, out, out_dtype, bias, beta, alpha)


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
    return _plan_matmul(ctx, 3, a, b, out, None, bias, beta, alpha)


def _plan_matmul(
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
    # PyTorch first copies to the result any bias but addmm's row, unless the two are one tensor.
    if bias is not None and epilogue.extra is not None:
        ctx.class_suffix = " in place" if same_elements(bias, out) else " bias" * (rank == 3)
    plan = multiply_tiny if are_tiny(ctx, batched(a), batched(b)) else multiply
    plan(ctx, batched(a), batched(b), batched(out), epilogue)
    return out


# Matmuls that run on Triton whether or not `enable()` was called.


@mm_op.public
def mm(a: Tensor, b: Tensor) -> Tensor:
    return _direct_matmul(mm_op, (a, b), {})


@bmm_op.public
def bmm(A: Tensor, B: Tensor) -> Tensor:
    return _direct_matmul(bmm_op, (A, B), {})


@addmm_op.public
def addmm(bias: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _direct_matmul(addmm_op, (bias, mat1, mat2), {"beta": beta, "alpha": alpha})


@baddbmm_op.public
def baddbmm(bias: Tensor, A: Tensor, B: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return _direct_matmul(baddbmm_op, (bias, A, B), {"beta": beta, "alpha": alpha})


def _direct_matmul(op: Op, tensors: Any, factors: dict[str, float]) -> Tensor:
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
        return _Matmul.apply(prepared, factors, *tensors)
    program, slots = prepared
    return program(slots)


class _Matmul(torch.autograd.Function):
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
