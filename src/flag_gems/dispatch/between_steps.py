"""Calls back after an optimizer's step, when no pass is under way and a step's activations are freed."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from flag_gems.runtime.torch_adapter import (
    BETWEEN_STEPS,
    current_graph_task,
    optimizer_post_hooks,
    unavailable,
)
from flag_gems.runtime.tracing import hidden_from_dynamo, is_capturing

_callback: Callable[[], None] | None = None


def call_after_steps(callback: Callable[[], None] | None) -> None:
    global _callback
    _callback = callback
    # The registry is asked, since an interrupt could lose a handle.
    places = [place for place, hook in optimizer_post_hooks.items() if hook is _hook]
    if callback and not places and BETWEEN_STEPS not in unavailable:
        register_optimizer_step_post_hook(_hook)
    for place in () if callback else places:
        del optimizer_post_hooks[place]


def obstacle() -> str | None:
    """Why no call may change sides now."""
    if BETWEEN_STEPS in unavailable:
        return unavailable[BETWEEN_STEPS]
    if torch.are_deterministic_algorithms_enabled():
        return "under deterministic algorithms"
    if current_graph_task() != -1:
        return "during a backward pass"
    return "during graph capture" if is_capturing() else None


def _hook(*step: Any) -> None:
    if not torch.compiler.is_compiling():
        call_back()


@hidden_from_dynamo
def call_back() -> None:
    if _callback and not obstacle():
        _callback()
