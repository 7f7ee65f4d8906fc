"""The graphs that layers of one structure share, and the decision to capture another."""

import contextlib
import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn

from flag_gems.fusion import checkpoints, payoff, structure
from flag_gems.fusion.opaque import nodes
from flag_gems.fusion.opaque.children import Child, Path, children_of, like, why_linear_attention
from flag_gems.fusion.opaque.tape import Tape
from flag_gems.fusion.sites import Site
from flag_gems.fusion.transformers import cache
from flag_gems.runtime import calls
from flag_gems.runtime.torch_adapter import disable_dispatch_modes, dispatch_mode_count
from flag_gems.runtime.tracing import is_autocasting, is_capturing

if TYPE_CHECKING:
    from flag_gems.fusion.dynamo import Arguments, Captured, Tracer
    from flag_gems.fusion.effects import Traits
    from flag_gems.fusion.replay.layout import Layout
    from flag_gems.fusion.unpadding.proof import Tokens

_MOST_CAPTURES = 16
"""For each model. Past that, some value changes with every call."""
_MOST_GRAPHS = 32
_MOST_STOPS = 3
"""How often a layer is traced again around the child in which its trace stopped."""


@dataclass(eq=False)
class Fused:
    captured: "Captured"
    sites: "Sequence[Site]"
    ops: frozenset[str]
    methods: structure.Methods
    traits: "Traits"
    least_elements: int
    """Of an input on which it is no slower than the layer's own code."""
    layout: "Layout"
    tokens: "Tokens"
    children: Sequence[Child]
    """The opaque ones."""
    updates_cache: bool
    generators: Any = None
    """Those that it draws from, if it has opaque children, once its first call has shown that."""
    variables: dict[str, str | None] = field(default_factory=dict)
    """What the layer's own code read from the environment."""
    is_tried: bool = False
    """Whether it has been compared with the layer's own code."""
    fault: str | None = None
    """Why it was dropped. It keeps its place, so that the same graph is not captured again."""

    def accepts(self, arguments: "Arguments") -> bool:
        if self.variables and any(os.environ.get(name) != x for name, x in self.variables.items()):
            return False
        if self.children and not all(child.holds_in(arguments["module"]) for child in self.children):
            return False
        return self.methods.are_unchanged() and self.captured.accepts(arguments)

    def run(
        self,
        forward: Callable[..., Any],
        module: nn.Module,
        args: Any,
        kwargs: Any,
        through: Callable[..., Any] | None = None,
    ) -> Any:
        """The one place where a layer's captured graph is called. `through` is one of `captured.calling`."""
        cache.current.cache = cache.find(args, kwargs)
        try:
            return (through or self.captured.run)(forward, module, args, kwargs)
        finally:
            cache.current.cache = None

    def run_taped(self, tape: Tape, *call: Any) -> Any:
        """`run`, for a graph with opaque children. After `Unexpected`, the cache is as it was."""
        undo = cache.snapshot(cache.find(*call[2:4]) if self.updates_cache else None)
        outer, nodes.current.tape = nodes.current.tape, tape
        try:
            return self.run(*call)
        except nodes.Unexpected:
            undo()
            raise
        finally:
            nodes.current.tape = outer
            if tape.overwrites:
                self.fault = nodes.why_overwritten(tape.overwrites)


@dataclass(frozen=True)
class Unseen:
    """A layer's own code must show what its opaque children return before it can be captured."""

    children: Sequence[Child]
    learn: Callable[[Tape], None]

    @property
    def reason(self) -> str:
        return _reason_of(self.children)


def _reason_of(children: Sequence[Child]) -> str:
    return f"its {children[0].name} {children[0].reason}"


class Captures:
    def __init__(self) -> None:
        self._graphs: list[Fused] = []
        self._failures: dict[object, str] = {}
        self._stops: dict[object, list[dict[Path, str]]] = {}
        """For each trace that stopped in a child, that child and its like."""
        self._learned: dict[object, nodes.Learned | str] = {}
        self._tracer: Tracer | None = None
        self.made = self._allowed = 0
        self._has_excused = False

    def admit_model(self) -> None:
        self._allowed = self.made + _MOST_CAPTURES
        self._tracer = None  # What varied in another model may be a width in this one.
        self.forget_failures()

    def forget_failures(self) -> None:
        self._failures.clear()
        self._stops.clear()
        self._learned.clear()
        self._has_excused = False

    def excuses_once(self) -> bool:
        is_first, self._has_excused = not self._has_excused, True
        return is_first

    def latest_sites(self) -> Sequence[Site]:
        return self._graphs[-1].sites if self._graphs else ()

    def drop(self, fused: Fused) -> None:
        """Its opaque children no longer return what they did."""
        self._graphs = [x for x in self._graphs if x is not fused]
        self._learned.clear()

    def graph_for(self, arguments: "Arguments", ops: frozenset[str]) -> Fused | Unseen | str:
        """Or why there is none. The newest is tried first, since the oldest may serve one layer or length."""
        with disable_dispatch_modes() if dispatch_mode_count() else contextlib.nullcontext():
            for fused in reversed(self._graphs):
                if fused.ops == ops and fused.accepts(arguments):
                    return fused.fault or (None if fused.is_tried else _why_not_now()) or fused
            return self._new_graph(arguments, ops)

    def _new_graph(self, arguments: "Arguments", ops: frozenset[str]) -> Fused | Unseen | str:
        module, given = arguments["module"], (arguments["args"], arguments["kwargs"])
        if reason := why_linear_attention(module):
            return f"it {reason}"
        x = payoff.input_of(*given)
        modes = module.training, torch.is_grad_enabled(), x is not None and is_autocasting(x)
        stops = self._stops.setdefault(call := (ops, *modes, _kinds(given)), [])
        children = tuple(children_of(module, {path: why for each in stops for path, why in each.items()}))
        kind = call, children
        if reason := self._failures.get(kind) or structure.why_not_capturable(module) or _why_not_now():
            return reason
        if self.made >= self._allowed:
            return f"it was captured {_MOST_CAPTURES} times, and changed each time"
        if children and cache.is_static_blank(cache.find(*given)):  # No tape can undo its updates.
            return _reason_of(children)
        if children and kind not in self._learned:
            return Unseen(children, lambda tape: self._learned.update({kind: nodes.learn(tape)}))
        if isinstance(learned := self._learned.get(kind, {}), str):
            return learned
        self.made += 1
        found, path = self._capture(module, arguments, ops, dict.fromkeys(children, ()) | dict(learned))
        if isinstance(found, Fused):
            self._graphs = [*self._graphs[1 - _MOST_GRAPHS :], found]
            return found
        self._failures[kind] = found
        if path and len(stops) < _MOST_STOPS and (culprits := like(module, path)):
            stops.append(dict.fromkeys(culprits, f"cannot be traced ({found})"))
            return self._new_graph(arguments, ops)
        return found

    def _capture(
        self, module: nn.Module, arguments: "Arguments", ops: frozenset[str], learned: nodes.Learned
    ) -> tuple[Fused | str, Path]:
        """With a refusal comes the path to the child in which the trace stopped, if it did."""
        try:
            # Importing Dynamo takes seconds, which a script with nothing to fuse never pays.
            from flag_gems.fusion import costs, dynamo, effects, rewriting
            from flag_gems.fusion.replay.layout import layout_of
            from flag_gems.fusion.unpadding import proof
        except (ImportError, AttributeError) as error:
            return _turned_off(error), ()
        if missing := checkpoints.why_not_watched():
            return _turned_off(AttributeError(missing)), ()
        children = list(learned)
        found: dict[str, Any] = {"children": children}

        def backend(traced: fx.GraphModule) -> Callable[..., Any] | str:
            graph = traced.graph
            found["methods"] = structure.Methods(module, effects.tensor_methods(graph))
            if reason := found["methods"].why_not_stock():
                return reason
            if children and (reason := effects.why_not_opaque(graph)):
                return f"{_reason_of(children)}, and {reason}"
            found["updates_cache"] = cache.is_used_by(graph)
            found["traits"] = effects.traits_of(graph)
            if not cache.bind(graph):
                return "it uses its cache in a way that we cannot follow"
            stock = costs.of(graph)
            found["layout"] = layout_of(graph, found["traits"])
            found["tokens"] = proof.tokens_of(graph, found["traits"])
            run, found["sites"] = rewriting.rewritten(graph, ops)
            if children and not found["sites"]:
                return _reason_of(children)
            found["sites"] += [Site((), calls=child.name) for child in children if not child.format]
            x = payoff.input_of(arguments["args"], arguments["kwargs"])
            found["least_elements"] = costs.least_elements(x, stock, costs.of(graph), found["sites"])
            return run

        self._tracer = self._tracer or dynamo.Tracer()
        try:
            with calls.suspended():
                return Fused(self._tracer.capture(arguments, backend, learned), ops=ops, **found), ()
        except dynamo.NotCaptured as refusal:
            return str(refusal), refusal.path
        except Exception as error:
            return _turned_off(error), ()


def _turned_off(error: Exception) -> str:
    """A fault of ours, or a private name that this torch lacks. The layer's own code still runs."""
    cause = f"{type(error).__name__}: {error}"
    where = [f" ({x.filename}, line {x.lineno})" for x in traceback.extract_tb(error.__traceback__)[-1:]]
    calls.turn_off(f"the fusion of layers that meet {cause}", f"capturing them failed{''.join(where)}")
    return f"capturing it failed with {cause}"


def _why_not_now() -> str | None:
    """A graph's first call reads from the device."""
    return "a CUDA graph is being recorded" if is_capturing() else None


def _kinds(value: Any) -> object:
    """What of a call's arguments may decide whether it can be captured."""
    if isinstance(value, dict):
        return tuple(value), _kinds(list(value.values()))
    if isinstance(value, list | tuple):
        return tuple(map(_kinds, value))
    if isinstance(value, Tensor):
        return type(value), value.dtype, value.ndim
    return value if isinstance(value, bool) else type(value)
