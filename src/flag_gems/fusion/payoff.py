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


def why_not_fp8(tokens: int, inputs: int, outputs: int, matrices: int = 1) -> str | None:
    """Of layers on one input, or of as many experts as `matrices` that share the tokens."""
    if replay.thread.fuses_decoding is not None:
        return "a replayed step of decoding would quantise its weights each time"
    if not (tokens and choices.current_policy().weighs_speed):
        return None if tokens else "it has no tokens"
    if inputs * outputs < policy.LEAST_FP8_WIDTH * (inputs + outputs):
        return "too narrow to gain"
    is_enough = tokens >= policy.LEAST_FP8_TOKENS * matrices
    is_large = is_enough and tokens * inputs * outputs >= policy.LEAST_FP8_MULTIPLY_ADDS
    return None if is_large else "too few tokens to gain"


def why_not_projections(multiply_adds: int) -> str | None:
    """Of dense layers on one input, with no adapter."""
    is_small = multiply_adds < policy.LEAST_PROJECTION_MULTIPLY_ADDS and choices.current_policy().weighs_speed
    return "too small to gain, so they run one by one" if is_small else None
