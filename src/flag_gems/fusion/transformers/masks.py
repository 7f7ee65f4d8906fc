"""What can be proved of a mask, as transformers builds it, without reading it. Then it need not be built."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from flag_gems.fusion import bypass, choices
from flag_gems.fusion.transformers import adapter
from flag_gems.fusion.transformers.lazy_tensor import LazyTensor
from flag_gems.fusion.unpadding import state as unpadding
from flag_gems.ops.attention.programmable_ops import programmable_op
from flag_gems.runtime import calls, reuse
from flag_gems.runtime.torch_adapter import (
    disable_subclass_torch_function,
    dispatch_mode_count,
    frame_hook,
    tree_map_only,
    version_of,
)
from flag_gems.runtime.tracing import is_traced, obstacle


@dataclass(frozen=True)
class MaskRule:
    """Query i sees no key outside `offset + i - left` to `offset + i + right`. None is no limit."""

    left: int | None
    offset: int
    whole: bool
    """It sees every key inside that is of its segment, so the mask itself is not needed."""
    sees_itself: bool
    """No row of the mask is empty."""
    segments: tuple[Tensor, ...] = ()
    """Each query's document and each key's, with -1 for a key that is padding."""
    right: int | None = 0

    def dense(self, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
        """The mask that a `whole` one stands for: boolean, or else additive."""
        lead = torch.arange(shape[3], device=device) - self.offset
        rows = torch.arange(shape[2], device=device)[:, None]
        seen = lead <= rows + (shape[3] if self.right is None else self.right)
        if self.left is not None:
            seen = seen & (lead >= rows - self.left)
        if self.segments:
            of_queries, of_keys = self.segments
            seen = seen & (of_queries[:, None, :, None] == of_keys[:, None, None, :])
        if dtype != torch.bool:
            seen = torch.where(seen, seen.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
        return seen.expand(shape).contiguous()


class LazyMask(LazyTensor):
    placeholder: Tensor
    """A plain tensor of its shape, with no memory, for capturing."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is F.scaled_dot_product_attention:  # It would choose another kernel for a subclass.
            args, kwargs = tree_map_only(LazyMask, LazyMask.plain, (args, kwargs))
        with disable_subclass_torch_function():
            return function(*args, **(kwargs or {}))


_FEW_QUERIES = 16
"""A dense mask for so few queries is small, and costs less than its segments would."""
_KNOWN_CODE = ("transformers.", "torch.nn.", "peft.")
_MASK_MAKERS = (adapter.MASKING, "transformers.utils.", "flag_gems.fusion.")


_known_rules = WeakIdKeyDictionary()
"""Each mask's rule and version."""
has_built_a_rule = False


def rule_of(mask: object) -> MaskRule | None:
    """None for a mask that was built elsewhere, or changed since."""
    if not isinstance(mask, Tensor):
        return None
    mask_rule, version = _known_rules.get(mask, (None, None))
    return mask_rule if mask_rule and version == version_of(mask) else None


def build_and_describe(build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    global has_built_a_rule
    if args or torch.compiler.is_dynamo_compiling():
        return build(*args, **kwargs)
    if not ("attention" in choices.selected or _is_asked_by_a_patched_model()):
        return build(**kwargs)
    is_boolean = adapter.is_function(build, adapter.SDPA_MASK)
    queries, keys = kwargs.get("q_length"), kwargs.get("kv_length")
    if type(queries) is not int or type(keys) is not int:
        return build(**kwargs)
    if (mask_rule := _requested_rule(kwargs, queries, keys)) is None:
        return build(**kwargs)
    if mask_rule.right != 0:  # Attention on an encoder's padded batch would skip too few tiles.
        mask = build(**kwargs)
        if unpadding.thread.call and not bypass.why_not((build, *adapter.MASK_RULES)):
            _offer(mask, mask_rule, kwargs)
        return mask
    if reason := bypass.why_not((build, *adapter.MASK_RULES)):
        calls.fall_back(programmable_op, reason, by_policy=True)
        return build(**kwargs)
    with torch.inference_mode(False):  # Only an ordinary tensor counts the writes to it.
        is_described = queries > _FEW_QUERIES and _is_described(kwargs, queries, keys)
        is_lazy = is_described and _only_known_code_runs()
        if is_lazy and not is_boolean:
            mask = torch.empty((), dtype=kwargs["dtype"], device=kwargs["device"])
        else:
            # With no rule, transformers still decides whether it needs a mask, and builds no dense one.
            mask = build(**kwargs | ({"mask_function": _sees_all} if is_lazy else {}))
        if mask is None or mask.is_inference():
            return mask
        shape = (kwargs["batch_size"], 1, queries, keys)
        if is_described and (is_lazy or not (obstacle((mask,)) or is_traced(mask))):
            mask_rule = replace(mask_rule, whole=True, segments=_segments(kwargs, shape, mask.device))
            reuse.declare_constant(*mask_rule.segments)
        if is_lazy:
            mask = _lazy(mask_rule, shape, mask.dtype, mask.device)
    if type(mask) in (Tensor, LazyMask) and mask.shape[2:] == shape[2:]:
        _known_rules[mask] = mask_rule, version_of(mask)
        has_built_a_rule |= mask_rule.left is not None or queries > _FEW_QUERIES
        _offer(mask, mask_rule, kwargs)
    return mask


def _offer(mask: Any, mask_rule: MaskRule, request: dict[str, Any]) -> None:
    """Tells the model's call of a mask that hides padding from whole rows of tokens."""
    call, padding, width = unpadding.thread.call, request.get("attention_mask"), request["q_length"]
    if call is None or padding is None or type(mask) not in (Tensor, LazyMask):
        return
    is_whole_row = (padding.shape[-1], request["kv_length"], request["q_offset"]) == (width, width, 0)
    if is_whole_row and _is_described(request, width, width) and not is_traced(padding):
        call.add_mask(mask, replace(mask_rule, whole=True, segments=()), padding)


def _sees_all(batch: Tensor, *others: Tensor) -> Tensor:
    return batch.new_ones((1, 1, 1, 1), dtype=torch.bool)


def lazy_mask(
    mask_rule: MaskRule, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> LazyMask:
    with torch.inference_mode(False):
        mask = _lazy(mask_rule, shape, dtype, device)
    _known_rules[mask] = mask_rule, version_of(mask)
    return mask


def _lazy(mask_rule: MaskRule, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> LazyMask:
    mask = LazyMask(functools.partial(mask_rule.dense, shape, device, dtype), shape, dtype, device)
    mask.placeholder = torch.empty((), dtype=dtype, device=device).expand(shape)
    return mask


def _asking_frame() -> Any:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_MASK_MAKERS):
        frame = frame.f_back
    return frame


def _is_asked_by_a_patched_model() -> bool:
    return choices.MARK in getattr(_asking_frame().f_locals.get("self"), "__dict__", ())


def _only_known_code_runs() -> bool:
    """Whether the mask is for the layers of the model that asks, with no script's code among them."""
    if dispatch_mode_count() or obstacle(()):
        return False
    if bypass.why_not_anywhere() or bypass.why_not((adapter.SDPA,)):
        return False
    frame = _asking_frame()
    if not (frame.f_code.co_name == "forward" and frame.f_globals["__name__"].startswith(_KNOWN_CODE)):
        return False
    model = frame.f_locals.get("self")
    if not isinstance(model, nn.Module) or frame_hook() is not None:
        return False
    # Only the blocks and their children, such as attention, are handed the mask.
    blocks = [block for child in model.children() for block in child.children()]
    return all(
        type(x).__module__.startswith(_KNOWN_CODE) and not bypass.has_watched_inputs(x)
        for block in blocks
        for x in (block, *block._modules.values())
        if x is not None
    )


def _is_described(request: dict[str, Any], queries: int, keys: int) -> bool:
    """Whether a MaskRule and segments say all of it."""
    names, padding = [name for name, _ in _rules(request.get("mask_function"))], request.get("attention_mask")
    if "unknown" in names or request.get("use_vmap") or "device" not in request:
        return False
    if padding is not None:
        is_plain = type(padding) is Tensor and padding.dtype == torch.bool and padding.ndim == 2
        return is_plain and padding.shape[0] == request["batch_size"] and "packed" not in names
    is_whole_row = queries == keys and request["q_offset"] == request["kv_offset"] == 0
    return names.count("packed") <= is_whole_row


def _segments(request: dict[str, Any], shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, ...]:
    batch, _, queries, keys = shape
    if (padding := request.get("attention_mask")) is not None:
        real = padding[:, request["kv_offset"] :][:, :keys].to(device, torch.int32)
        return real.new_zeros((batch, queries)), F.pad(real, (0, keys - real.shape[1])) - 1
    documents = [ids for name, ids in _rules(request["mask_function"]) if name == "packed"]
    return tuple(ids.to(device, torch.int32, copy=True).expand(batch, keys) for ids in documents) * 2


def _requested_rule(request: dict[str, Any], queries: int, keys: int) -> MaskRule | None:
    # A static cache keeps its length on the device, and reading that would wait for it.
    first_query, first_key = request.get("q_offset"), request.get("kv_offset")
    if type(first_query) is not int or type(first_key) is not int:
        return None
    offset = first_query - first_key
    rules = _rules(request.get("mask_function"))
    names = {name for name, _ in rules}
    windows = [width for name, width in rules if name == "window"]
    reaches = [reach for name, reach in rules if name == "two-sided window"]
    if "bidirectional" in names and not windows and "causal" not in names:
        reach = min(reaches, default=None)
        return MaskRule(reach, offset, whole=False, sees_itself=False, right=reach)
    if "causal" not in names or reaches or not 0 <= offset <= keys - queries:
        return None
    plain = request.get("attention_mask") is None and "unknown" not in names
    return MaskRule(min(windows) - 1 if windows else None, offset, plain and "packed" not in names, plain)


def _rules(function: Any) -> list[tuple[str, Any]]:
    """The rules that must all hold for a key to be seen, found by the identity of transformers' own code."""
    if adapter.is_causal(function):
        return [("causal", 0)]
    if adapter.is_bidirectional(function):
        return [("bidirectional", 0)]
    for kind in ("window", "two-sided window"):
        if type(width := adapter.argument_of(function, kind)) is int and width > 0:
            return [(kind, width)]
    if (ids := adapter.argument_of(function, "packed")) is not None:
        return [("packed", ids)]
    parts = adapter.argument_of(function, "all")
    if parts is None:
        return [("unknown", 0)]
    if any(name == "packed" for name, _ in _rules(parts[-1])):
        # Positions rise by one within a packed sequence, so counting in them moves no window.
        parts = [adapter.argument_of(x, "remapped") or x for x in parts]
    return [rule for part in parts for rule in _rules(part)]
