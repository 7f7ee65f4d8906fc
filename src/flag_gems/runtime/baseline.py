"""What the tuner and the benchmarks need of an op: valid inputs, and other code to time beside it."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.runtime.registry import Case, Op
from flag_gems.runtime.torch_adapter import tree_leaves

Implementation = Callable[..., Any]
"""Takes the op's arguments and returns its first results; raises NotImplementedError for a call it lacks."""

Call = Callable[[], Any]


@dataclass(frozen=True)
class Work:
    """The least that any kernel must do for a call. `read` and `written` are bytes."""

    flops: int
    read: int
    written: int
    dtype: torch.dtype
    """Of the matmuls' operands."""

    @property
    def bytes(self) -> int:
        return self.read + self.written


@dataclass(frozen=True)
class Baseline:
    stock: Implementation
    """What PyTorch runs without flag_gems."""
    tiny: Callable[[torch.dtype], Iterable[Case]]
    """Calls that the interpreter finishes in a moment."""
    rivals: Mapping[str, Implementation] = field(default_factory=dict)
    compiled_rivals: Mapping[str, Implementation] = field(default_factory=dict)
    """Those that go through `torch.compile`, which takes seconds for each shape."""
    make_valid: Callable[..., None] = lambda *args, **kwargs: None
    """Overwrites random arguments that must be more than random: saved tensors, indices."""
    bind: Callable[..., Call] = functools.partial
    """From an implementation and the op's arguments to the call to time. A backward op runs forward here."""
    is_random: Callable[..., bool] = lambda *args, **kwargs: False
    """Whether this call draws random numbers, so that only the op's reference can give the same values."""
    comparable: Callable[..., Sequence[Tensor | None]] = lambda results, *args, **kwargs: results
    """From a list of results and the op's arguments to tensors on which all right answers agree. For ties,
    and for results that PyTorch leaves unwritten."""
    at_length: Callable[[torch.dtype, int, int], Case] | None = None
    """The call for a sequence's length and a model's width, to show how its cost grows."""
    at_new_length: Callable[[Case], Case] | None = None
    """From a call to one that PyTorch has not met, for an op whose library makes a plan for each length."""
    times_stock: Callable[..., bool] = lambda *args, **kwargs: True
    """False where `stock` is only a reference, which nobody would run for speed. No ratio to it is kept."""
    exact: Implementation | None = None
    """The results in fp64, to check against where `stock` rounds too much, or elsewhere than the op."""
    work: Callable[..., Work] = lambda work, *args, **kwargs: work
    """Corrects the plan's count, given the arguments' specs, for the data that `make_valid` writes."""


BASELINES: dict[str, Baseline] = {}


def declare_baseline(op: Op, baseline: Baseline) -> None:
    BASELINES[op.name] = baseline


def plain_baseline(op: Op, **details: Any) -> Baseline:
    """Against the op's reference, on its own tiny cases. An ATen op that declares no baseline gets this."""
    return Baseline(op.reference, functools.partial(op.cases, tiny=True), **details)


def never(*args: Any, **kwargs: Any) -> bool:
    return False


def rewriting(*places: int) -> Callable[..., Work]:
    """The `work` of an op that reads the arguments at these places and then overwrites them."""

    def work(counted: Work, *args: Any, **kwargs: Any) -> Work:
        rewritten = tree_leaves([args[place] for place in places])
        return replace(counted, written=counted.written + sum(x.nbytes for x in rewritten))

    return work


def backward_call(forward: Callable[..., Any], inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Call:
    """Runs `forward` once. The call that it returns gives the gradients of `inputs`, as often as asked."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        results = forward(*leaves)
    results = (results,) if isinstance(results, Tensor) else results[: len(grads)]
    return lambda: torch.autograd.grad(results, leaves, grads, retain_graph=True)


def compiled(function: Implementation) -> Implementation:
    """`torch.compile` at its fastest, on first use. It raises where it would fall back to eager code."""
    wrapped = functools.cache(lambda: torch.compile(function, dynamic=False, fullgraph=True))
    return lambda *args, **kwargs: wrapped()(*args, **kwargs)
