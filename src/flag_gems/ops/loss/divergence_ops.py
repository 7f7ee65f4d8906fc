"""The divergence between two output layers, a chunk of rows at a time, as distillation needs it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.loss import kernels, workloads
from flag_gems.ops.loss.linear_ops import (
    FP16_PEAK,
    check_linear,
    chunks_of_logits,
    differentiable_gradients,
    gradient_sums,
    labelled_rows,
    reduction_code,
    scaled,
    spread_rows,
)
from flag_gems.ops.loss.reductions import MEAN, NONE, SUM
from flag_gems.runtime.calls import leave_to_pytorch
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import Gradient, Named, declare, declare_composed
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import Scalar, TensorSpec
from flag_gems.runtime.tracing import autocast, needs_grad, obstacle
from flag_gems.templates.mapping import contiguous
from flag_gems.templates.rows import rows_along
from flag_gems.templates.sizes import ALL_FLOATS, math_dtype

KINDS = ("kl", "reverse_kl", "js")


def _excess(log_p: Tensor, log_q: Tensor) -> Tensor:
    p = log_p.exp()
    return p * torch.where(p == 0, 0, log_p - log_q)


def _log_probabilities(
    x: Tensor, teacher: Tensor, kind: str, beta: float, scale: float
) -> tuple[Tensor, ...]:
    """The student's, the teacher's, and those that the student is measured against."""
    log_s, log_t = ((each.to(math_dtype(x.dtype)) * scale).log_softmax(1) for each in (x, teacher))
    log_m = torch.logaddexp(log_s + math.log1p(-beta), log_t + math.log(beta)) if kind == "js" else log_t
    return log_s, log_t, log_m


def row_divergences(x: Tensor, teacher: Tensor, kind: str, beta: float, scale: float) -> Tensor:
    log_s, log_t, log_m = _log_probabilities(x, teacher, kind, beta, scale)
    if kind == "js":
        return ((1 - beta) * _excess(log_s, log_m) + beta * _excess(log_t, log_m)).sum(1)
    return (_excess(log_t, log_s) if kind == "kl" else _excess(log_s, log_t)).sum(1)


def _reference(
    x: Tensor, teacher: Tensor, factors: Tensor, overwrites: bool, kind: str, beta: float, scale: float
) -> Tensor:
    losses = row_divergences(x, teacher, kind, beta, scale).where(factors != 0, 0)
    if overwrites:
        log_s, log_t, log_m = _log_probabilities(x, teacher, kind, beta, scale)
        terms = _excess(log_s, log_m) * (1 - beta if kind == "js" else 1)
        grad = log_s.exp() - log_t.exp() if kind == "kl" else terms - log_s.exp() * terms.sum(1, keepdim=True)
        x.copy_((grad * (factors[:, None] * scale)).where(factors[:, None] != 0, 0))
    return losses


@declare(
    "divergence",
    reference=_reference,
    runtime_scalars=("beta", "scale"),
    writes=("x",),
    cases=workloads.divergence,
    custom_op=True,
)
def divergence_op(
    ctx: Context,
    x: TensorSpec,
    teacher: TensorSpec,
    factors: TensorSpec,
    overwrites: bool,
    kind: str,
    beta: Scalar,
    scale: Scalar,
) -> TensorSpec:
    """Each row's loss, or 0 where its factor is. If it `overwrites`, x becomes its gradient times that."""
    ctx.require_dtypes(ALL_FLOATS, x, teacher, factors)
    require(x.ndim == 2 and (teacher.shape, factors.shape) == (x.shape, x.shape[:1]), "shapes differ")
    require(kind in KINDS, "no such divergence")
    require(x.shape[1], "there are no classes")
    ctx.require_writable(x, teacher, factors)
    real = math_dtype(x.dtype)
    losses = ctx.empty(factors.shape, real)
    if x.numel:
        rows = rows_along(ctx, 1, held=4, x=x, teacher=teacher)
        ctx.launch(
            kernels.divergence,
            rows.tiles,
            warps=rows.variant.warps,
            contracts=False,
            **rows.arguments,
            factors=contiguous(ctx, factors),
            losses=losses,
            beta=ctx.number(beta, real),
            scale=ctx.number(scale, real),
            KIND=kind,
            OVERWRITES=overwrites,
        )
    return losses


def _sweep(
    student: Any, teacher: Any, factors: Tensor, wanted: Any, options: Any
) -> tuple[Tensor, list[Any]]:
    """Each layer is its input, weight and bias. Returns the rows' losses and the student's gradient sums."""
    (x, *layer), (teacher_x, *teacher_layer), count = student, teacher, len(factors)
    if (rows := labelled_rows(factors, 0)) is not None:
        x, teacher_x, factors = x[rows], teacher_x[rows], factors[rows]
    sums = gradient_sums(x, layer[0], wanted)
    own = chunks_of_logits(x, layer[0], layer[1], sums, weighs_speed=False)
    others = chunks_of_logits(teacher_x, teacher_layer[0], teacher_layer[1], [None] * 3, weighs_speed=False)
    losses = torch.cat(
        [
            divergence_op(logits, targets, factors[chunk], any(wanted), *options)
            for (chunk, logits, _), (_, targets, _) in zip(own, others, strict=True)
        ]
    )
    if rows is None:
        return losses, sums
    grad_x, *of_layer = sums
    return spread_rows(losses, rows, count), [
        grad_x if grad_x is None else spread_rows(grad_x, rows, count),
        *of_layer,
    ]


def _reduced(losses: Tensor, mask: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.sum() / mask.sum() if reduction == MEAN else losses.sum()


def _whole(student: Any, teacher: Any, mask: Tensor, reduction: int, options: Any) -> Tensor:
    losses = row_divergences(F.linear(*student), F.linear(*teacher), *options)
    return _reduced(losses.where(mask != 0, 0), mask, reduction)


_STUDENT, _TEACHER = ("x", "linear_weight", "bias"), ("teacher_x", "teacher_weight", "teacher_bias")
Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
"""The loss, and the unscaled gradients of the student's input, weight and bias."""


def _forward_scale(x: Tensor, scale: float) -> float | None:
    return FP16_PEAK / scale if x.dtype == torch.float16 else None


def _fake(x: Tensor, linear_weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    *_, mask, reduction, wanted, _, _, _ = rest
    return mask.new_empty(mask.shape if reduction == NONE else ()), *gradient_sums(x, linear_weight, wanted)


def _save(call: Any, loss: Tensor, *sums: Tensor | None) -> Named:
    inputs = {name: getattr(call, name) for name in (*_STUDENT, *_TEACHER, "mask")}
    return inputs | {f"{name}_sum": each for name, each in zip(_STUDENT, sums, strict=True)}


def _gradients(saved: Any, needs: Any, grad: Tensor) -> Named:
    student, teacher = ([getattr(saved, name) for name in names] for names in (_STUDENT, _TEACHER))
    wanted, mask, reduction = [getattr(needs, name) for name in _STUDENT], saved.mask, saved.reduction
    options = saved.kind, saved.beta, saved.scale
    if reason := "a gradient of a gradient" if torch.is_grad_enabled() else obstacle((grad,)):
        leave_to_pytorch(divergence_op, reason)
        found = differentiable_gradients(
            lambda *layer: _whole(layer, teacher, mask, reduction, options), student, wanted, grad
        )
    elif any(saved.wanted):
        sums = [mask.sum(), saved.x_sum, saved.linear_weight_sum, saved.bias_sum]
        found = scaled(sums, grad, reduction, saved.x, _forward_scale(saved.x, saved.scale))
    else:
        grad = (grad / mask.sum() if reduction == MEAN else grad).where(mask != 0, 0)
        call: Any = (*student, *teacher, grad, mask, SUM, wanted, *options)
        _, *sums = linear_divergence_op(*call)
        found = [x if x is None else x.to(saved.x.dtype) for x in sums]
    return dict(zip(_STUDENT, found, strict=True))


@declare_composed("linear_divergence", fake=_fake, gradient=Gradient(_save, _gradients))
def linear_divergence_op(
    x: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    grad: Tensor | None,
    mask: Tensor,
    reduction: int,
    wanted: Sequence[bool],
    kind: str,
    beta: float,
    scale: float,
) -> Results:
    """The gradients are those of the rows' losses times `grad`, or with none times the `_forward_scale`."""
    if grad is None:
        grad = mask if (factor := _forward_scale(x, scale)) is None else mask * factor
    teacher = teacher_x, teacher_weight, teacher_bias
    losses, sums = _sweep((x, linear_weight, bias), teacher, grad, wanted, (kind, beta, scale))
    return _reduced(losses, mask, reduction), sums[0], sums[1], sums[2]


@divergence_op.public
def linear_divergence(
    x: Tensor,
    linear_weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    *,
    kind: str = "kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """How far the student's softmax(F.linear(x, linear_weight, bias) / temperature) is from the teacher's.

    "kl" is KL(teacher || student) and "reverse_kl" the other way round. "js" is Jensen-Shannon's, against the
    mixture with `beta` of the teacher. Rows where `mask` is false do not count. The teacher has no gradient.
    """
    how = reduction_code(reduction)
    if kind not in KINDS:
        raise ValueError(f"kind is {kind!r}; it must be one of {KINDS}")
    if not (0 < beta < 1 and 0 < temperature < math.inf):
        raise ValueError(f"beta is {beta} and temperature {temperature}; they must be in (0, 1) and positive")
    (x, *layer), teacher = autocast(x, linear_weight, bias), autocast(teacher_x, teacher_weight, teacher_bias)
    constants: list[Any] = [each if each is None else each.detach() for each in teacher]
    teacher_x, *teacher_layer = constants
    check_linear(x, *layer)
    check_linear(teacher_x, *teacher_layer)
    shape, classes = x.shape[:-1], linear_weight.shape[0]
    if (taught := (*teacher_x.shape[:-1], teacher_weight.shape[0])) != (*shape, classes):
        raise ValueError(f"the student gives logits of {(*shape, classes)}, and the teacher of {taught}")
    if mask is not None and (mask.shape != shape or mask.dtype != torch.bool):
        raise ValueError(
            f"mask is {mask.dtype} of shape {tuple(mask.shape)}; it must be bools of {tuple(shape)}"
        )
    count, real = math.prod(shape), math_dtype(x.dtype)
    mask = x.new_ones(count, dtype=real) if mask is None else mask.flatten().to(real)
    student, teacher = (
        (x.reshape(count, x.shape[-1]), *layer),
        (teacher_x.reshape(count, teacher_x.shape[-1]), *teacher_layer),
    )
    options = kind, float(beta), 1 / temperature
    if reason := obstacle((*student, *teacher)):
        leave_to_pytorch(divergence_op, reason)
        loss = _whole(student, teacher, mask, how, options)
    else:
        # A mean or a sum finds its gradients at once, and backward only scales. But no factor is sure to fit
        # the reverse KL's gradient into fp16, so that waits for the loss scale.
        waits = how == NONE or (x.dtype == torch.float16 and kind == "reverse_kl")
        wanted = [not waits and needs_grad((each,)) for each in student]
        call: Any = (*student, *teacher, None, mask, how, wanted, *options)
        loss = linear_divergence_op(*call)[0]
    return loss.view(shape) if how == NONE else loss
