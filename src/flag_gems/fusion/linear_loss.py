"""`F.linear_cross_entropy`, where it exists. PyTorch's holds all of the logits unless given `options`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function

from flag_gems.backends import active_backend
from flag_gems.fusion import bypass, choices, swaps
from flag_gems.ops.loss.cross_entropy_ops import cross_entropy_op
from flag_gems.ops.loss.linear_ops import linear_cross_entropy
from flag_gems.runtime import calls, policy
from flag_gems.runtime.tracing import is_autocasting, obstacle

_SKIPPED = ("torch.nn.functional.linear", "torch.nn.functional.cross_entropy")


def install() -> None:
    swap = swaps.swap_of(F, "linear_cross_entropy", lambda: _run)
    if swap and bypass.is_of_a_library(swap.original):
        swap.install()


def _run(original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    wanted = "cross_entropy" in choices.selected and choices.fused_loss is not False
    if not wanted or len(args) > 3 or torch.compiler.is_dynamo_compiling():
        return original(*args, **kwargs)
    if reason := bypass.why_not(_SKIPPED):
        calls.fall_back(cross_entropy_op, reason, by_policy=True)
    loss = None if reason else _attempt(*args, **kwargs)
    return original(*args, **kwargs) if loss is None else loss


def _attempt(
    input: Any = None,
    linear_weight: Any = None,
    target: Any = None,
    *,
    linear_bias: Any = None,
    weight: Any = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    **unknown: Any,
) -> Tensor | None:
    """None for any call that PyTorch might refuse, so that it gives its own error."""
    floats = [input, linear_weight, *(x for x in (linear_bias, weight) if x is not None)]
    tensors = [*floats, target]
    if options or unknown or not all(isinstance(x, Tensor) for x in tensors):
        return None
    if has_torch_function(tensors) or obstacle(tensors) or any(x.device != input.device for x in tensors):
        return None
    if (input.ndim, linear_weight.ndim, target.dtype, input.device.type) != (
        2,
        2,
        torch.int64,
        active_backend().device,
    ):
        return None
    (rows, width), classes, autocasts = input.shape, len(linear_weight), is_autocasting(input)
    shapes = [x.shape for x in (linear_weight, target, *floats[2:])]
    if shapes != [(classes, width), (rows,), *[(classes,)] * len(floats[2:])]:
        return None
    if not all(x.is_floating_point() and (autocasts or x.dtype == input.dtype) for x in floats):
        return None
    if (
        reduction not in ("none", "mean", "sum")
        or not 0 <= label_smoothing <= 1
        or (weight is not None and weight.requires_grad)
    ):
        return None
    if choices.current_policy().weighs_speed and rows * classes < policy.LEAST_LOGITS:
        return None
    ignored = -100 if ignore_index is None else ignore_index
    loss = linear_cross_entropy(
        input,
        linear_weight,
        target,
        linear_bias,
        weight=weight,
        reduction=reduction,
        ignore_index=ignored,
        label_smoothing=label_smoothing,
    )
    return loss if autocasts else loss.to(input.dtype)
