"""Valid inputs for the losses. Fused cross-entropy is timed beside `F.cross_entropy` and Inductor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.loss import cross_entropy_planner as fused
from flag_gems.ops.loss import cross_entropy_reference as reference
from flag_gems.ops.loss import elementwise_planner as elementwise
from flag_gems.ops.loss.totals import MEAN, REDUCTIONS
from flag_gems.runtime.baseline import (
    Call,
    Implementation,
    backward_call,
    compiled,
    declare_baseline,
    plain_baseline,
)


def _probabilities(x: Tensor, target: Tensor, *_: Any) -> None:
    x.sigmoid_()
    target.sigmoid_()


def _stock(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, widen: bool, *options: Any
) -> tuple[Tensor]:
    ignore_index, smoothing, softcap, z_loss, scale = options
    if softcap or z_loss or scale != 1:
        return (reference.cross_entropy(x, target, weight, reduction, widen, *options)[0],)
    if widen:  # As transformers does.
        x, weight = x.float(), None if weight is None else weight.float()
    name = list(REDUCTIONS)[reduction]
    return (
        F.cross_entropy(
            x, target, weight, ignore_index=ignore_index, reduction=name, label_smoothing=smoothing
        ),
    )


def _positive_weights(x: Tensor, target: Tensor, weight: Tensor | None, *_: Any) -> None:
    if weight is not None:
        weight.abs_().add_(0.5)


def _save_forward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    lse: Tensor,
    total_weight: Tensor,
    *options: Any,
) -> None:
    _positive_weights(x, target, weight)
    saved: Sequence[Any] = reference.cross_entropy(x, target, weight, MEAN, True, *options[:5])
    for argument, value in zip((lse, total_weight, *options[5:]), saved[1:], strict=False):
        if argument is not None:
            argument.copy_(value)


def _bind_backward(
    forward: Implementation, grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, *rest: Any
) -> Call:
    return backward_call(lambda x: forward(x, target, weight, MEAN, True, *rest[2:7]), (x,), (grad,))


def _with_first_argument(
    results: Sequence[Tensor | None], written: Tensor, *_: Any
) -> Sequence[Tensor | None]:
    return [written, *results]


declare_baseline(
    elementwise.binary_cross_entropy,
    plain_baseline(elementwise.binary_cross_entropy, make_valid=_probabilities),
)
declare_baseline(
    elementwise.binary_cross_entropy_backward,
    plain_baseline(
        elementwise.binary_cross_entropy_backward, make_valid=lambda _, *rest: _probabilities(*rest)
    ),
)

_AGAINST: dict[str, Any] = {"stock": _stock, "compiled_rivals": {"torch.compile": compiled(_stock)}}
declare_baseline(
    fused.cross_entropy,
    replace(
        # What rounding took from the log-sum-exp is each side's own.
        plain_baseline(fused.cross_entropy, make_valid=_positive_weights, comparable=lambda x, *_: x[:3]),
        **_AGAINST,
    ),
)
declare_baseline(
    fused.cross_entropy_backward,
    replace(
        plain_baseline(fused.cross_entropy_backward, make_valid=_save_forward, bind=_bind_backward),
        **_AGAINST,
    ),
)
for _op in (fused.cross_entropy_in_place, fused.accumulate_product):
    declare_baseline(_op, plain_baseline(_op, comparable=_with_first_argument))
declare_baseline(fused.scale_gradient, plain_baseline(fused.scale_gradient))
