"""Gives transformers' sliding windows and soft caps to our attention.

Models still build their own masks. A call changes hands only if its mask has a note and its attention
function is one that we know; the rest, and everything under a compiler, is left alone.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flag_gems.functional.attention_ops import programmable_op
from flag_gems.functional.attention_options import default_scale
from flag_gems.functional.library import needs_grad
from flag_gems.functional.tracing import autocast
from flag_gems.integrations.transformers_eager import applies_softcap
from flag_gems.integrations.transformers_masks import Band, note_on, noting
from flag_gems.runtime import calls

Attend = Callable[..., Any]

_SDPA_PARAMETERS = {"dropout", "scaling", "is_causal", "position_bias", "kwargs"}
_EAGER_FAMILIES = (
    "gemma2",
    "gemma3",
    "ministral",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
)
"""Their layers do nothing with the attention weights but hand them to `output_attentions`."""
_EAGER_MODULES = frozenset(f"transformers.models.{family}.modeling_{family}" for family in _EAGER_FAMILIES)

_undo: list[Callable[[], None]] = []


def install() -> None:
    """`transformers.modeling_utils` must have been imported."""
    interface = getattr(sys.modules["transformers.modeling_utils"], "AttentionInterface", None)
    masks = getattr(sys.modules.get("transformers.masking_utils"), "AttentionMaskInterface", None)
    if _undo or interface is None or masks is None or "get_interface" not in vars(interface):
        return
    for name in ("sdpa", "eager"):
        builders = masks._global_mapping
        if getattr(builders.get(name), "__module__", None) == "transformers.masking_utils":
            _swap(builders.get, builders.__setitem__, name, noting)
    _swap(vars(interface).get, functools.partial(setattr, interface), "get_interface", _choosing)


def uninstall() -> None:
    while _undo:
        _undo[-1]()
        _undo.pop()


def _swap(
    get: Callable[[str], Any], put: Callable[[str, Any], None], name: str, wrap: Callable[[Any], Any]
) -> None:
    original = get(name)
    replacement = wrap(original)
    # Another library may have patched it since.
    _undo.append(lambda: put(name, original) if get(name) is replacement else None)
    put(name, replacement)


def _choosing(get_interface: Callable[..., Attend]) -> Callable[..., Attend]:
    @functools.wraps(get_interface)
    def choose(*args: Any, **kwargs: Any) -> Attend:
        stock = get_interface(*args, **kwargs)
        if torch.compiler.is_compiling() or not _undo or not inspect.isfunction(stock):
            return stock
        return _in_place_of(stock)

    return choose


@functools.cache
def _in_place_of(stock: Attend) -> Attend:
    attempt: Attend
    home = stock.__globals__.get("__name__")  # A wrapper copies `__module__`, but not this.
    if home == "transformers.integrations.sdpa_attention" and stock.__name__ == "sdpa_attention_forward":
        if not _SDPA_PARAMETERS.issuperset(list(inspect.signature(stock).parameters)[5:]):
            return stock
        # Some releases ignore a cap, and some look it up to refuse it.
        attempt = functools.partial(_attempt_sdpa, "softcap" in stock.__code__.co_consts)
    elif home in _EAGER_MODULES and (caps := applies_softcap(stock)) is not None:
        attempt = functools.partial(_attempt_eager, caps)
    else:
        return stock

    @functools.wraps(stock)
    def attend(*args: Any, **options: Any) -> Any:
        ours = len(args) == 5 and not options.get("dropout") and not options.get("output_attentions")
        out = attempt(*args, options) if ours else None
        return stock(*args, **options) if out is None else (out.transpose(1, 2), None)

    return attend


def _attempt_sdpa(
    reads_cap: bool, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> Tensor | None:
    note = note_on(mask)
    if note is None or note.band is None or note.band.left is None or mask.dtype != torch.bool:
        return None
    if options.get("position_bias") is not None or (reads_cap and options.get("softcap") is not None):
        return None
    results = _attempt(q, k, v, mask, note.band, None, options.get("scaling"))
    return results and results[0]


def _attempt_eager(
    caps: bool, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> Tensor | None:
    note = note_on(mask)
    if note is None or not note.hides_weights or _is_watched(module) or not mask.is_floating_point():
        return None
    band, scale, softcap = note.band, options.get("scaling"), options.get("softcap") if caps else None
    if scale is None or softcap == 0 or (softcap is None and (band is None or band.left is None)):
        return None
    # An additive mask spreads a row of padding over every key, inside the window or not. Its lowest value
    # swallows the scores, so that row is the mean of v; but not in fp16, and not in its gradients.
    spreads = band is not None and not band.sees_itself
    if spreads and (needs_grad((q, k, v)) or mask.dtype == torch.float16 or q.shape[2] == 1):
        band, spreads = None, False
    results = _attempt(q, k, v, mask, band, softcap, scale)
    if results is None or not spreads:
        return results and results[0]
    out, lse, _ = results
    mean = v.mean(2, keepdim=True).repeat_interleave(q.shape[1] // v.shape[1], 1).to(out.dtype)
    return torch.where(lse[..., None] < torch.finfo(mask.dtype).min / 2, mean, out, out=out)


def _is_watched(module: torch.nn.Module) -> bool:
    """Whether a hook of the user's could read the weights."""
    hooks = (*module._forward_hooks.values(), *torch.nn.modules.module._global_forward_hooks.values())
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def _attempt(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    band: Band | None,
    softcap: float | None,
    scale: float | None,
) -> Any:
    if mask.shape[2:] != (q.shape[2], k.shape[2]):
        return None
    window = (None, None, 0) if band is None else (band.left, 0, band.offset)
    return programmable_op.attempt(
        *autocast(q, k, v),
        *(None, None, None if band and band.whole else mask, *window),
        softcap and float(softcap),
        default_scale(q) if scale is None else float(scale),
        *(None, None, "tokens"),
        routed=calls.settings.routed,
    )
