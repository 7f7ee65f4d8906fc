"""Logits that nobody has computed, on the path from the hidden states to a fused loss."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flag_gems.fusion.transformers.lazy_tensor import LazyTensor
from flag_gems.fusion.unpadding.padded import Padded, as_padded, is_unread
from flag_gems.ops.loss import cross_entropy_ops, linear_ops
from flag_gems.ops.loss.cross_entropy_ops import cross_entropy_op
from flag_gems.ops.loss.reductions import MEAN
from flag_gems.runtime import parameter_data
from flag_gems.runtime.calls import leave_to_pytorch
from flag_gems.runtime.torch_adapter import disable_autocast
from flag_gems.runtime.tracing import obstacle

# Logits that nobody has computed, on the path from the hidden states to a fused loss.
#
# The graph keeps PyTorch's shape: output layer, each step that the model applies, loss. The loss sends back a
# lazy gradient, which carries the operands' gradients as the fused pass found them. They are used if it
# arrives unread. A hook, `retain_grad` or a second loss reads it, and the rest of the way is then the
# ordinary one.

Operands = Sequence[Any]
"""The hidden states, the weight, the bias or None, and an adapter's second matrix or None.

With an adapter, the hidden states end in its first matmul's result: it is a few more steps along K.
"""


@dataclass(frozen=True, eq=False)
class Step:
    """One thing that a model does to its logits."""

    apply: Callable[[Tensor], Tensor]
    is_tanh: bool = False
    is_scaling: bool = False
    """Neither is set for a cast or a reshape."""


def as_one_layer(operands: Operands) -> Operands:
    hidden, weight, bias, up = operands
    return hidden, weight if up is None else torch.cat([weight, up], 1), bias


def logits_of(operands: Operands, steps: Sequence[Step]) -> Tensor:
    logits = torch.nn.functional.linear(*as_one_layer(operands))
    return functools.reduce(lambda x, step: step.apply(x), steps, logits)


class Source:
    """What one call's lazy tensors are computed from. It lives as long as one of them is unread."""

    def __init__(self, operands: Operands, on_read: Callable[[], None]) -> None:
        self.operands: Operands = [x if x is None else x.detach() for x in operands]
        self.readers = [on_read]
        """Each is called when the logits are computed."""
        self.is_watched = False
        """Whether the script has asked to see the logits' gradient."""

    def copy_operands(self, owns_weight: bool) -> None:
        """An optimizer may change them before the logits are read."""
        kept = self.operands[1] if owns_weight else None
        self.operands = [x if x is None or x is kept or is_unread(x) else x.clone() for x in self.operands]
        if kept is not None and is_unread(self.operands[0]):
            parameter_data.watch(self)

    def before_data_is_used(self, parameter: Tensor) -> None:
        """A packed call does not copy a frozen output layer."""
        hidden, weight, *others = self.operands
        if type(parameter) is torch.nn.Parameter and weight.data_ptr() == parameter.data_ptr():
            self.operands = [hidden, weight.clone(), *others]

    def on_read(self) -> None:
        for reader in self.readers:
            reader()

    def compute(self, steps: Sequence[Step]) -> Tensor:
        self.on_read()
        return logits_of(self.operands, steps)


class LazyLogits(LazyTensor):
    source: weakref.ref[Source]

    @classmethod
    def of(cls, source: Source, steps: Sequence[Step], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self = cls(functools.partial(source.compute, steps), shape, dtype, source.operands[0].device)
        self.source = weakref.ref(source)
        return self

    def register_hook(self, hook: Any) -> Any:
        # FSDP hooks every output, only to learn when backward arrives.
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if (source := self.source()) and not home.startswith("torch.distributed."):
            source.is_watched = True
        return super().register_hook(hook)


class _LazyGradient(LazyTensor):
    of_operands: Callable[[], Sequence[Tensor | None]]

    @classmethod
    def of(cls, compute: Callable[[], Tensor], like: Any, of_operands: Any) -> Tensor:
        self = cls(compute, *like)
        self.of_operands = of_operands
        return self


def _is_lazy(grad: Tensor) -> bool:
    return type(grad) is _LazyGradient and not grad.is_read


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Source, *operands: Any) -> Tensor:
        hidden, weight, _, up = operands
        ctx.save_for_backward(hidden, weight, up)
        ctx.packing = hidden.rows.packing if type(hidden) is Padded else None
        ctx.set_materialize_grads(False)
        return LazyLogits.of(source, (), (*hidden.shape[:-1], weight.shape[0]), hidden.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if grad is None:
            return None, None, None, None, None
        (hidden, weight, up), wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if _is_lazy(grad):
            of_rows, *others = grad.of_operands()
            if of_rows is not None and ctx.packing and len(of_rows) == ctx.packing.length:
                return None, as_padded(of_rows[None], ctx.packing), *others
            return None, of_rows if of_rows is None else of_rows.view(hidden.shape), *others
        rows, inputs = (x.reshape(-1, x.shape[-1]) for x in (grad, hidden))
        width = weight.shape[1]
        with disable_autocast():
            return (
                None,
                (rows @ as_one_layer((hidden, weight, None, up))[1]).view(hidden.shape)
                if wanted[0]
                else None,
                rows.T @ inputs[:, :width] if wanted[1] else None,
                rows.sum(0) if wanted[2] else None,
                rows.T @ inputs[:, width:] if wanted[3] else None,
            )


class Apply(torch.autograd.Function):
    """The last of `steps`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Source, steps: Sequence[Step], shape: Any, dtype: Any) -> Tensor:
        result = LazyLogits.of(source, steps, shape, dtype)
        ctx.step, ctx.like = steps[-1], (x.shape, x.dtype, x.device)
        ctx.save_for_backward(result if ctx.step.is_tanh else None)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        (result,), step, (shape, dtype, _) = ctx.saved_tensors, ctx.step, ctx.like

        def through(grad: Tensor) -> Tensor:
            if step.is_tanh:
                return torch.ops.aten.tanh_backward(grad, result)
            return step.apply(grad) if step.is_scaling else grad.to(dtype).reshape(shape)

        if grad is not None and _is_lazy(grad):
            compute = grad._memory.compute
            grad = _LazyGradient.of(lambda: through(compute()), ctx.like, grad.of_operands)
        elif grad is not None:
            grad = through(grad)
        return grad, None, None, None, None


@dataclass(frozen=True)
class LossCall:
    steps: Sequence[Step]
    reduction: int
    options: tuple[Any, ...]
    """As the loss's planners take them, with the steps' scale and cap."""
    weighs_speed: bool
    sweep: Callable[..., Any]
    """`linear_ops.sweep`, or one that shares the rows among ranks."""


def _rows_to_sweep(hidden: Any, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The packed ones, if they have every label."""
    if is_unread(hidden):
        packing = hidden.rows.packing
        if not ((target != ignore_index) & ~packing.live.flatten()).any():
            return hidden.rows.packed[0], packing.clear_fillers(packing.gather(target), ignore_index)
    return hidden.flatten(0, -2), target


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, source: Source, call: LossCall, target: Tensor, *operands: Any
    ) -> Any:
        (hidden, weight, bias), width = as_one_layer(operands), operands[1].shape[1]
        of_hidden, of_weight, of_bias, of_up = ctx.needs_input_grad[4:]
        wanted, first = (of_hidden, of_weight or of_up, of_bias), 0 if of_weight else width
        rows, labels = _rows_to_sweep(hidden, target, ignore_index=call.options[0])
        args = rows, weight, bias, labels, None, None, call.reduction, wanted
        loss, *sums = call.sweep(*args, *call.options, weighs_speed=call.weighs_speed, first_column=first)
        columns = sums[2]
        sums[2] = columns[:, :width].contiguous() if of_weight else None
        sums.append(columns[:, width - first :].contiguous() if of_up else None)
        ctx.source, ctx.call, ctx.like = (
            weakref.ref(source),
            call,
            (logits.shape, logits.dtype, logits.device),
        )
        ctx.save_for_backward(target, *operands, *sums)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        target, *saved = ctx.saved_tensors
        operands, sums, call, source = saved[:4], saved[4:], ctx.call, ctx.source()

        def of_logits(operands: Operands) -> Tensor:
            with disable_autocast():
                logits = logits_of(operands, call.steps)
                total_weight = sums[0] if call.reduction == MEAN else None
                plain: Any = (*call.options[:2], 0.0, 0.0, 1.0)
                lse = logits.new_zeros(len(logits))  # Only a z-loss reads it.
                return cross_entropy_ops.cross_entropy_backward_reference(
                    grad, logits, target, None, lse, total_weight, *plain
                )

        def later() -> Tensor:
            if source is None:
                return of_logits(operands)
            source.on_read()
            return of_logits(source.operands)

        if reason := "a gradient of a gradient" if torch.is_grad_enabled() else obstacle((grad,)):
            leave_to_pytorch(cross_entropy_op, reason)
            result = of_logits(operands)
        elif source and source.is_watched:
            result = later()
        else:
            factor = linear_ops.forward_scale(operands[0], target, None, call.options)
            like = operands[0].rows.packed if type(operands[0]) is Padded else operands[0]
            of_operands = functools.partial(linear_ops.scaled, sums, grad, call.reduction, like, factor)
            result = _LazyGradient.of(later, ctx.like, of_operands)
        return result, None, None, None, None, None, None, None
