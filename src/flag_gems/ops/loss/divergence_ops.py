"""The divergence between two output layers, a chunk of rows at a time, as distillation needs it."""

import math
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
from flag_gems.ops.loss.reductions import MEAN, NONE
from flag_gems.runtime.calls import leave_to_pytorch
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import Scalar, TensorSpec
from flag_gems.runtime.tracing import autocast, hidden_from_dynamo, needs_grad, obstacle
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
    own = chunks_of_logits(x, layer[0], layer[1], sums, routed=False)
    others = chunks_of_logits(teacher_x, teacher_layer[0], teacher_layer[1], [None] * 3, routed=False)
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


class _Divergence(torch.autograd.Function):
    """As the fused cross-entropy: a mean or a sum finds its gradients at once, and backward only scales."""

    @staticmethod
    def forward(ctx: Any, wanted: Any, reduction: int, options: Any, mask: Tensor, *layers: Any) -> Tensor:
        (kind, _, scale), is_fp16 = options, layers[0].dtype == torch.float16
        # No factor is sure to fit the reverse KL's gradient into fp16, so it waits for the loss scale.
        ctx.waits = reduction == NONE or (is_fp16 and kind == "reverse_kl")
        ctx.factor = FP16_PEAK / scale if is_fp16 else None
        factors = mask * ctx.factor if is_fp16 else mask
        losses, sums = _sweep(layers[:3], layers[3:], factors, [x and not ctx.waits for x in wanted], options)
        ctx.wanted, ctx.reduction, ctx.options = wanted, reduction, options
        ctx.save_for_backward(mask, *layers, *sums)
        return _reduced(losses, mask, reduction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        mask, *saved = ctx.saved_tensors
        student, teacher, sums = saved[:3], saved[3:6], saved[6:]
        if reason := "a gradient of a gradient" if torch.is_grad_enabled() else obstacle((grad,)):
            leave_to_pytorch(divergence_op, reason)
            found = differentiable_gradients(
                lambda *layer: _whole(layer, teacher, mask, ctx.reduction, ctx.options),
                student,
                ctx.wanted,
                grad,
            )
        elif ctx.waits:
            grad = grad / mask.sum() if ctx.reduction == MEAN else grad
            _, sums = _sweep(student, teacher, grad.where(mask != 0, 0), ctx.wanted, ctx.options)
            found = [x if x is None else x.to(student[0].dtype) for x in sums]
        else:
            found = scaled([mask.sum(), *sums], grad, ctx.reduction, student[0], ctx.factor)
        return None, None, None, None, *found, None, None, None


@divergence_op.public
@hidden_from_dynamo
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
        loss = _Divergence.apply(
            [needs_grad((each,)) for each in student], how, options, mask, *student, *teacher
        )
    return loss.view(shape) if how == NONE else loss
