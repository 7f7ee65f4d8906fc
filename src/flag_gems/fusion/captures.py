"""The graphs that layers of one structure share, and the decision to capture another."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import _disable_current_modes

from flag_gems.fusion import structure
from flag_gems.fusion.transformers import cache
from flag_gems.runtime import calls

if TYPE_CHECKING:
    from flag_gems.fusion.dynamo import Arguments, Captured, Tracer
    from flag_gems.fusion.sites import Site

_MOST_CAPTURES = 16
"""For each model. Past that, some value changes with every call."""
_MOST_GRAPHS = 32


@dataclass(frozen=True, eq=False)
class Fused:
    captured: "Captured"
    sites: "Sequence[Site]"
    ops: frozenset[str]
    methods: structure.Methods

    def accepts(self, arguments: "Arguments") -> bool:
        return self.methods.are_unchanged() and self.captured.accepts(arguments)


class Captures:
    def __init__(self) -> None:
        self._graphs: list[Fused] = []
        self._failures: dict[object, str] = {}
        self._tracer: Tracer | None = None
        self.made = self._allowed = 0

    def admit_model(self) -> None:
        self._allowed = self.made + _MOST_CAPTURES
        self._tracer = None  # What varied in another model may be a width in this one.
        self.forget_failures()

    def forget_failures(self) -> None:
        self._failures.clear()

    def graph_for(self, arguments: "Arguments", ops: frozenset[str]) -> Fused | str:
        """Or why there is none. The oldest that fits is taken, so recomputation finds the same one."""
        with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext():
            for fused in self._graphs:
                if fused.ops == ops and fused.accepts(arguments):
                    return fused
            module = arguments["module"]
            kind = (
                ops,
                module.training,
                torch.is_grad_enabled(),
                _kinds([arguments["args"], arguments["kwargs"]]),
            )
            if reason := self._failures.get(kind) or structure.why_not_capturable(module):
                return reason
            if self.made >= self._allowed:
                return f"it was captured {_MOST_CAPTURES} times, and changed each time"
            self.made += 1
            if isinstance(found := self._capture(module, arguments, ops), str):
                self._failures[kind] = found
            else:
                self._graphs = [*self._graphs[1 - _MOST_GRAPHS :], found]
            return found

    def _capture(self, module: nn.Module, arguments: "Arguments", ops: frozenset[str]) -> Fused | str:
        try:
            # Importing Dynamo takes seconds, which a script with nothing to fuse never pays.
            from flag_gems.fusion import dynamo, effects, rewriting
        except (ImportError, AttributeError) as error:
            return f"this release of Dynamo cannot be used: {error}"
        sites: list[Site] = []

        def backend(traced: fx.GraphModule) -> Callable[..., Any] | str:
            if reason := effects.obstacle(traced.graph):
                return reason
            if not cache.bind(traced.graph):
                return "it uses its cache in a way that we cannot follow"
            run, sites[:] = rewriting.rewritten(traced.graph, ops)
            return run

        self._tracer = self._tracer or dynamo.Tracer()
        try:
            with calls.set_aside():
                captured = self._tracer.capture(arguments, backend)
        except dynamo.NotCaptured as refusal:
            return str(refusal)
        return Fused(captured, sites, ops, structure.Methods(module))


def _kinds(value: Any) -> object:
    """What of a call's arguments may decide whether it can be captured."""
    if isinstance(value, dict):
        return tuple(value), _kinds(list(value.values()))
    if isinstance(value, list | tuple):
        return tuple(map(_kinds, value))
    if isinstance(value, Tensor):
        return type(value), value.dtype, value.ndim
    return value if isinstance(value, bool) else type(value)
