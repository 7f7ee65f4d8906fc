"""Gives transformers' sliding windows to our attention, by what is known of the masks that it builds."""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from flag_gems.ops.attention.programmable_ops import default_scale, programmable_op
from flag_gems.runtime import calls
from flag_gems.runtime.tracing import autocast, needs_grad, will_be_recomputed

# Notes, as transformers builds a mask, what can be proved of it without reading it.


@dataclass(frozen=True)
class Band:
    """Query i sees no key outside `offset + i - left` to `offset + i`. A `left` of None has no limit."""

    left: int | None
    offset: int
    whole: bool
    """It sees every key inside, so the mask itself is not needed."""
    sees_itself: bool
    """No row of the mask is empty."""


_notes = WeakIdKeyDictionary()
"""Each mask's band and version."""
has_built_a_window = False


def note_on(mask: object) -> Band | None:
    """None for a mask that was built elsewhere, or changed since."""
    if not isinstance(mask, Tensor):
        return None
    band, version = _notes.get(mask, (None, None))
    return band if band and version == mask._version else None


def noting(build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def build_and_note(*args: Any, **kwargs: Any) -> Any:
        global has_built_a_window
        if args or torch.compiler.is_dynamo_compiling():
            return build(*args, **kwargs)
        with torch.inference_mode(False):  # Only an ordinary tensor counts the writes to it.
            mask = build(**kwargs)
        if type(mask) is Tensor and mask.ndim == 4 and not mask.is_inference():
            _notes[mask] = (band := _band(kwargs, *mask.shape[2:])), mask._version
            has_built_a_window |= band is not None and band.left is not None
        return mask

    return build_and_note


def _band(request: dict[str, Any], queries: int, keys: int) -> Band | None:
    # A static cache keeps its length on the device, and reading that would wait for it.
    first_query, first_key = request.get("q_offset"), request.get("kv_offset")
    if type(first_query) is not int or type(first_key) is not int:
        return None
    offset = first_query - first_key
    rules = _rules(request.get("mask_function"))
    names = {name for name, _ in rules}
    windows = [width for name, width in rules if name == "window"]
    if "causal" not in names or not 0 <= offset <= keys - queries:
        return None
    plain = request.get("attention_mask") is None and "unknown" not in names
    return Band(min(windows) - 1 if windows else None, offset, plain and "packed" not in names, plain)


def _rules(function: Any) -> list[tuple[str, int]]:
    """The rules that must all hold for a key to be seen, found by the identity of transformers' own code."""
    masking = sys.modules["transformers.masking_utils"]
    if function is masking.causal_mask_function:
        return [("causal", 0)]
    width = _captured(function, "sliding_window_overlay", "sliding_window")
    if type(width) is int and width > 0:
        return [("window", width)]
    if _captured(function, "packed_sequence_mask_function", "packed_sequence_mask") is not None:
        return [("packed", 0)]
    parts = _captured(function, "and_masks", "mask_functions")
    if parts is None:
        return [("unknown", 0)]
    if ("packed", 0) in _rules(parts[-1]):
        # Positions rise by one within a packed sequence, so counting in them moves no window.
        parts = [_captured(x, "remap_positions_for_packed_sequence", "mask_function") or x for x in parts]
    return [rule for part in parts for rule in _rules(part)]


def _captured(function: Any, factory: str, variable: str) -> Any:
    """The value that `function` closes over, if that factory of transformers' made it."""
    code = getattr(function, "__code__", None)
    maker = getattr(getattr(sys.modules["transformers.masking_utils"], factory, None), "__code__", None)
    if code is None or maker is None or not any(code is made for made in maker.co_consts):
        return None
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    return cells[variable].cell_contents if variable in cells else None


# Gives transformers' sliding windows to our attention, by what was proved of each mask.

Attend = Callable[..., Any]

_SDPA_PARAMETERS = {"dropout", "scaling", "is_causal", "position_bias", "kwargs"}

_undo: list[Callable[[], None]] = []


def install() -> None:
    interface = getattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface", None)
    mask_interface = getattr(sys.modules.get("transformers.masking_utils"), "AttentionMaskInterface", None)
    if _undo or interface is None or mask_interface is None or "get_interface" not in vars(interface):
        return
    for name in ("sdpa", "eager"):
        builders = mask_interface._global_mapping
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
    """For layers that run as they are, as in decoding. A captured one gets its window by a pattern."""

    @functools.wraps(get_interface)
    def choose(*args: Any, **kwargs: Any) -> Attend:
        stock = get_interface(*args, **kwargs)
        if (
            torch.compiler.is_dynamo_compiling()
            or not (_undo and has_built_a_window)
            or not inspect.isfunction(stock)
        ):
            return stock
        return _in_place_of(stock)

    return choose


@functools.cache
def _in_place_of(stock: Attend) -> Attend:
    home = stock.__globals__.get("__name__")  # A wrapper copies `__module__`, but not this.
    if home != "transformers.integrations.sdpa_attention" or stock.__name__ != "sdpa_attention_forward":
        return stock
    if not _SDPA_PARAMETERS.issuperset(list(inspect.signature(stock).parameters)[5:]):
        return stock
    # Some releases ignore a cap, and some look it up to refuse it.
    unknown = ("position_bias", *["softcap"] * ("softcap" in stock.__code__.co_consts))

    @functools.wraps(stock)
    def in_window(*args: Any, **options: Any) -> Any:
        ours = len(args) == 5 and not options.get("dropout") and not options.get("output_attentions")
        if ours and all(options.get(name) is None for name in unknown):
            _, q, k, v, mask = args
            if (out := attend_in_window(q, k, v, mask, options.get("scaling"))) is not None:
                return out.transpose(1, 2), None
        return stock(*args, **options)

    return in_window


def _band_of(mask: Tensor | None, q: Tensor, k: Tensor) -> Band | None:
    band = note_on(mask)
    return band if band and mask is not None and mask.shape[2:] == (q.shape[2], k.shape[2]) else None


def attend_in_window(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float | None) -> Tensor | None:
    """SDPA's result, if the mask is known to be a window."""
    band = _band_of(mask, q, k)
    if band is None or band.left is None or mask.dtype != torch.bool:
        return None
    scale = default_scale(q) if scale is None else scale
    results = _attempt(q, k, v, mask, band, None, None, scale, calls.settings.routed)
    return results and results[0]


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, sinks: Any, cap: float | None, scale: float) -> Any:
    """What the products and the softmax give, under a boolean or an additive mask."""
    band = _band_of(mask, q, k)
    # transformers' additive mask spreads a row of padding over every key, in the window or not. Its lowest
    # value swallows the scores, so that row is the mean of v; but not in fp16, and not in its gradients.
    spreads = band is not None and not band.sees_itself and sinks is None and mask.is_floating_point()
    if spreads and (
        needs_grad((q, k, v)) or will_be_recomputed() or mask.dtype == torch.float16 or q.shape[2] == 1
    ):
        band, spreads = None, False
    if (results := _attempt(q, k, v, mask, band, sinks, cap, scale, routed=False)) is None:
        return None
    out, lse, _ = results
    if spreads:
        mean = v.mean(2, keepdim=True).repeat_interleave(q.shape[1] // v.shape[1], 1).to(out.dtype)
        return torch.where(lse[..., None] < torch.finfo(mask.dtype).min / 2, mean, out, out=out)
    if mask is None or sinks is not None or note_on(mask):
        return out
    return out.masked_fill(lse[..., None] == -math.inf, math.nan)  # The softmax of a row that sees no key.


def _attempt(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    band: Band | None,
    sinks: Any,
    cap: float | None,
    scale: float,
    routed: bool,
) -> Any:
    window = (None, None, 0) if band is None else (band.left, 0, band.offset)
    return programmable_op.attempt(
        *autocast(q, k, v),
        *(None, sinks, None if band and band.whole else mask, *window),
        *(cap and float(cap), float(scale), None, None, "tokens"),
        routed=routed,
    )
