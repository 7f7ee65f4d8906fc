"""`flag_gems.attention`: windows, caps, ALiBi, sinks, and hooks written in Triton."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.runtime import KernelInterface

from flag_gems.functional.attention_ops import insist, programmable_op
from flag_gems.functional.tracing import autocast
from flag_gems.ops.attention.hooks import Hooks, register
from flag_gems.ops.attention.tiles import CONFIG_FIELDS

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
    out, lse, _ = insist(
        programmable_op,
        "flag_gems.attention",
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
        hooked=hooked,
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
