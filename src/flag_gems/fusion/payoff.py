"""`policy="auto"`: which calls of a layer are too small to gain from its fused graph."""

from typing import Any

import torch
from torch import Tensor

from flag_gems.fusion import choices
from flag_gems.fusion.replay import state as replay
from flag_gems.runtime import policy
from flag_gems.runtime.tracing import will_be_recomputed


def input_of(args: Any, kwargs: Any) -> Tensor | None:
    """The first tensor, of floats if there is one."""
    if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
        return args[0]
    tensors = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
    return max(tensors, key=Tensor.is_floating_point, default=None)


def is_inference() -> bool:
    return not (torch.is_grad_enabled() or will_be_recomputed())


def why_not(x: Tensor, least_elements: int) -> str | None:
    if (fuses := replay.thread.fuses_decoding) is not None:
        return None if fuses else "decoding has not yet repaid capturing"
    if x.is_nested or not choices.current_policy().auto:
        return None
    if x.ndim > 2 and x.shape[1] == 1 and is_inference():
        return "decoding would not repay capturing"
    if choices.current_policy().weighs_speed and x.is_floating_point() and x.numel() < least_elements:
        return None if replay.takes_small_layers() else "too small to repay capturing"
    return None


def why_not_projections(multiply_adds: int) -> str | None:
    """Of dense layers on one input, with no adapter."""
    is_small = multiply_adds < policy.LEAST_PROJECTION_MULTIPLY_ADDS and choices.current_policy().weighs_speed
    return "too small to gain, so they run one by one" if is_small else None
