"""Gives a planned op its gradient and its place in `torch.ops.flag_gems`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flag_gems.functional.tracing import example, hidden_from_dynamo, is_traced, obstacle
from flag_gems.runtime import calls
from flag_gems.runtime.engine import Refusal, current_engine
from flag_gems.runtime.registry import Op

_library = torch.library.Library("flag_gems", "DEF")
LIBRARY_OPS: dict[str, "LibraryOp"] = {}

Orders = Callable[..., Sequence[Sequence[int] | None]]
"""From an op's arguments, as specs, to the memory order of its first results. The rest are contiguous."""


@dataclass(frozen=True)
class Gradient:
    """As `torch.library.register_autograd` takes them."""

    save: Callable[[Any, Sequence[Any], Any], None]
    backward: Callable[..., tuple[Any, ...]]


def needs_grad(args: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for arg in args:
            if isinstance(arg, Tensor) and arg.requires_grad:
                return True
    return False


def will_be_recomputed() -> bool:
    """Reentrant checkpointing runs its first pass in an autograd function, where no mode has gradients."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def leave_to_pytorch(op: Op, reason: str) -> None:
    # Under Dynamo, counting would make the graph depend on the count.
    if not torch.compiler.is_dynamo_compiling():
        calls.fall_back(op, reason)


class LibraryOp:
    """Eager calls go straight to the plan; the dispatcher op, which costs far more, serves tracing."""

    def __init__(
        self,
        op: Op,
        schema: str,
        gradient: Gradient | None = None,
        orders: Orders = lambda *args: (),
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        LIBRARY_OPS[op.name] = self
        self.op = op
        self._orders = orders
        self._apply = None if gradient is None else _autograd_apply(op, gradient)
        _library.define(op.name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        _library.impl(op.name, self.kernel, "CompositeExplicitAutograd")
        self._overload = getattr(torch.ops.flag_gems, op.name).default
        torch.library.register_fake(self._overload, self._reference, lib=_library)
        if gradient is not None:
            torch.library.register_autograd(
                self._overload, gradient.backward, setup_context=gradient.save, lib=_library
            )

    def __call__(self, *args: Any) -> Any:
        results = self.attempt(*args)
        return self.op.reference(*args) if results is None else results

    def attempt(self, *args: Any, routed: bool = False) -> Any:
        """The op's results, or None when the caller must compute them with PyTorch."""
        differentiated = needs_grad(args)
        reason = obstacle(args)
        if differentiated and self._apply is None:
            reason = "a gradient of a gradient"
        if reason:
            return leave_to_pytorch(self.op, reason)
        if is_traced(args[0]):
            return self._overload(*args) if self._accepts_traced(args, routed) else None
        weighs_backward = routed and (differentiated or will_be_recomputed())
        prepared = calls.prepare(self.op, args, routed=routed, differentiated=weighs_backward)
        if prepared is None:
            return None
        if differentiated and self._apply is not None:
            return self._apply(*args, prepared)
        program, slots = prepared
        return program(slots)

    def _accepts_traced(self, args: Sequence[Any], routed: bool) -> bool:
        if torch.compiler.is_dynamo_compiling():
            return True  # It cannot trace a planner. The op falls back for itself.
        examples = [example(arg) for arg in args]
        plan = current_engine().plan(self.op, examples, {}, args[0].device, routed, needs_grad(args))
        if isinstance(plan, Refusal):
            calls.fall_back(self.op, plan.reason, plan.by_policy)
        return not isinstance(plan, Refusal)

    @hidden_from_dynamo
    def kernel(self, *args: Any) -> Any:
        """What the dispatcher op does with real tensors."""
        if prepared := calls.prepare(self.op, args):
            program, slots = prepared
            return program(slots)
        return self._reference(*args)

    def _reference(self, *args: Any) -> Any:
        """The reference's results in the kernel's strides, which compiled code relies on."""
        with torch._C._DisableAutocast():
            results = self.op.reference(*args)
        orders = dict(enumerate(self._orders(*map(example, args))))
        if isinstance(results, Tensor):
            return _in_order(results, orders.get(0))
        return tuple(x if x is None else _in_order(x, orders.get(i)) for i, x in enumerate(results))


def _in_order(x: Tensor, order: Sequence[int] | None) -> Tensor:
    order = tuple(order or range(x.ndim))
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _autograd_apply(op: Op, gradient: Gradient) -> Any:
    @hidden_from_dynamo
    def forward(ctx: Any, *args: Any) -> Any:
        program, slots = args[-1]
        results = program(slots)
        gradient.save(ctx, args[:-1], results)
        return results

    @hidden_from_dynamo
    def backward(ctx: Any, *grads: Any) -> Any:
        return *gradient.backward(ctx, *grads), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Gems{op.name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    # `Function.apply` adds only what `torch.func` needs, and that is turned away earlier.
    return super(torch.autograd.Function, function).apply  # type: ignore[attr-defined]


def attempt_in_place(op: Op, written: Sequence[Tensor], *args: Any) -> bool:
    """Runs an op that overwrites `written`, where nothing needs to see the write. Else returns False."""
    if needs_grad(args) or obstacle(args) or is_traced(args[0]):
        return False
    if not torch.is_inference_mode_enabled() and any(x.is_inference() for x in written):
        return False  # PyTorch refuses this write.
    prepared = calls.prepare(op, args, tentative=True)
    if prepared is None:
        return False
    program, slots = prepared
    program(slots)
    torch.autograd.graph.increment_version(written)
    return True
