"""Stands around a model's `forward`, and decides whether this call may skip its padding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.backends import active_backend
from flag_gems.fusion import bypass, checkpoints, choices, trial
from flag_gems.fusion.transformers import adapter, cache
from flag_gems.fusion.transformers.lazy_logits import LazyLogits
from flag_gems.fusion.unpadding import recorders, state
from flag_gems.fusion.unpadding.call import Abandoned, ModelCall
from flag_gems.fusion.unpadding.history import ASK, History, history_of
from flag_gems.fusion.unpadding.padded import Padded
from flag_gems.runtime.torch_adapter import dispatch_mode_count, frame_hook, tree_leaves, tree_map_only
from flag_gems.runtime.tracing import is_capturing, obstacle, will_be_recomputed

UNWANTED = "unpad is False"
UNLABELLED = f"it is not trained with `labels=`; {ASK}"
_NOT_OURS = "it has no padding, or no layer is given a mask that our attention takes"


def run(forward: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(model, *args, **kwargs)
    if call := state.thread.call:
        was_packed, outputs = call.batch, forward(model, *args, **kwargs)
        call.is_past_layers |= bool(call.batch and not was_packed)
        return outputs
    if (mask := _padding_mask(model, args, kwargs)) is None:
        return forward(model, *args, **kwargs)
    unpad, history = model.__dict__.get(choices.UNPAD_MARK, choices.unpad), history_of(model)
    mode, is_trained = (bool(unpad), torch.is_grad_enabled()), _is_trained(kwargs)
    reason: str | None = UNWANTED if unpad is False else UNLABELLED
    if unpad or (unpad is None and is_trained):
        reason = history.stays_padded.get(mode) or _why_not(model, history, bool(unpad), args, kwargs)
    call = ModelCall(history, bool(unpad), reason, kwargs, adapter.predicts_the_next_token(model))
    undo = None if reason else _snapshot(mask.device, args, kwargs)
    outputs = _attempt(call, forward, model, args, kwargs)
    if undo and call.batch and call.reason:
        history.stays_padded[mode] = call.reason
        del outputs
        undo()
        return run(forward, model, *args, **kwargs)
    if unpad is None and is_trained:
        history.has_fused_loss = call.has_fused_loss
        if not call.batch:
            _watch(history, outputs)
    if call.batch:
        state.outcomes[type(model).__name__, state.SKIPPED].add(mask.numel(), call.batch.packing.length)
    else:
        state.outcomes[type(model).__name__, call.reason or _NOT_OURS].add(mask.numel(), mask.count_nonzero())
    return outputs


def _attempt(call: ModelCall, forward: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    state.thread.call = call
    try:
        outputs = forward(model, *args, **kwargs)
        if call.batch and not call.reason:
            outputs = tree_map_only(Padded, call.for_the_script, outputs)
            for recorded in (adapter.recorded_outputs() or {}).values():
                recorded[:] = tree_map_only(Padded, call.for_the_script, recorded)
            call.finish()
        return outputs
    except Abandoned:
        return None
    finally:
        state.thread.call = None
        call.close()


def _padding_mask(model: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Of a real call on whole rows of tokens, which a decoding step is not."""
    mask = kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
    if type(mask) is not Tensor or mask.ndim != 2 or "attention" not in choices.ops_for(model):
        return None
    if (given := cache.find(args, kwargs)) is not None and not cache.is_empty(given, 0):
        return None
    is_real = not (obstacle((mask,)) or frame_hook() or is_capturing() or "_is_replica" in vars(model))
    return mask if is_real and mask.numel() and mask.device.type == active_backend().device else None


def _is_trained(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("labels") is not None and torch.is_grad_enabled()


def _why_not(model: nn.Module, history: History, is_asked: bool, args: Any, kwargs: Any) -> str | None:
    if reason := None if is_asked else history.why_not_unasked():
        return reason
    if not is_asked and cache.find(args, kwargs) is not None:
        return f"the script gives it a cache; {ASK}"
    if dispatch_mode_count():
        return "a dispatch mode is active"
    if will_be_recomputed() or checkpoints.thread.open or checkpoints.thread.repeating is not None:
        return "the whole model is checkpointed"
    if not (is_asked or adapter.is_of_a_model_library(type(model))):
        return f"its forward is the script's own; {ASK}"
    return bypass.why_not_anywhere() or _why_seen(model, "", is_asked)


def _why_seen(module: nn.Module, path: str, is_asked: bool) -> str | None:
    """Why code that we do not know would be handed hidden states. A layer's guards cover its inside."""
    holds_layers = isinstance(module, nn.ModuleList)
    for name, child in module._modules.items():
        if child is None or isinstance(child, nn.Embedding):
            continue
        own = f"{path}{name}"
        if bypass.is_compiled(child) or type(child).__module__.startswith(("torch._", "torch.distributed.")):
            return f"its {own} is compiled or sharded"
        if (holds_layers or not is_asked) and not recorders.has_only_recorders(child):
            return f"its {own} has hooks"
        if not (holds_layers or is_asked or _runs_a_librarys_code(child)):
            return f"its {own} has code of the script's; {ASK}"
        if reason := None if holds_layers else _why_seen(child, f"{own}.", is_asked):
            return reason
    return None


def _runs_a_librarys_code(module: nn.Module) -> bool:
    is_wrapped = "forward" in vars(module) and not adapter.has_only_placing_wrappers(module)
    return adapter.is_of_a_model_library(type(module)) and not is_wrapped


def _snapshot(device: torch.device, args: Any, kwargs: Any) -> Callable[[], None]:
    """What undoes a call that is abandoned."""
    generators = trial.Generators({device, torch.device("cpu")})
    states, restore_cache = generators.states(), cache.snapshot(cache.find(args, kwargs))
    recorded = [(x, len(x)) for x in (adapter.recorded_outputs() or {}).values()]

    def undo() -> None:
        generators.rewind(states)
        restore_cache()
        for outputs, count in recorded:
            del outputs[count:]

    return undo


def _watch(history: History, outputs: Any) -> None:
    leaves = tree_leaves(outputs)
    sources = list(filter(None, (x.source() for x in leaves if isinstance(x, LazyLogits))))
    for source in sources:
        source.readers.append(history.note_read)
    given_cache = cache.find(tuple(leaves), {})
    logits: list[Any] = [*sources] or [x for x in leaves if isinstance(x, Tensor) and x.ndim == 3]
    history.watch([*logits, *[given_cache] * (given_cache is not None)])
