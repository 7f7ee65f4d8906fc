"""A matrix product with an epilogue: one of ours by name, or the caller's own."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.runtime import KernelInterface

from flag_gems.functional.gemm import mm
from flag_gems.functional.library import Gradient, LibraryOp, needs_grad
from flag_gems.functional.strict import StrictOp, prepare_or_raise
from flag_gems.functional.tracing import autocast, is_traced, obstacle
from flag_gems.ops.gemm import fused_planner
from flag_gems.ops.gemm.config import as_text
from flag_gems.ops.gemm.custom import custom_gemm
from flag_gems.ops.gemm.template import HOOK_ARGUMENTS
from flag_gems.runtime.engine import current_engine

_NAMES = ("relu", "gelu", "silu", "swiglu", "residual")


def gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    epilogue: Any = None,
    epilogue_args: Sequence[Any] = (),
    out_dtype: torch.dtype | None = None,
    config: Mapping[str, int] | None = None,
) -> Tensor:
    """epilogue(a @ b + bias), for a of (..., k) and b of (k, n). See docs/programmable.md#gemm."""
    if not a.ndim or b.ndim != 2 or a.shape[-1] != b.shape[0]:
        raise ValueError(f"a must be (..., k) and b (k, n); found {tuple(a.shape)} and {tuple(b.shape)}")
    if not isinstance(epilogue_args, tuple | list):
        raise TypeError(f"epilogue_args must be a tuple; found {type(epilogue_args).__name__}")
    a, b, bias = autocast(a, b, bias)
    shape = (*a.shape[:-1], b.shape[1])
    operands = (as_rows(a), b, _as_addend("the bias", bias, shape))
    if epilogue is None or isinstance(epilogue, str):
        out = _named(operands, shape, epilogue, epilogue_args, out_dtype or a.dtype, as_text(config))
    else:
        out = _custom(epilogue, (*operands, out_dtype or a.dtype, as_text(config)), tuple(epilogue_args))
    return out if a.ndim == 2 else out.view(*a.shape[:-1], out.shape[1])


def as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _as_addend(name: str, x: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    if x is None or x.ndim < 2:
        return x
    if x.ndim > len(shape) or any(
        own not in (1, size) for own, size in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} has shape {tuple(x.shape)}, which does not broadcast to {tuple(shape)}")
    return as_rows(x.expand(shape))


def _named(
    operands: tuple[Any, ...],
    shape: Sequence[int],
    name: str | None,
    values: Sequence[Any],
    out_dtype: torch.dtype,
    config: str | None,
) -> Tensor:
    if name is not None and name not in _NAMES:
        raise ValueError(f"epilogue is {name!r}; it must be a @triton.jit function or one of {_NAMES}")
    residual = None
    if name == "residual":
        if len(values) != 1 or not isinstance(values[0], Tensor):
            raise ValueError("the epilogue 'residual' needs epilogue_args=(residual,), one tensor")
        name, residual = None, _as_addend("the residual", values[0], shape)
    elif values:
        raise ValueError(f"the epilogue {name!r} takes no epilogue_args")
    keep = name not in (None, "relu") and needs_grad(operands)
    return _gemm(*operands, residual, name, out_dtype, keep, config)[0]


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    a, b, _, _, ctx.activation, *_ = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(a, b, output[0] if ctx.activation == "relu" else output[1])


def _backward(ctx: Any, grad: Tensor | None, grad_kept: Tensor | None) -> tuple[Any, ...]:
    """`grad_kept` arises only in a second derivative. Autograd sums what was broadcast."""
    a, b, kept = ctx.saved_tensors
    sums = grad_kept
    if grad is not None:
        own = _epilogue_backward(grad, kept, ctx.activation, a.dtype) if ctx.activation else grad.to(a.dtype)
        sums = own if sums is None else sums + own
    if sums is None:
        return (None,) * 8
    needs_a, needs_b, needs_bias, needs_residual = ctx.needs_input_grad[:4]
    grad_b = None
    if needs_b:  # In b's layout, which spares autograd a copy into a transposed weight's gradient.
        grad_b = mm(sums.mT, a).mT if b.stride(0) == 1 else mm(a.mT, sums)
    grad_a = mm(sums, b.mT) if needs_a else None
    return grad_a, grad_b, sums if needs_bias else None, grad if needs_residual else None, *[None] * 4


_gemm = StrictOp(
    fused_planner.gemm,
    "(Tensor a, Tensor b, Tensor? bias, Tensor? residual, str? activation, ScalarType out_dtype, bool keep,"
    " str? config) -> (Tensor, Tensor?)",
    Gradient(_save, _backward),
)
_epilogue_backward = LibraryOp(
    fused_planner.epilogue_backward, "(Tensor grad, Tensor kept, str activation, ScalarType dtype) -> Tensor"
)


def _custom(function: Any, args: tuple[Any, ...], values: tuple[Any, ...]) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_custom)(function, args, values)
    name = _checked_name(function, values)
    args += values
    if needs_grad(args):
        raise RuntimeError(
            f"the epilogue {name} has no gradient, and an input requires one. "
            "Use torch.no_grad(), detach the inputs, or take a named epilogue."
        )
    if reason := obstacle(args) or ("it is being traced" if is_traced(args[0]) else None):
        raise RuntimeError(f"the epilogue {name} cannot run here: {reason}")
    program, slots = prepare_or_raise(custom_gemm(function, values), args)
    try:
        return program(slots)
    except Exception as error:
        if current_engine().device_type != "cpu":
            raise
        # The interpreter has no compiler, and meets the function's faults as it runs.
        raise RuntimeError(f"the epilogue {name} did not compile or run: {error!r}") from error


def _checked_name(function: Any, values: tuple[Any, ...]) -> str:
    if not isinstance(function, KernelInterface):
        raise TypeError(f"epilogue must be a @triton.jit function or one of {_NAMES}; found {function!r}")
    name = function.fn.__name__
    if len(values) > len(HOOK_ARGUMENTS):
        raise ValueError(f"epilogue_args has {len(values)} items; the most is {len(HOOK_ARGUMENTS)}")
    for value in values:
        if not (value is None or isinstance(value, Tensor | int | float)):
            raise TypeError(f"epilogue_args holds tensors, numbers and None; found {value!r}")
    parameters = function.fn.__code__.co_argcount
    if not parameters - len(function.fn.__defaults__ or ()) <= 3 + len(values) <= parameters:
        raise TypeError(
            f"the epilogue {name}{inspect.signature(function.fn)} cannot take acc, rows, cols "
            f"and {len(values)} epilogue_args"
        )
    return name
