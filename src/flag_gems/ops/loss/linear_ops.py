"""A linear layer and its cross-entropy, a chunk of rows at a time.

For a mean or a sum, the forward pass turns each chunk's logits into their gradient and multiplies that out at
once, so that backward only scales. A loss for each row has to compute the logits again.

A loss scale arrives only with backward, too late to keep small fp16 values from rounding to 0. So in fp16 the
logits' gradient is made as large as is sure to fit, its matmuls stay in fp32, and backward divides again.

It is host code over planned ops rather than one plan, so that each matmul follows its own tuning table.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.ops.gemm.ops import addmm_op, mm_op
from flag_gems.ops.linear.dense import Dense
from flag_gems.ops.loss.cross_entropy_ops import (
    CUBLAS_ADDS_TO_FP32,
    accumulate_product_op,
    capped_logits,
    class_dim,
    cross_entropy_in_place_op,
    cross_entropy_op,
    cross_entropy_reference,
    options_of,
    scale_gradient_op,
)
from flag_gems.ops.loss.logits_ops import project_logits_op
from flag_gems.ops.loss.reductions import MEAN, NONE, REDUCTIONS, SUM
from flag_gems.runtime import calls
from flag_gems.runtime.calls import leave_to_pytorch
from flag_gems.runtime.declaration import Gradient, Named, declare_composed
from flag_gems.runtime.tracing import (
    autocast,
    hidden_from_dynamo,
    is_autocasting,
    is_capturing,
    is_traced,
    needs_grad,
    obstacle,
)
from flag_gems.templates.sizes import ceil_div, math_dtype

# Each chunk reads and writes the weight's whole gradient in fp32, which only a tall matmul can hide.
LEAST_ROWS, MOST_ROWS, ROW_STEP = 1024, 4096, 128
_LOGITS_PER_CHUNK = 2**29
FP16_PEAK = 2.0**15
"""The largest power of two in fp16."""
_LARGEST_LOG_CLASSES, _LEAST_BOUND = 32, 2.0**-40

Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
"""The loss, the sum of the rows' weights, and the unscaled gradients of x, the linear weight and the bias."""


def chunk_rows(rows: int, classes: int) -> int:
    """Chunks of about one height, so that the last is no sliver."""
    most = min(max(_LOGITS_PER_CHUNK // max(classes, 1) // ROW_STEP * ROW_STEP, LEAST_ROWS), MOST_ROWS)
    return min(ceil_div(rows, ceil_div(rows, most) * ROW_STEP) * ROW_STEP, rows) if rows else 1


def multiply(weighs_speed: bool, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> None:
    op, operands = (mm_op, (a, b)) if bias is None else (addmm_op, (bias, a, b))
    if weighs_speed or calls.settings.weighs_speed or is_traced(out):
        op.reference(*operands, out=out)  # Through ATen, where the selection and the policy decide.
    else:
        calls.run(op, *operands, out=out)


@dataclass(frozen=True)
class _Into(Dense):
    """The output layer's weight, for one gradient of one chunk, which is written or added to `out`."""

    out: Tensor
    adds: bool
    weighs_speed: bool

    def matmul(self, a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
        if self.out.dtype == a.dtype and not self.adds:
            multiply(self.weighs_speed, self.out, a, b)
            return self.out
        # Without cuBLAS's kernel for it, PyTorch could only multiply fp16 in fp32, several times slower.
        has_rival = a.dtype != torch.float16 or CUBLAS_ADDS_TO_FP32
        weighs_speed = has_rival and (self.weighs_speed or calls.settings.weighs_speed)
        accumulate_product_op(self.out, a, b, not self.adds, weighs_speed=weighs_speed)
        return self.out


def forward_scale(
    x: Tensor, target: Tensor, weight: Tensor | None, options: Sequence[Any]
) -> Tensor | float | None:
    """The factor on the gradients that forward finds. Only fp16 needs one."""
    if x.dtype != torch.float16:
        return None
    _, smoothing, softcap, z_loss, scale = options
    largest_lse = (softcap or abs(scale) * torch.finfo(x.dtype).max) + _LARGEST_LOG_CLASSES
    bound = abs(scale) * (1 + 2 * abs(z_loss) * largest_lse)
    if weight is None or not target.numel():
        return FP16_PEAK / max(bound, _LEAST_BOUND)
    sizes = weight.abs().float()
    heaviest = sizes[target.long().clamp(0, weight.shape[0] - 1)].max() + smoothing * sizes.max()
    return FP16_PEAK / (bound * heaviest).clamp(min=_LEAST_BOUND)


def gradient_sums(x: Tensor, linear_weight: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    real = math_dtype(x.dtype)
    # The first chunk overwrites the weight's, if there is a chunk.
    allocate = x.new_empty if x.shape[0] else x.new_zeros
    return [
        x.new_empty(x.shape, dtype=real if x.dtype == torch.float16 else None) if wanted[0] else None,
        allocate(linear_weight.shape, dtype=real) if wanted[1] else None,
        x.new_zeros(linear_weight.shape[:1], dtype=real) if wanted[2] else None,
    ]


def labelled_rows(target: Tensor, ignore_index: int) -> Tensor | None:
    """The rows to compute, if that saves a tile of them. It waits for the device to count them.

    Ignored rows fill the last tile, so that few shapes occur.
    """
    if target.shape[0] <= ROW_STEP or is_traced(target) or is_capturing():
        return None
    is_labelled = target != ignore_index
    count = max(ceil_div(int(is_labelled.sum()), ROW_STEP), 1) * ROW_STEP
    if count > target.shape[0] - ROW_STEP:
        return None
    return is_labelled.to(torch.uint8).argsort(descending=True, stable=True)[:count]


def spread_rows(values: Tensor, rows: Tensor, count: int) -> Tensor:
    return values.new_zeros((count, *values.shape[1:])).index_copy_(0, rows, values)


@hidden_from_dynamo
def sweep(
    x: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    grad: Tensor | None,
    reduction: int,
    wanted: Sequence[bool],
    *options: Any,
    weighs_speed: bool = False,
    first_column: int = 0,
) -> Results:
    """The gradients, which only a mean or a sum gives, are those of the rows' losses times `grad`, or
    with no `grad` times the `forward_scale`.

    `weighs_speed` puts its matmuls under `policy="auto"` though nothing is enabled. The linear weight's
    gradient begins at `first_column`.
    """
    ignore_index, *_ = options
    if grad is None and any(wanted) and (factor := forward_scale(x, target, weight, options)) is not None:
        factor = factor if isinstance(factor, Tensor) else x.new_full((), factor, dtype=torch.float32)
        grad = factor.expand(target.shape)
    how = reduction, wanted, options, weighs_speed, first_column
    if (rows := labelled_rows(target, ignore_index)) is None:
        return _sweep_all(x, linear_weight, bias, target, weight, grad, *how)
    inputs, labels, grad = x.index_select(0, rows), target[rows], None if grad is None else grad[rows]
    loss, total_weight, grad_x, grad_weight, grad_bias = _sweep_all(
        inputs, linear_weight, bias, labels, weight, grad, *how
    )
    loss = spread_rows(loss, rows, x.shape[0]) if reduction == NONE else loss
    grad_x = None if grad_x is None else spread_rows(grad_x, rows, x.shape[0])
    return loss, total_weight, grad_x, grad_weight, grad_bias


def chunks_of_logits(
    x: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    sums: Sequence[Tensor | None],
    weighs_speed: bool,
    wants_log_sums: bool = False,
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """The caller turns each chunk into its gradient, which is then added to the `gradient_sums`.

    A chunk comes with its `log_sums` if they are wanted and the matmul is ours.
    """
    rows, classes = x.shape[0], linear_weight.shape[0]
    height, (grad_x, grad_weight, grad_bias) = chunk_rows(rows, classes), sums
    # Rows are padded so that the matmuls can use aligned accesses whatever the vocabulary.
    scratch = x.new_empty((height, ceil_div(classes, 16) * 16))
    for first in range(0, max(rows, 1), height):
        inputs = x[chunk := slice(first, first + height)]
        logits = scratch[: inputs.shape[0], :classes]
        args, log_sums = (logits, inputs, linear_weight, bias), None
        if wants_log_sums and not is_traced(logits):
            prepared = calls.prepare(
                project_logits_op,
                args,
                weighs_speed=weighs_speed or calls.settings.weighs_speed,
                tentative=True,
            )
            log_sums = prepared[0](prepared[1]) if prepared else None
        if log_sums is None:
            multiply(weighs_speed, logits, inputs, linear_weight.T, bias)
        yield chunk, logits, log_sums
        if grad_x is not None and rows:
            _Into(grad_x[chunk], False, weighs_speed).grad_input(logits, linear_weight, None)
        if grad_weight is not None and rows:
            learned = inputs[:, -grad_weight.shape[1] :]
            _Into(grad_weight, first > 0, weighs_speed).grad_weight(logits, learned, linear_weight)
        if grad_bias is not None:
            grad_bias += logits.sum(0, dtype=grad_bias.dtype)


def _sweep_all(
    x: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    grad: Tensor | None,
    reduction: int,
    wanted: Sequence[bool],
    options: Sequence[Any],
    weighs_speed: bool,
    first_column: int,
) -> Results:
    grad_x, grad_weight, grad_bias = sums = gradient_sums(x, linear_weight[:, first_column:], wanted)
    losses, weights, launched = [], [], cross_entropy_in_place_op.counter.triton
    _, smoothing, softcap, _, scale = options
    is_plain = any(wanted) and not (smoothing or softcap) and scale == 1
    for chunk, logits, log_sums in chunks_of_logits(x, linear_weight, bias, sums, weighs_speed, is_plain):
        labels = target[chunk]
        if any(wanted):
            upstream = None if grad is None else grad[chunk]
            loss, total_weight = cross_entropy_in_place_op(
                logits, upstream, labels, weight, *options, log_sums
            )
        else:
            partial = NONE if reduction == NONE else SUM
            loss, _, total_weight, _ = cross_entropy_op(logits, labels, weight, partial, True, *options)
        losses.append(loss)
        weights.append(total_weight)
    if cross_entropy_in_place_op.counter.triton > launched:
        cross_entropy_op.counter.triton += 1  # The name by which a fused loss is selected.
    if reduction == NONE:
        return torch.cat(losses), None, None, None, None
    loss, total_weight = torch.stack(losses).sum(), torch.stack(weights).sum()
    return loss / total_weight if reduction == MEAN else loss, total_weight, grad_x, grad_weight, grad_bias


def _fake_sweep(
    x: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    grad: Tensor | None,
    reduction: int,
    wanted: Sequence[bool],
    *options: Any,
) -> tuple[Tensor | None, ...]:
    real = math_dtype(x.dtype)
    if reduction == NONE:
        return x.new_empty(x.shape[:1], dtype=real), None, None, None, None
    return x.new_empty((), dtype=real), x.new_empty((), dtype=real), *gradient_sums(x, linear_weight, wanted)


_LEARNED = ("x", "linear_weight", "bias")


def _save(call: Any, loss: Tensor, total_weight: Tensor | None, *sums: Tensor | None) -> Named:
    inputs = {name: getattr(call, name) for name in (*_LEARNED, "target", "weight")}
    named_sums = {f"{name}_sum": each for name, each in zip(_LEARNED, sums, strict=True)}
    return inputs | named_sums | {"total_weight": total_weight}


def _gradients(saved: Any, needs: Any, grad: Tensor) -> Named:
    inputs = saved.x, saved.linear_weight, saved.bias, saved.target, saved.weight
    wanted, options = [needs.x, needs.linear_weight, needs.bias], options_of(saved)
    if reason := "a gradient of a gradient" if torch.is_grad_enabled() else obstacle((grad,)):
        leave_to_pytorch(cross_entropy_op, reason)
        rest = saved.target, saved.weight, saved.reduction, *options
        found = differentiable_gradients(lambda *layer: whole_loss(*layer, *rest), inputs[:3], wanted, grad)
    elif saved.reduction == NONE:
        _, _, *sums = linear_cross_entropy_op(*inputs, grad, SUM, wanted, *options)
        found = [None if each is None else each.to(saved.x.dtype) for each in sums]
    else:
        sums = [saved.total_weight, saved.x_sum, saved.linear_weight_sum, saved.bias_sum]
        factor = forward_scale(saved.x, saved.target, saved.weight, options)
        found = scaled(sums, grad, saved.reduction, saved.x, factor)
    return dict(zip(_LEARNED, found, strict=True))


def scaled(
    sums: Sequence[Any], grad: Tensor, reduction: int, x: Tensor, factor: Tensor | float | None
) -> list[Tensor | None]:
    """The operands' gradients, from the results of a `sweep` that follow its loss and carry `factor`."""
    grad = grad if factor is None else grad / factor
    divisor = sums[0] if reduction == MEAN else None
    return [None if each is None else scale_gradient_op(each, grad, divisor, x) for each in sums[1:]]


def differentiable_gradients(
    loss_of: Callable[..., Tensor], layer: Sequence[Any], wanted: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """Of a layer's input, weight and bias, by PyTorch's own ops."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that an input that was computed from another, as with tied weights, is not counted twice.
        layer = [None if each is None else each.view_as(each) for each in layer]
        loss = loss_of(*layer)
    found = iter(
        torch.autograd.grad(loss, list(itertools.compress(layer, wanted)), grad, create_graph=create_graph)
    )
    return [next(found) if needed else None for needed in wanted]


@declare_composed("linear_cross_entropy", fake=_fake_sweep, gradient=Gradient(_save, _gradients))
def linear_cross_entropy_op(
    x: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    grad: Tensor | None,
    reduction: int,
    wanted: Sequence[bool],
    ignore_index: int,
    smoothing: float,
    softcap: float,
    z_loss: float,
    scale: float,
) -> Results:
    options = ignore_index, smoothing, softcap, z_loss, scale
    return sweep(x, linear_weight, bias, target, weight, grad, reduction, wanted, *options)


def chunked_loss(
    x: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    *options: Any,
) -> Tensor:
    wanted = [reduction != NONE and needs_grad((each,)) for each in (x, linear_weight, bias)]
    return linear_cross_entropy_op(x, linear_weight, bias, target, weight, None, reduction, wanted, *options)[
        0
    ]


def whole_loss(x: Any, linear_weight: Any, bias: Tensor | None, *rest: Any) -> Tensor:
    """As `chunked_loss`, in PyTorch's own ops, with all the logits at once."""
    target, weight, reduction, *options = rest
    return cross_entropy_reference(
        F.linear(x, linear_weight, bias), target, weight, reduction, True, *options
    )[0]


# Cross-entropy fused with its softmax, and with the linear layer before that.


@cross_entropy_op.public
def cross_entropy_loss(
    inp: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`F.cross_entropy` of softcap * tanh(inp / softcap), plus z_loss * logsumexp^2 for each row."""
    how, options = reduction_code(reduction), _options(ignore_index, label_smoothing, softcap, z_loss, 1.0)
    if not inp.ndim or not inp.is_floating_point():
        raise RuntimeError(
            f"inp is {inp.dtype} of shape {tuple(inp.shape)}; it must be floats with a dimension of classes"
        )
    dim, widen = class_dim(inp.ndim), is_autocasting(inp)
    if target.is_floating_point():
        leave_to_pytorch(cross_entropy_op, "the targets are probabilities")
        z = capped_logits(inp, softcap or 0.0, 1.0)
        loss = _against_probabilities(z, target, weight, reduction, ignore_index, label_smoothing, z_loss)
        return loss if widen else loss.to(inp.dtype)
    _check_classes(target, weight, inp.shape[:dim] + inp.shape[dim + 1 :], inp.shape[dim])
    return cross_entropy_op(inp, target, weight, how, widen, *options)[0]


@cross_entropy_op.public
def linear_cross_entropy(
    x: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
) -> Tensor:
    """`cross_entropy_loss` of logit_scale * F.linear(x, linear_weight, bias), in fp32, chunk by chunk.

    x is (..., hidden), `linear_weight` is (classes, hidden) and `target` is (...).
    """
    how, options = (
        reduction_code(reduction),
        _options(ignore_index, label_smoothing, softcap, z_loss, logit_scale),
    )
    x, linear_weight, bias = autocast(x, linear_weight, bias)
    check_linear(x, linear_weight, bias)
    _check_classes(target, weight, x.shape[:-1], linear_weight.shape[0])
    tensors = (x.reshape(target.numel(), x.shape[-1]), linear_weight, bias, target.flatten(), weight)
    if reason := obstacle(tensors):
        leave_to_pytorch(cross_entropy_op, reason)
    loss = (whole_loss if reason else chunked_loss)(*tensors, how, *options)
    return loss.view(target.shape) if reduction == "none" else loss


def reduction_code(name: str) -> int:
    if name not in REDUCTIONS:
        raise ValueError(f"reduction is {name!r}; it must be 'none', 'mean' or 'sum'")
    return REDUCTIONS[name]


def _options(
    ignore_index: int, smoothing: float, softcap: float | None, z_loss: float, scale: float
) -> tuple[Any, ...]:
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing is {smoothing}; it must be from 0 to 1")
    if softcap is not None and not 0 < softcap < float("inf"):
        raise ValueError(f"softcap is {softcap}; it must be positive and finite, or None")
    return ignore_index, float(smoothing), float(softcap or 0), float(z_loss), float(scale)


def _check_classes(target: Tensor, weight: Tensor | None, shape: Sequence[int], classes: int) -> None:
    if target.shape != shape or target.is_floating_point() or target.dtype == torch.bool:
        raise RuntimeError(
            f"target is {target.dtype} of shape {tuple(target.shape)}; "
            f"it must be integers of shape {tuple(shape)}"
        )
    if weight is not None and weight.shape != (classes,):
        raise RuntimeError(
            f"weight has shape {tuple(weight.shape)}; it must be ({classes},), one for each class"
        )
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("weight requires a gradient; class weights have none, so detach it")


def check_linear(x: Tensor, linear_weight: Tensor, bias: Tensor | None) -> None:
    fits = linear_weight.ndim == 2 and x.shape[-1:] == linear_weight.shape[1:]
    if not fits or (bias is not None and bias.shape != linear_weight.shape[:1]):
        raise RuntimeError(
            f"x has shape {tuple(x.shape)}, linear_weight {tuple(linear_weight.shape)} and bias "
            f"{None if bias is None else tuple(bias.shape)}; "
            "they must be (..., hidden), (classes, hidden) and (classes,)"
        )
    dtypes = [tensor.dtype for tensor in (x, linear_weight, bias) if tensor is not None]
    if not x.is_floating_point() or any(dtype != x.dtype for dtype in dtypes):
        raise RuntimeError(f"x, linear_weight and bias are {dtypes}; they must share a floating-point dtype")


def _against_probabilities(
    z: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    z_loss: float,
) -> Tensor:
    weight = None if weight is None else weight.to(z.dtype)
    terms = F.cross_entropy(
        z, target, weight, ignore_index=ignore_index, reduction="none", label_smoothing=smoothing
    )
    if z_loss:
        terms = terms + z_loss * z.logsumexp(class_dim(z.ndim)).square()
    return terms if reduction == "none" else terms.mean() if reduction == "mean" else terms.sum()
