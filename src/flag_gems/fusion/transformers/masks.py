"""Notes, as transformers builds a mask, what can be proved of it without reading it."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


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
