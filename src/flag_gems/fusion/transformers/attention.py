"""Gives our attention the masks that transformers describes: causal, in a window, padded or packed."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.fusion import bypass, choices, swaps
from flag_gems.fusion.transformers import adapter, cache, masks
from flag_gems.fusion.transformers.masks import LazyMask, MaskRule, rule_of
from flag_gems.ops.attention.programmable_ops import default_scale, programmable_op
from flag_gems.runtime import calls
from flag_gems.runtime.tracing import autocast, needs_grad, will_be_recomputed

Attend = Callable[..., Any]

_SDPA_PARAMETERS = {"dropout", "scaling", "is_causal", "position_bias", "kwargs"}

_UNKNOWN_MASK = (
    "its mask is not a causal one that transformers built; in place of a 4-D mask, pass the 2-D mask"
)

_op = dataclasses.replace(programmable_op, falls_back=True)
"""A model has code of its own for the calls that the kernels decline."""

_chooser: swaps.Swap | None = None


def swaps_for(model: nn.Module) -> Iterator[swaps.Swap]:
    global _chooser
    if (stock := adapter.attention()) is None:
        return
    for name, builder in (("sdpa", adapter.SDPA_MASK), ("eager", adapter.EAGER_MASK)):
        swap = swaps.swap_of(stock.mask_builders, name, lambda: masks.build_and_describe)
        if swap and adapter.is_function(swap.original, builder):
            yield swap
    if _chooser := swaps.swap_of(stock.interface, "get_interface", lambda: _choose):
        yield _chooser


def suspend() -> Callable[[], None]:
    """Until the result is called, layers get transformers' own function if no mask needs ours."""
    if masks.has_built_a_rule or _chooser is None or _chooser not in swaps.unpinned():
        return lambda: None
    _chooser.remove()
    return _chooser.install


def _choose(get_interface: Callable[..., Attend], /, *args: Any, **kwargs: Any) -> Attend:
    """For layers that run as they are, as in decoding. A captured one gets its window by a pattern."""
    stock = get_interface(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling() or not masks.has_built_a_rule:
        return stock
    return _in_place_of(stock) if adapter.is_function(stock, adapter.SDPA) else stock


@functools.cache
def _in_place_of(stock: Attend) -> Attend:
    if not _SDPA_PARAMETERS.issuperset(list(inspect.signature(stock).parameters)[5:]):
        return stock
    # Some releases ignore a cap, and some look it up to refuse it.
    unknown = ("position_bias", *["softcap"] * ("softcap" in inspect.unwrap(stock).__code__.co_consts))

    @functools.wraps(stock)
    def by_rule(*args: Any, **options: Any) -> Any:
        ours = len(args) == 5 and not options.get("dropout") and not options.get("output_attentions")
        if ours and all(options.get(name) is None for name in unknown):
            layer, q, k, v, mask = args
            if "attention" in choices.ops_for(layer) and _rule_for_sdpa(mask, q, k) and _may_skip(stock):
                out = attend_by_rule(q, k, v, mask, options.get("scaling"))
                if out is not None:
                    return out.transpose(1, 2), None
        return stock(*args, **options)

    return by_rule


def _may_skip(stock: Attend) -> bool:
    if reason := bypass.why_not((stock,)):
        calls.fall_back(_op, reason, by_policy=True)
    return reason is None


def _matching_rule(mask: Tensor | None, q: Tensor, k: Tensor) -> MaskRule | None:
    mask_rule = rule_of(mask)
    return (
        mask_rule if mask_rule and mask is not None and mask.shape[2:] == (q.shape[2], k.shape[2]) else None
    )


def _rule_for_sdpa(mask: Any, q: Tensor, k: Tensor) -> MaskRule | None:
    """Of SDPA's mask, if it is known to empty tiles."""
    mask_rule = _matching_rule(mask, q, k)
    return (
        None
        if mask_rule is None or (mask_rule.left is None and q.shape[2] == 1) or mask.dtype != torch.bool
        else mask_rule
    )


def attend_by_rule(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float | None) -> Tensor | None:
    """SDPA's result, or None."""
    # For a static cache PyTorch would copy the keys for each head, and not split them among programs.
    if (mask_rule := _rule_for_sdpa(mask, q, k)) is None and not cache.is_static(cache.current.cache):
        if q.shape[2] > 1 and rule_of(mask) is None:
            calls.fall_back(_op, _UNKNOWN_MASK, by_policy=True)
        return None
    results = _attempt(q, k, v, mask, mask_rule, None, None, default_scale(q) if scale is None else scale)
    return results and results[0]


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, sinks: Any, cap: float | None, scale: float) -> Any:
    """What the matmuls and the softmax give, under a boolean or an additive mask."""
    mask_rule = _matching_rule(mask, q, k)
    # transformers' additive mask spreads a row of padding over every key, in the window or not. Its lowest
    # value swallows the scores, so that row is the mean of v; but not in fp16, and not in its gradients.
    spreads = (
        mask_rule is not None and not mask_rule.sees_itself and sinks is None and mask.is_floating_point()
    )
    if spreads and (
        needs_grad((q, k, v)) or will_be_recomputed() or mask.dtype == torch.float16 or q.shape[2] == 1
    ):
        mask_rule, spreads = None, False
    if (results := _attempt(q, k, v, mask, mask_rule, sinks, cap, scale)) is None:
        return None
    out, lse, _ = results
    if spreads:
        mean = v.mean(2, keepdim=True).repeat_interleave(q.shape[1] // v.shape[1], 1).to(out.dtype)
        return torch.where(lse[..., None] < torch.finfo(mask.dtype).min / 2, mean, out, out=out)
    if mask is None or sinks is not None or rule_of(mask):
        return out
    return out.masked_fill(lse[..., None] == -math.inf, math.nan)  # The softmax of a row that sees no key.


def _attempt(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    mask_rule: MaskRule | None,
    sinks: Any,
    cap: float | None,
    scale: float,
) -> Any:
    window = (None, None, 0) if mask_rule is None else (mask_rule.left, mask_rule.right, mask_rule.offset)
    if mask_rule and mask_rule.whole:
        mask, segments = None, mask_rule.segments
    else:
        mask, segments = mask.plain() if isinstance(mask, LazyMask) else mask, ()
    if mask is not None and mask.ndim < 2:
        mask = mask.reshape(1, -1)
    return _op.attempt(
        *autocast(q, k, v),
        *(None, sinks, mask, *window),
        *(cap and float(cap), float(scale), None, None, "tokens", *segments),
    )
