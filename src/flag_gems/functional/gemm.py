"""Matrix products that run on Triton whether or not `enable()` was called."""

from typing import Any

import torch
from torch import Tensor

from flag_gems.functional.library import leave_to_pytorch, needs_grad
from flag_gems.functional.tracing import autocast, is_traced, obstacle
from flag_gems.ops.gemm import planner
from flag_gems.runtime import calls
from flag_gems.runtime.registry import Op


def mm(a: Tensor, b: Tensor) -> Tensor:
    return _product(planner.mm, (a, b), {})


def bmm(A: Tensor, B: Tensor) -> Tensor:
    return _product(planner.bmm, (A, B), {})


def addmm(bias: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _product(planner.addmm, (bias, mat1, mat2), {"beta": beta, "alpha": alpha})


def baddbmm(bias: Tensor, A: Tensor, B: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _product(planner.baddbmm, (bias, A, B), {"beta": beta, "alpha": alpha})


def _product(op: Op, tensors: Any, factors: dict[str, float]) -> Tensor:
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
