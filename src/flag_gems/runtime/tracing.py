"""Tells plain eager calls from those that one of PyTorch's other subsystems is watching."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from flag_gems.backends import active_backend, device_module
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.torch_adapter import (
    KERNELS,
    FakeTensor,
    FunctionalTensor,
    dispatch_mode_count,
    is_any_autocast_enabled,
    is_exporting,
    is_forward_grad_enabled,
    is_legacy_batched,
    is_transformed,
    is_watched,
    mark_constant,
    skip_in_dynamo,
    unavailable,
)

Function = TypeVar("Function", bound=Callable[..., Any])

_REAL = (Tensor, torch.nn.Parameter)
REAL_TYPES = frozenset(_REAL)
_ORDINARY = REAL_TYPES | {type(None)}
_KNOWN = (*_REAL, FakeTensor, FunctionalTensor)
_PLAIN_ARGUMENTS = _ORDINARY | {bool, int, float, str, list, tuple, torch.dtype}
_TRANSFORMED = unavailable.get(KERNELS, "under torch.func or forward-mode autograd")


def needs_grad(args: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for arg in args:
            if isinstance(arg, Tensor) and arg.requires_grad:
                return True
    return False


def will_be_recomputed() -> bool:
    """Reentrant checkpointing runs its first pass in an autograd function, where no mode has gradients."""
    return not (is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def obstacle(args: Sequence[Any]) -> str | None:
    """Why only PyTorch's own ops can compute this call, if that is so."""
    for value in args:
        if type(value) in _KNOWN:
            if value.layout is not torch.strided or value.is_nested:
                return "not a dense tensor"
        elif isinstance(value, Tensor):
            return "a tensor subclass"
    if is_transformed():
        return _TRANSFORMED
    if is_exporting():
        return "an exported graph must run without flag_gems"
    return None


def is_plain_eager(args: Sequence[Any]) -> bool:
    """If so the call is not traced, and has no `obstacle` but one that the plan cache finds for itself."""
    return not (is_dynamo_compiling() or not _PLAIN_ARGUMENTS.issuperset(map(type, args)) or is_watched())


def is_batched(value: Any) -> bool:
    """By `is_grads_batched=True`. Such a gradient has the type of an ordinary tensor."""
    return isinstance(value, Tensor) and is_legacy_batched(value)


def are_ordinary(values: Iterable[Any]) -> bool:
    """Tensors of no subclass, or None. It is all of `obstacle` that a captured layer has not settled."""
    return _ORDINARY.issuperset(map(type, values))


def is_traced(first: Tensor) -> bool:
    """Whether the call must be one dispatcher op, for a compiler or a dispatch mode to see."""
    return torch.compiler.is_compiling() or type(first) not in _REAL or dispatch_mode_count() > 0


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, so that nothing may be read from the device."""
    ask = getattr(device_module(active_backend()), "is_current_stream_capturing", None)
    return bool(ask and ask())


def is_symbolic(x: Tensor) -> bool:
    """Whether it stands for a tensor in a graph that a compiler is tracing."""
    return type(x) in (FakeTensor, FunctionalTensor)


def example(value: Any) -> Any:
    """A traced value at the sizes that it has in this call, read without making the graph depend on them."""
    if isinstance(value, Tensor):
        return TensorSpec(tuple(map(example, value.shape)), tuple(map(example, value.stride())), value.dtype)
    if isinstance(value, torch.SymInt | torch.SymFloat):
        # A size that depends on data has no example; any ordinary one will do.
        return 64 if value.node.hint is None else value.node.hint
    return value


def hidden_from_dynamo(function: Function, recursively: bool = True) -> Function:
    """After a graph break, Dynamo would trace into a Python kernel.

    `torch.compiler.disable` does the same, but imports Dynamo and adds to every call.
    """
    skip_in_dynamo(function.__code__, recursively)
    return function


def direct_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, less what only `torch.func` needs. The caller turns that away."""
    return super(torch.autograd.Function, function).apply  # type: ignore[attr-defined]


def constant_when_traced(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    mark_constant(function)
    return function


def is_autocasting(x: Tensor) -> bool:
    if not is_any_autocast_enabled():
        return False
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def autocast(*tensors: Any) -> Sequence[Any]:
    """Casts as autocast does for a matmul."""
    if not is_autocasting(tensors[0]):
        return tensors
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    return [
        t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t
        for t in tensors
    ]
