"""A linear layer and its cross-entropy, a chunk of rows at a time.

For a mean or a sum, the forward pass turns each chunk's logits into their gradient and multiplies that out at
once, so that backward only scales. A loss for each row has to compute the logits again.

It is host code over planned ops rather than one plan, so that each product follows its own tuning table.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.functional.cross_entropy import OPTIONS, cross_entropy_op
from flag_gems.functional.library import LibraryOp, leave_to_pytorch, needs_grad
from flag_gems.functional.tracing import hidden_from_dynamo, is_traced, obstacle
from flag_gems.ops.gemm import planner as gemm
from flag_gems.ops.loss import cross_entropy_planner as planner
from flag_gems.ops.loss import cross_entropy_reference as reference
from flag_gems.ops.loss.totals import MEAN, NONE, SUM
from flag_gems.ops.tile.dtypes import math_dtype
from flag_gems.ops.tile.sizes import ceil_div
from flag_gems.runtime import calls

# Each chunk reads and writes the weight's whole gradient in fp32, which only a tall product can hide.
LEAST_ROWS, MOST_ROWS, ROW_STEP = 1024, 4096, 128
_LOGITS_PER_CHUNK = 2**29

Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
"""The loss, the sum of the rows' weights, and the unscaled gradients of x, the linear weight and the bias."""


class _Accumulation(LibraryOp):
    """It has no result, and `policy="auto"` may leave it to PyTorch as it may any product."""

    def __call__(self, *args: Any, routed: bool = False) -> None:
        self._overload(*args) if is_traced(args[0]) else self.kernel(*args, routed=routed)

    @hidden_from_dynamo
    def kernel(self, *args: Any, routed: bool = False) -> None:
        if prepared := calls.prepare(self.op, args, routed=routed or calls.settings.routed):
            program, slots = prepared
            program(slots)
        else:
            self.op.reference(*args)

    def _reference(self, *args: Any) -> None:
        """Fake tensors have nothing to add."""


_accumulate_product = _Accumulation(
    planner.accumulate_product, "(Tensor(a!) total, Tensor a, Tensor b, bool first) -> ()"
)
_cross_entropy_in_place = LibraryOp(
    planner.cross_entropy_in_place,
    f"(Tensor(a!) x, Tensor? grad, Tensor target, Tensor? weight, {OPTIONS}) -> (Tensor, Tensor)",
)
_scale_gradient = LibraryOp(
    planner.scale_gradient, "(Tensor sums, Tensor grad, Tensor? total_weight, Tensor like) -> Tensor"
)


def chunk_rows(rows: int, classes: int) -> int:
    """Chunks of about one height, so that the last is no sliver."""
    most = min(max(_LOGITS_PER_CHUNK // max(classes, 1) // ROW_STEP * ROW_STEP, LEAST_ROWS), MOST_ROWS)
    return min(ceil_div(rows, ceil_div(rows, most) * ROW_STEP) * ROW_STEP, rows) if rows else 1


def _multiply(routed: bool, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> None:
    op, operands = (gemm.mm, (a, b)) if bias is None else (gemm.addmm, (bias, a, b))
    if (
        routed or calls.settings.routed or is_traced(out)
    ):  # Through ATen, where the selection and the policy decide.
        op.reference(*operands, out=out)
    else:
        calls.run(op, *operands, out=out)


def _gradient_sums(x: Tensor, linear_weight: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    real = math_dtype(x.dtype)
    # The first chunk overwrites the weight's, if there is a chunk.
    allocate = x.new_empty if x.shape[0] else x.new_zeros
    return [
        x.new_empty(x.shape) if wanted[0] else None,
        allocate(linear_weight.shape, dtype=real) if wanted[1] else None,
        x.new_zeros(linear_weight.shape[:1], dtype=real) if wanted[2] else None,
    ]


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
    routed: bool = False,
) -> Results:
    """The gradients, which only a mean or a sum gives, are those of the rows' losses times `grad`.

    `routed` puts its products under `policy="auto"` though nothing is enabled.
    """
    rows, classes = x.shape[0], linear_weight.shape[0]
    height = chunk_rows(rows, classes)
    grad_x, grad_weight, grad_bias = _gradient_sums(x, linear_weight, wanted)
    # Rows are padded so that the products can use aligned accesses whatever the vocabulary.
    scratch = x.new_empty((height, ceil_div(classes, 16) * 16))
    losses, weights, launched = [], [], _cross_entropy_in_place.op.counter.triton
    for first in range(0, max(rows, 1), height):
        chunk = slice(first, first + height)
        inputs, labels = x[chunk], target[chunk]
        logits = scratch[: inputs.shape[0], :classes]
        _multiply(routed, logits, inputs, linear_weight.T, bias)
        if any(wanted):
            upstream = None if grad is None else grad[chunk]
            loss, total_weight = _cross_entropy_in_place(logits, upstream, labels, weight, *options)
        else:
            partial = NONE if reduction == NONE else SUM
            loss, _, total_weight, _ = cross_entropy_op(logits, labels, weight, partial, True, *options)
        losses.append(loss)
        weights.append(total_weight)
        if grad_x is not None:
            _multiply(routed, grad_x[chunk], logits, linear_weight)
        if grad_weight is not None and rows:
            _accumulate_product(grad_weight, logits.T, inputs, not first, routed=routed)
        if grad_bias is not None:
            grad_bias += logits.sum(0, dtype=grad_bias.dtype)
    if _cross_entropy_in_place.op.counter.triton > launched:
        cross_entropy_op.op.counter.triton += 1  # The name by which a fused loss is selected.
    if reduction == NONE:
        return torch.cat(losses), None, None, None, None
    loss, total_weight = torch.stack(losses).sum(), torch.stack(weights).sum()
    return loss / total_weight if reduction == MEAN else loss, total_weight, grad_x, grad_weight, grad_bias


def _fake_sweep(x: Tensor, linear_weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    (reduction, wanted), real = rest[4:6], math_dtype(x.dtype)
    if reduction == NONE:
        return x.new_empty(x.shape[:1], dtype=real), None, None, None, None
    return x.new_empty((), dtype=real), x.new_empty((), dtype=real), *_gradient_sums(x, linear_weight, wanted)


def _save(ctx: Any, inputs: Sequence[Any], output: Results) -> None:
    ctx.reduction, _, *ctx.options = inputs[6:]
    ctx.save_for_backward(*inputs[:5], *output[1:])
    ctx.mark_non_differentiable(*(saved for saved in output[1:] if saved is not None))
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    rest = (None,) * 10
    if grad is None:
        return None, None, None, *rest
    saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
    x, tensors = saved[0], saved[:5]
    if reason := "a gradient of a gradient" if torch.is_grad_enabled() else obstacle((grad,)):
        leave_to_pytorch(cross_entropy_op.op, reason)
        return *_differentiable_gradients(grad, tensors, wanted, ctx.reduction, ctx.options), *rest
    if ctx.reduction == NONE:
        sums = _run(*tensors, grad, SUM, wanted, *ctx.options)[2:]
        return *(None if each is None else each.to(x.dtype) for each in sums), *rest
    return *scaled(saved[5:], grad, ctx.reduction, x), *rest


def scaled(sums: Sequence[Any], grad: Tensor, reduction: int, x: Tensor) -> list[Tensor | None]:
    """The operands' gradients, from the results of a `sweep` that follow its loss."""
    divisor = sums[0] if reduction == MEAN else None
    return [None if each is None else _scale_gradient(each, grad, divisor, x) for each in sums[1:]]


def _differentiable_gradients(
    grad: Tensor, tensors: Sequence[Any], wanted: Sequence[bool], reduction: int, options: Sequence[Any]
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that an input that was computed from another, as with tied weights, is not counted twice.
        x, linear_weight, bias = (None if each is None else each.view_as(each) for each in tensors[:3])
        loss = whole_loss(x, linear_weight, bias, *tensors[3:], reduction, *options)
    leaves: list[Any] = [
        each for each, needed in zip((x, linear_weight, bias), wanted, strict=True) if needed
    ]
    found = iter(torch.autograd.grad(loss, leaves, grad, create_graph=create_graph))
    return [next(found) if needed else None for needed in wanted]


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Results:
        results = sweep(*args)
        _save(ctx, args, results)
        return results

    backward = staticmethod(_backward)


_library = torch.library.Library("flag_gems", "FRAGMENT")
_library.define(
    "linear_cross_entropy(Tensor x, Tensor linear_weight, Tensor? bias, Tensor target, Tensor? weight,"
    f" Tensor? grad, int reduction, bool[] wanted, {OPTIONS})"
    " -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("linear_cross_entropy", sweep, "CompositeExplicitAutograd")
_overload = torch.ops.flag_gems.linear_cross_entropy.default
torch.library.register_fake(_overload, _fake_sweep, lib=_library)
torch.library.register_autograd(_overload, _backward, setup_context=_save, lib=_library)


def _run(*args: Any) -> Any:
    """A compiler sees one op. A dispatch mode sees every step, and so the scratch memory too."""
    if torch.compiler.is_compiling():
        return _overload(*args)
    return _Sweep.apply(*args) if needs_grad(args) else sweep(*args)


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
    return _run(x, linear_weight, bias, target, weight, None, reduction, wanted, *options)[0]


def whole_loss(x: Any, linear_weight: Any, bias: Tensor | None, *rest: Any) -> Tensor:
    """As `chunked_loss`, in PyTorch's own ops, with all the logits at once."""
    target, weight, reduction, *options = rest
    return reference.cross_entropy(
        F.linear(x, linear_weight, bias), target, weight, reduction, True, *options
    )[0]
