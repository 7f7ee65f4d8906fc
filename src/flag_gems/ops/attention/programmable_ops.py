"""Attention with a window, a cap, ALiBi, sinks and a user's hooks."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula
from triton.runtime import KernelInterface

from flag_gems.ops.attention import growth, launches, reference, tiles, workloads
from flag_gems.ops.attention.call import (
    Call,
    Gradients,
    Hooks,
    check,
    check_saved,
    gradient_orders,
    named,
    new_gradients,
    new_result,
    register,
    result_orders,
)
from flag_gems.ops.attention.ops import backward_flops, forward_flops
from flag_gems.ops.attention.tiles import CONFIG_FIELDS
from flag_gems.runtime import calls
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import Gradient, Named, SymInt, declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tracing import autocast, obstacle

_FIELDS = len(tiles.CONFIG_FIELDS)


def save_with_options(call: Any, out: Tensor, lse: Tensor, rows: Tensor) -> Named:
    """This and the next serve packed attention too."""
    inputs = dict(zip(call._fields, call, strict=False))
    return inputs | {"out": out, "rows": rows, "names": list(inputs)}


def gradients_with_options(backward_op: Any, saved: Any, needs: Any, grad: Any, grad_lse: Any) -> Named:
    grad = torch.zeros_like(saved.out) if grad is None else grad
    args = [getattr(saved, name) for name in saved.names]
    q, k, v, *terms = backward_op(grad, grad_lse, saved.out, saved.rows, needs.slopes, *args)
    grads = {"q": q, "k": k, "v": v}
    for name, of_queries in zip(("slopes", "sinks"), terms, strict=True):
        if getattr(needs, name):
            learned = getattr(saved, name)
            grads[name] = of_queries.sum(-1).sum_to_size(learned.shape).to(learned.dtype)
    return grads


def _gradients(saved: Any, needs: Any, grad: Tensor | None, grad_lse: Tensor | None) -> Named:
    hooks = named(saved.hooks)
    if hooks.score_mod is not None and hooks.score_mod_grad is None and (needs.q or needs.k or needs.slopes):
        raise RuntimeError(
            "flag_gems.attention: a gradient through score_mod needs its derivative. "
            "Pass score_mod_grad(score, batch, head, q_idx, kv_idx)"
        )
    if needs.mask:
        raise NotImplementedError("programmable_attention has no gradient for its mask")
    compute = (
        functools.partial(_hooked, programmable_backward_op) if hooks.given else programmable_backward_op
    )
    return gradients_with_options(compute, saved, needs, grad, grad_lse)


def _hooked(op: Callable[..., Any], *args: Any) -> Any:
    if reason := obstacle(args):
        raise NotImplementedError(f"flag_gems.attention cannot run hooks here: {reason}")
    if torch.compiler.is_dynamo_compiling():
        return op(*args)
    with calls.blaming("flag_gems.attention: a hook does not compile"):
        return op(*args)


@declare(
    "programmable_attention",
    reference=reference.programmable,
    cases=workloads.programmable,
    growth=growth.of_programmable,
    gradient=Gradient(save_with_options, _gradients),
    orders=result_orders,
    falls_back=False,
    backward_arguments=lambda call, out, lse, rows: (out, None, out, rows, False, *call),
    may_do_less=True,
)
def programmable_op(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    slopes: TensorSpec | None,
    sinks: TensorSpec | None,
    mask: TensorSpec | None,
    left: int | None,
    right: int | None,
    offset: SymInt,
    softcap: float | None,
    scale: float,
    hooks: str | None,
    config: Sequence[int] | None,
    layout: str,
    q_segments: TensorSpec | None = None,
    k_segments: TensorSpec | None = None,
) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    """Returns the result, each row's log-sum-exp, and its statistics for backward.

    `config` has `tiles.CONFIG_FIELDS` for the forward pass, and then for the backward pass.
    """
    call = Call(q, k, v, scale, mask, 0, left, right, offset, softcap, slopes, sinks, named(hooks))
    call = replace(call, q_segments=q_segments, k_segments=k_segments, config=(config or ())[:_FIELDS])
    check(ctx, call)
    out = new_result(ctx, call, layout)
    lse, rows = ctx.empty(q.shape[:3], torch.float32), ctx.empty((call.planes, *q.shape[:3]), torch.float32)
    # PyTorch has no fused kernel that changes scores, and under a mask it computes every tile.
    ctx.does_less = call.changes_scores or call.sinks is not None or launches.skips_many_tiles(call)
    ctx.does_less |= q_segments is not None
    launches.forward(ctx, call, out, rows, lse=lse)
    return out, lse, rows


@declare(
    "programmable_attention_backward",
    reference=reference.programmable_backward,
    cases=workloads.programmable_backward,
    custom_op=True,
    orders=gradient_orders,
    falls_back=False,
)
def programmable_backward_op(
    ctx: Context,
    grad: TensorSpec,
    grad_lse: TensorSpec | None,
    out: TensorSpec,
    rows: TensorSpec,
    needs_slopes: bool,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    slopes: TensorSpec | None,
    sinks: TensorSpec | None,
    mask: TensorSpec | None,
    left: int | None,
    right: int | None,
    offset: SymInt,
    softcap: float | None,
    scale: float,
    hooks: str | None,
    config: Sequence[int] | None,
    layout: str,
    q_segments: TensorSpec | None = None,
    k_segments: TensorSpec | None = None,
) -> tuple[TensorSpec, TensorSpec, TensorSpec, TensorSpec | None, TensorSpec | None]:
    """Gradients of q, k and v; and those of the slopes and the sinks, as a term for each query."""
    call = Call(q, k, v, scale, mask, 0, left, right, offset, softcap, slopes, sinks, named(hooks))
    call = replace(call, q_segments=q_segments, k_segments=k_segments, config=(config or ())[_FIELDS:])
    check(ctx, call)
    check_saved(call, grad, out, rows)
    require(not grad_lse or grad_lse.shape == q.shape[:3], "grad_lse has another shape")
    grad_q, grad_k, grad_v = new_gradients(ctx, call, layout)
    of_slopes, of_sinks = (
        ctx.empty(q.shape[:3], torch.float32) if x else None for x in (needs_slopes and slopes, sinks)
    )
    grads = Gradients(grad_q, grad_k, grad_v, slopes=of_slopes, sinks=of_sinks)
    launches.backward(ctx, call, grad, out, rows, grads, grad_lse=grad_lse)
    return grad_q, grad_k, grad_v, of_slopes, of_sinks


# Counted as PyTorch counts attention under a mask, with no discount for a window.
register_flop_formula(torch.ops.flag_gems.programmable_attention)(forward_flops)


@register_flop_formula(torch.ops.flag_gems.programmable_attention_backward)
def _backward_flops(
    grad: Any, grad_lse: Any, out: Any, rows: Any, needs_slopes: bool, *args: Any, **_: Any
) -> int:
    return backward_flops(grad, *args)


# `flag_gems.attention`: windows, caps, ALiBi, sinks, and hooks written in Triton.

Hook = Callable[..., Any]

_PLACE = ("batch", "head", "q_idx", "kv_idx")
_TILE_SIDES = (16, 32, 64, 128, 256, 512)
_ACCEPTED = {
    "owned": _TILE_SIDES,
    "walked": _TILE_SIDES,
    "stages": tuple(range(1, 9)),
    "warps": (1, 2, 4, 8, 16),
}
_hook_names: dict[tuple[int, ...], str] = {}


@programmable_op.public
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    score_mod: Hook | None = None,
    mask_mod: Hook | None = None,
    prob_mod: Hook | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    config: Mapping[str, Any] | None = None,
    score_mod_grad: Hook | None = None,
    q_offset: int = 0,
) -> Any:
    """Attention on (batch, heads, length, dim), where k and v may have fewer heads.

    Query i is at position `q_offset + i` and key j at j. A score is scaled, capped, given ALiBi's bias,
    passed through `score_mod` and masked; `prob_mod` scales its weight after the softmax. With `return_lse`
    the result is a pair, whose second part is each query's log-sum-exp. See docs/programmable.md#attention.
    """
    left, right = window_sides("window", window, causal)
    hooks = (score_mod, score_mod_grad, mask_mod, prob_mod)
    hooked = any(hook is not None for hook in hooks)
    if q.ndim != 4:
        raise ValueError(
            f"flag_gems.attention: q must be (batch, heads, length, dim); found {tuple(q.shape)}"
        )
    compute = functools.partial(_hooked, programmable_op) if hooked else programmable_op
    out, lse, _ = compute(
        *autocast(q, k, v),
        alibi_slopes,
        sinks,
        None,
        left,
        right,
        q_offset,
        float(softcap) if softcap else None,
        default_scale(q) if scale is None else float(scale),
        _name(hooks) if hooked else None,
        None if config is None else _flat_config(config),
        "input",
    )
    return (out, lse) if return_lse else out


def default_scale(q: Tensor) -> float:
    return float(max(int(q.shape[-1]), 1) ** -0.5)


def window_sides(
    name: str, window: Sequence[int | None] | None, causal: bool
) -> tuple[int | None, int | None]:
    """None stands for no limit, which a caller may also write as -1."""
    sides = (None, None) if window is None else window
    if not isinstance(sides, tuple | list) or len(sides) != 2 or not all(map(_is_side, sides)):
        raise ValueError(
            f"{name} must be (left, right), each a count of keys, or -1 or None; found {window!r}"
        )
    left, right = (None if side is None or side == -1 else side for side in sides)
    return left, 0 if causal else right


def _is_side(side: object) -> bool:
    return side is None or (isinstance(side, int) and side >= -1)


def _name(functions: Sequence[Any]) -> str:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_name)(functions)
    key = tuple(map(id, functions))
    if key not in _hook_names:
        _hook_names[key] = register(_checked(Hooks(*functions)))
    return _hook_names[key]


def _checked(hooks: Hooks) -> Hooks:
    if hooks.score_mod_grad is not None and hooks.score_mod is None:
        raise ValueError("score_mod_grad is given without a score_mod")
    symbols: dict[tuple[str, str, int], Any] = {}
    for role, hook in hooks.given.items():
        parameters = ("score", *_PLACE) if role.startswith("score") else _PLACE
        if not isinstance(hook, KernelInterface):
            raise TypeError(f"{role} must be a @triton.jit function; found {hook!r}")
        function = hook.fn
        if len((found := inspect.signature(function)).parameters) != len(parameters):
            raise TypeError(f"{role} must take ({', '.join(parameters)}); {function.__name__} takes {found}")
        # Triton would compile the first of them, and call it for both.
        if symbols.setdefault((function.__module__, function.__name__, len(parameters)), hook) is not hook:
            raise ValueError(f"two different hooks are both named {function.__name__}; rename one")
    return hooks


def _flat_config(config: Mapping[str, Any]) -> list[int]:
    forward = {name: value for name, value in config.items() if name != "backward"}
    passes = (forward, config.get("backward", {}))
    for fields in passes:
        for name, value in fields.items():
            if name not in _ACCEPTED:
                raise ValueError(
                    f"config has no field {name!r}; its fields are {', '.join(_ACCEPTED)} and backward"
                )
            if not isinstance(value, int) or value not in _ACCEPTED[name]:
                raise ValueError(f"config's {name} must be one of {_ACCEPTED[name]}; found {value!r}")
    return [fields.get(name, 0) for fields in passes for name in CONFIG_FIELDS]
