"""A tensor that is computed when it is first read, and has a gradient whether or not it ever is."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class LazyTensor(Tensor):
    """It lies below autograd, so hooks, DDP and FSDP treat it as any other output."""

    _compute: Callable[[], Tensor] | None
    _made: Tensor | None

    @staticmethod
    def __new__(
        cls, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Any:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._compute, self._made = compute, None
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def plain(self) -> Tensor:
        if self._made is None:
            self._made, self._compute = self._compute(), None  # type: ignore[misc]
        return self._made

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, x = kwargs or {}, args[0]
        if function is aten.detach.default:
            return (
                cls(lambda: x.plain().detach(), x.shape, x.dtype, x.device)
                if x._compute
                else x.plain().detach()
            )
        # Accelerate casts every output to fp32, whether or not anyone reads it.
        if function is aten._to_copy.default and kwargs.keys() == {"dtype"} and (compute := x._compute):
            return cls(lambda: compute().to(kwargs["dtype"]), x.shape, kwargs["dtype"], x.device)
        plain_args, plain_kwargs = tree_map_only(cls, cls.plain, (args, kwargs))
        result = function(*plain_args, **plain_kwargs)
        if torch.Tag.inplace_view in function.tags:
            return return_and_correct_aliasing(function, args, kwargs, x)
        return result

    def retain_grad(self) -> None:
        raise RuntimeError(
            "the fused loss bypasses the logits; for their gradient, give flag_gems fused_loss=False"
        )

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


class _Later(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: Any, on_read: Any, shape: Any, dtype: Any, *inputs: Tensor | None
    ) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        detached = [None if x is None else x.detach() for x in inputs]
        compute = functools.partial(_computed, function, on_read, detached)
        return LazyTensor(compute, shape, dtype, next(x for x in inputs if x is not None).device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        wanted, nested = ctx.needs_input_grad[4:], torch.is_grad_enabled()
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        with torch.enable_grad(), torch._C._DisableAutocast():
            inputs = [None if x is None else x.view_as(x) for x in ctx.saved_tensors]
            leaves = [x for x, is_wanted in zip(inputs, wanted, strict=True) if x is not None and is_wanted]
            grads = iter(torch.autograd.grad(ctx.function(*inputs), leaves, grad, create_graph=nested))
        return *[None] * 4, *(next(grads) if is_wanted else None for is_wanted in wanted)


def _computed(function: Callable[..., Tensor], on_read: Callable[[], None], inputs: Sequence[Any]) -> Tensor:
    on_read()
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        return function(*inputs)


def later(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    shape: Sequence[int],
    dtype: torch.dtype,
    on_read: Callable[[], None],
) -> Tensor:
    """`function` of copies of the inputs, since an optimizer may change them before the result is read."""
    return _Later.apply(function, on_read, shape, dtype, *(None if x is None else x.clone() for x in inputs))
