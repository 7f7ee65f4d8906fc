"""The dispatcher ops behind `flag_gems.attention` and `flash_attn_varlen_func`, and their one gradient rule.

Both start with q, k, v, slopes and sinks, and return the result, the log-sum-exp and the saved statistics.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from flag_gems.functional.attention import backward_flops, forward_flops
from flag_gems.functional.library import Gradient, LibraryOp, needs_grad
from flag_gems.functional.tracing import obstacle
from flag_gems.ops.attention import programmable_planner, varlen_planner
from flag_gems.ops.attention.hooks import named
from flag_gems.ops.attention.planner import memory_order
from flag_gems.runtime.calls import FallbackError
from flag_gems.runtime.engine import Refusal, current_engine
from flag_gems.runtime.plan import Decline
from flag_gems.runtime.program import KernelFailure

_LEARNED = "Tensor q, Tensor k, Tensor v, Tensor? slopes, Tensor? sinks"
_PROGRAMMABLE = (
    f"{_LEARNED}, Tensor? mask, int? left, int? right, SymInt offset, float? softcap, float scale,"
    " str? hooks, int[]? config, str layout"
)
_VARLEN = (
    f"{_LEARNED}, Tensor q_starts, Tensor k_bounds, Tensor? table, SymInt most_queries, SymInt most_keys,"
    " int? left, int? right, float? softcap, float scale"
)
_FORWARD = "({}) -> (Tensor, Tensor, Tensor)"
_BACKWARD = (
    "(Tensor grad, Tensor? grad_lse, Tensor out, Tensor rows, bool needs_slopes, {})"
    " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)"
)


def insist(op: LibraryOp, caller: str, *args: Any, hooked: bool = False) -> Any:
    """The op's results. A call that its kernels cannot take is an error that says why, not a fallback.

    PyTorch computes only what cannot be one op of ours: `torch.func`, export, a second derivative.
    """
    if reason := obstacle(args):
        if hooked:
            raise NotImplementedError(f"{caller} cannot run hooks here: {reason}")
        return op(*args)
    try:
        results = op.attempt(*args)
    except FallbackError:
        results = None
    except Exception as error:
        # The interpreter has no compiler, and meets a hook's faults as it runs.
        if hooked and not isinstance(error, torch.OutOfMemoryError):
            raise RuntimeError(
                f"{caller}: a hook does not compile: {type(error).__name__}: {error}"
            ) from error
        raise
    if results is None:
        raise _cause(op, caller, args, hooked)
    return results


def _cause(op: LibraryOp, caller: str, args: Sequence[Any], hooked: bool) -> Exception:
    engine, device = current_engine(), args[0].device
    try:
        plan = engine.plan(op.op, args, {}, device, routed=False)
        if not isinstance(plan, Refusal):
            engine.executor.program(plan, device)
            return RuntimeError(f"{caller}: its kernel failed to compile or load on an earlier call")
    except Decline as decline:
        plan = Refusal(str(decline))
    except KernelFailure as failure:
        fault = "a hook does not compile" if hooked else "the kernel does not compile"
        fault = "the tile does not fit" if "out of resource" in str(failure) else fault
        return RuntimeError(f"{caller}: {fault}: {_innermost(failure)}")
    tensors = [x for x in args if isinstance(x, Tensor)][:3]
    found = ", ".join(f"{tuple(x.shape)} of {x.dtype}" for x in tensors)
    return ValueError(f"{caller}: {plan.reason}; found {found}")


def _innermost(error: BaseException) -> BaseException:
    """Triton wraps an error once for each function that it was inlining; only the last is the hook."""
    return error if error.__cause__ is None else _innermost(error.__cause__)


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    out, _, rows = output
    ctx.constants = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.save_for_backward(out, rows, *(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.mark_non_differentiable(rows)
    ctx.set_materialize_grads(False)


def _backward(
    compute: Callable[..., Any], ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, _: None
) -> tuple[Any, ...]:
    out, rows, *tensors = ctx.saved_tensors
    args = [constant if x is None else x for x, constant in zip(tensors, ctx.constants, strict=True)]
    needs = ctx.needs_input_grad
    grad = torch.zeros_like(out) if grad is None else grad
    *grads, of_slopes, of_sinks = compute(needs, (grad, grad_lse, out, rows, needs[3]), args)
    for terms, learned, needed in zip((of_slopes, of_sinks), args[3:5], needs[3:5], strict=True):
        grads.append(terms.sum(-1).sum_to_size(learned.shape).to(learned.dtype) if needed else None)
    return *grads, *[None] * (len(args) - 5)


def _programmable_gradients(needs: Sequence[bool], saved: Sequence[Any], args: Sequence[Any]) -> Any:
    hooks = named(args[-3])
    if "score_mod" in hooks.given and hooks.score_mod_grad is None and (needs[0] or needs[1] or needs[3]):
        raise RuntimeError(
            "flag_gems.attention: a gradient through score_mod needs its derivative. "
            "Pass score_mod_grad(score, batch, head, q_idx, kv_idx)"
        )
    if needs[5]:
        raise NotImplementedError("programmable_attention has no gradient for its mask")
    if needs_grad((*saved, *args)):
        return _programmable_backward(*saved, *args)
    return insist(
        _programmable_backward, "flag_gems.attention's backward", *saved, *args, hooked=bool(hooks.given)
    )


def _varlen_gradients(needs: Sequence[bool], saved: Sequence[Any], args: Sequence[Any]) -> Any:
    if args[7] is not None:
        raise NotImplementedError("flash_attn_varlen_func has no gradient with a block_table")
    if needs[3] and args[3].ndim > 1:
        raise NotImplementedError(
            "flash_attn_varlen_func has a gradient only for alibi_slopes of shape (heads,)"
        )
    return _varlen_backward(*saved, *args)


programmable_op = LibraryOp(
    programmable_planner.programmable_attention,
    _FORWARD.format(_PROGRAMMABLE),
    Gradient(_save, functools.partial(_backward, _programmable_gradients)),
    lambda q, *rest: [memory_order(rest[-1], q.order)],
)
_programmable_backward = LibraryOp(
    programmable_planner.programmable_attention_backward,
    _BACKWARD.format(_PROGRAMMABLE),
    orders=lambda *args: [memory_order(args[-1], x.order) for x in args[5:8]],
)
varlen_op = LibraryOp(
    varlen_planner.varlen_attention,
    _FORWARD.format(_VARLEN),
    Gradient(_save, functools.partial(_backward, _varlen_gradients)),
)
_varlen_backward = LibraryOp(varlen_planner.varlen_attention_backward, _BACKWARD.format(_VARLEN))


# Counted as PyTorch counts attention under a mask, with no discount for a window.
register_flop_formula(torch.ops.flag_gems.programmable_attention)(forward_flops)


@register_flop_formula(torch.ops.flag_gems.programmable_attention_backward)
def _backward_flops(*shapes: Any, **_: Any) -> int:
    return backward_flops(shapes[0], *shapes[5:8])
