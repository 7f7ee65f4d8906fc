"""Valid inputs for the losses. Fused cross-entropy is timed beside `F.cross_entropy` and Inductor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.catalog import OPS
from flag_gems.ops.loss.cross_entropy_ops import cross_entropy_reference
from flag_gems.ops.loss.reductions import MEAN, REDUCTIONS
from flag_gems.ops.loss.workloads import PLAIN_OPTIONS
from flag_gems.runtime import calls
from flag_gems.runtime.baseline import (
    Call,
    Implementation,
    Work,
    backward_call,
    compiled,
    declare_baseline,
    never,
    plain_baseline,
    rewriting,
)
from flag_gems.runtime.specs import TensorSpec


def _product_then_sums(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What the loss does without it."""
    torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)
    labels = x.new_zeros(len(x), dtype=torch.int64)
    _, lse, _, lse_rest = calls.run(OPS["cross_entropy"], out, labels, None, MEAN, True, *PLAIN_OPTIONS)
    return torch.stack([lse, lse_rest])


def _probabilities(x: Tensor, target: Tensor, *_: Any) -> None:
    x.sigmoid_()
    target.sigmoid_()


def _stock(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, widen: bool, *options: Any
) -> tuple[Tensor]:
    ignore_index, smoothing, softcap, z_loss, scale = options
    if not _pytorch_has(softcap, z_loss, scale):
        return (cross_entropy_reference(x, target, weight, reduction, widen, *options)[0],)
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
    saved: Sequence[Any] = cross_entropy_reference(x, target, weight, MEAN, True, *options[:5])
    for argument, value in zip((lse, total_weight, *options[5:]), saved[1:], strict=False):
        if argument is not None:
            argument.copy_(value)


def _bind_backward(
    forward: Implementation, grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, *rest: Any
) -> Call:
    _lse, _total_weight, ignore_index, smoothing, softcap, z_loss, scale, *_ = rest
    options = ignore_index, smoothing, softcap, z_loss, scale
    return backward_call(lambda x: forward(x, target, weight, MEAN, True, *options), (x,), (grad,))


def _with_first_argument(
    results: Sequence[Tensor | None], written: Tensor, *_: Any
) -> Sequence[Tensor | None]:
    return [written, *results]


def _picking(work: Work, x: TensorSpec, target: TensorSpec, *_: Any) -> Work:
    """It reads one element of each row."""
    return replace(work, read=work.read - x.nbytes + target.numel * x.dtype.itemsize)


def _accumulating(work: Work, total: TensorSpec, a: TensorSpec, b: TensorSpec, first: bool) -> Work:
    return Work(work.flops, work.read - total.nbytes * first, total.nbytes, a.dtype)


def _pytorch_has(softcap: float, z_loss: float, scale: float) -> bool:
    return not softcap and not z_loss and scale == 1


declare_baseline(OPS["nll_loss_forward"], plain_baseline(OPS["nll_loss_forward"], work=_picking))
declare_baseline(
    OPS["binary_cross_entropy"],
    plain_baseline(OPS["binary_cross_entropy"], make_valid=_probabilities),
)
declare_baseline(
    OPS["binary_cross_entropy_backward"],
    plain_baseline(OPS["binary_cross_entropy_backward"], make_valid=lambda _, *rest: _probabilities(*rest)),
)

_AGAINST: dict[str, Any] = {"stock": _stock, "compiled_rivals": {"torch.compile": compiled(_stock)}}
declare_baseline(
    OPS["cross_entropy"],
    replace(
        # What rounding took from the log-sum-exp is each side's own.
        plain_baseline(OPS["cross_entropy"], make_valid=_positive_weights, comparable=lambda x, *_: x[:3]),
        times_stock=lambda *args: _pytorch_has(*args[7:10]),
        **_AGAINST,
    ),
)
declare_baseline(
    OPS["cross_entropy_backward"],
    replace(
        plain_baseline(OPS["cross_entropy_backward"], make_valid=_save_forward, bind=_bind_backward),
        times_stock=lambda *args: _pytorch_has(*args[8:11]),
        **_AGAINST,
    ),
)
declare_baseline(
    OPS["cross_entropy_in_place"],
    plain_baseline(
        OPS["cross_entropy_in_place"], comparable=_with_first_argument, times_stock=never, work=rewriting(0)
    ),
)
declare_baseline(
    OPS["accumulate_product"],
    plain_baseline(OPS["accumulate_product"], comparable=_with_first_argument, work=_accumulating),
)
declare_baseline(
    OPS["project_logits"],
    replace(
        plain_baseline(OPS["project_logits"], comparable=lambda sums, out, *_: [sums[0], out]),
        stock=_product_then_sums,
    ),
)
declare_baseline(OPS["scale_gradient"], plain_baseline(OPS["scale_gradient"]))


declare_baseline(
    OPS["divergence"],
    plain_baseline(
        OPS["divergence"],
        comparable=lambda results, x, *_: [*results, x],
        times_stock=never,
        work=lambda work, x, teacher, factors, overwrites, *_: rewriting(0)(work, x) if overwrites else work,
    ),
)
