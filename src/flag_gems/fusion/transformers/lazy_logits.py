"""Logits that nobody has computed, on the path from the hidden states to a fused loss."""

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from flag_gems.ops.loss import cross_entropy_ops, linear_ops
from flag_gems.ops.loss.cross_entropy_ops import cross_entropy_op
from flag_gems.ops.loss.ops import MEAN
from flag_gems.runtime.calls import leave_to_pytorch
from flag_gems.runtime.tracing import obstacle

# A tensor that is computed when it is first read.

aten = torch.ops.aten


class _Memory:
    """Shared by a lazy tensor and its aliases."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self.compute: Callable[[], Tensor] | None = compute
        self._value: Any = None

    def read(self) -> Tensor:
        if self.compute is not None:
            with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
                self._value = self.compute()
            self.compute = None
        return self._value


class LazyTensor(Tensor):
    """It lies below autograd, so hooks, DDP and FSDP treat it as any other tensor."""

    _memory: _Memory

    @staticmethod
    def __new__(
        cls, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Any:
        """`compute` must give a new tensor each time."""
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._memory = _Memory(compute)
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def is_read(self) -> bool:
        return self._memory.compute is None

    def plain(self) -> Tensor:
        return self._memory.read()

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, x = kwargs or {}, args[0]
        compute = x._memory.compute if isinstance(x, LazyTensor) else None
        if compute and function is aten.detach.default:
            alias = LazyTensor(compute, x.shape, x.dtype, x.device)
            alias._memory = x._memory
            return alias
        # Accelerate casts every output to fp32, whether or not anyone reads it.
        if compute and function is aten._to_copy.default and kwargs.keys() == {"dtype"}:
            return LazyTensor(lambda: compute().to(kwargs["dtype"]), x.shape, kwargs["dtype"], x.device)
        plain_args, plain_kwargs = tree_map_only(LazyTensor, LazyTensor.plain, (args, kwargs))
        result = function(*plain_args, **plain_kwargs)
        if torch.Tag.inplace_view in function.tags:
            return return_and_correct_aliasing(function, args, kwargs, x)
        return result

    @property
    def data(self) -> Tensor:
        return self.plain().data if self.is_read else Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        value = value.plain() if isinstance(value, LazyTensor) else value.detach()
        layout: Any = {"dtype": value.dtype, "device": value.device, "storage_offset": value.storage_offset()}
        wrapper = Tensor._make_wrapper_subclass(LazyTensor, value.shape, value.stride(), **layout)
        Tensor.data.__set__(self, wrapper)  # type: ignore[attr-defined]
        self._memory = _Memory(lambda: value)
        self._memory.read()

    def _as_plain(self) -> Tensor:
        return self.plain().detach().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._as_plain())

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._as_plain(), memo)


def _reading_memory(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._as_plain(), name)(*args, **kwargs)


# These reach for the memory without going through the dispatcher.
for _name in ("__array__", "__dlpack__", "__reduce_ex__", "data_ptr", "numpy", "tolist", "untyped_storage"):
    setattr(LazyTensor, _name, _reading_memory(_name))


# Logits that nobody has computed, on the path from the hidden states to a fused loss.
#
# The graph keeps PyTorch's shape: output layer, each step that the model applies, loss. The loss sends back a
# lazy gradient, which carries the operands' gradients as the fused pass found them. They are used if it
# arrives unread. A hook, `retain_grad` or a second loss reads it, and the rest of the way is then the
# ordinary one.

Operands = Sequence[Any]
"""The hidden states, the weight and the bias or None."""


@dataclass(frozen=True, eq=False)
class Step:
    """One thing that a model does to its logits."""

    apply: Callable[[Tensor], Tensor]
    is_tanh: bool = False
    is_scaling: bool = False
    """Neither is set for a cast or a reshape."""


def logits_of(operands: Operands, steps: Sequence[Step]) -> Tensor:
    return functools.reduce(lambda x, step: step.apply(x), steps, torch.nn.functional.linear(*operands))


class Source:
    """What one call's lazy tensors are computed from. It lives as long as one of them is unread."""

    def __init__(self, operands: Operands, on_read: Callable[[], None]) -> None:
        self.operands: Operands = [x if x is None else x.detach() for x in operands]
        self.on_read = on_read
        self.is_watched = False
        """Whether the script has asked to see the logits' gradient."""

    def copy_operands(self) -> None:
        """An optimizer may change them before the logits are read."""
        self.operands = [x if x is None else x.clone() for x in self.operands]

    def compute(self, steps: Sequence[Step]) -> Tensor:
        self.on_read()
        return logits_of(self.operands, steps)


class LazyLogits(LazyTensor):
    _source: weakref.ref[Source]

    @classmethod
    def of(cls, source: Source, steps: Sequence[Step], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self = cls(functools.partial(source.compute, steps), shape, dtype, source.operands[0].device)
        self._source = weakref.ref(source)
        return self

    def register_hook(self, hook: Any) -> Any:
        # FSDP hooks every output, only to learn when backward arrives.
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if (source := self._source()) and not home.startswith("torch.distributed."):
            source.is_watched = True
        return super().register_hook(hook)


class _LazyGradient(LazyTensor):
    of_operands: Callable[[], Sequence[Tensor | None]]

    @classmethod
    def of(cls, compute: Callable[[], Tensor], like: Any, of_operands: Any) -> Tensor:
        self = cls(compute, *like)
        self.of_operands = of_operands
        return self


def _is_unread(grad: Tensor) -> bool:
    return type(grad) is _LazyGradient and not grad.is_read


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Source, *operands: Any) -> Tensor:
        hidden, weight, _ = operands
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        return LazyLogits.of(source, (), (*hidden.shape[:-1], weight.shape[0]), hidden.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if grad is None:
            return None, None, None, None
        (hidden, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if _is_unread(grad):
            of_rows, *others = grad.of_operands()
            return None, of_rows if of_rows is None else of_rows.view(hidden.shape), *others
        rows = grad.reshape(-1, grad.shape[-1])
        with torch._C._DisableAutocast():
            return (
                None,
                (rows @ weight).view(hidden.shape) if wanted[0] else None,
                rows.T @ hidden.reshape(-1, hidden.shape[-1]) if wanted[1] else None,
                rows.sum(0) if wanted[2] else None,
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

        if grad is not None and _is_unread(grad):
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
    routed: bool


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, source: Source, call: LossCall, target: Tensor, *operands: Any
    ) -> Any:
        rows, wanted = operands[0].flatten(0, -2), ctx.needs_input_grad[4:]
        loss, *sums = linear_ops.sweep(
            rows, *operands[1:], target, None, None, call.reduction, wanted, *call.options, routed=call.routed
        )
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
        operands, sums, call, source = saved[:3], saved[3:], ctx.call, ctx.source()

        def of_logits(operands: Operands) -> Tensor:
            with torch._C._DisableAutocast():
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
            of_operands = functools.partial(linear_ops.scaled, sums, grad, call.reduction, operands[0])
            result = _LazyGradient.of(later, ctx.like, of_operands)
        return result, None, None, None, None, None, None
