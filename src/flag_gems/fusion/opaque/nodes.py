"""The node that stands for one call of an opaque child, and what a graph with such nodes must not do."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from flag_gems.fusion.opaque import results
from flag_gems.fusion.opaque.children import Child, Path, module_at
from flag_gems.fusion.opaque.tape import Tape, differentiates, tensors_among
from flag_gems.fusion.transformers import cache
from flag_gems.ops.linear.bitsandbytes import FourBit, Frozen
from flag_gems.runtime.torch_adapter import FakeTensor

Learned = Mapping[Child, Sequence[results.Expected]]
"""Of each call of each child."""


class Input(NamedTuple):
    """Stands for one of the node's inputs among the child's arguments."""

    place: int


CACHE = Input(-1)


class Unexpected(Exception):
    """Stops a graph whose child has returned what it was not traced on. The tape has the calls so far."""

    def __init__(self, reason: str, tape: Tape) -> None:
        super().__init__(reason)
        self.tape = tape


class _Current(threading.local):
    tape: Any = None


current = _Current()
"""The tape of the graph that is running."""


def learn(tape: Tape) -> Learned | str:
    """From a run of the layer's own code. Or why no graph can call these children."""
    if tape.overwrites:
        return why_overwritten(tape.overwrites)
    found = {}
    for child, entries in tape.entries.items():
        if not all(x.inputs for x in entries):
            return f"its {child.name} {child.reason}, and is given no tensor"
        try:
            found[child] = [results.learned(x.result, _main(x.inputs), x.is_differentiated) for x in entries]
        except results.Unusable as reason:
            return f"its {child.name} {child.reason}, and {reason}"
    return found


def why_overwritten(child: Child) -> str:
    return f"its {child.name} {child.reason}, and changes its input in place"


def _main(inputs: Sequence[Tensor]) -> Tensor:
    return max(inputs, key=Tensor.is_floating_point)


@dataclass(frozen=True, eq=False)
class Opaque:
    child: Child
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    expected: results.Expected
    takes_cache: bool

    def target(self) -> Callable[..., Any]:
        """It takes the tensors and sizes among the arguments, and gives the tensors among the results."""

        def call_child(*inputs: Any) -> Any:
            tensors = tensors_among(inputs)
            x, is_differentiated = _main(tensors), differentiates(self.child, tensors)
            if type(x) is FakeTensor:
                found = results.fakes(self.expected, x, is_differentiated)
            else:
                tape, filling = current.tape, (*inputs, cache.current.cache)
                kwargs = {name: _filled(each, filling) for name, each in self.kwargs.items()}
                entry = tape.call(self.child, _call, _filled(self.args, filling), kwargs)
                if entry.changes:
                    raise Unexpected(f"its {self.child.name} changed its {entry.changes[0][1]}", tape)
                try:
                    found = results.tensors_in(entry.result, self.expected, x, is_differentiated)
                except results.Unusable as reason:
                    raise Unexpected(f"its {self.child.name} {reason}", tape) from None
            return tuple(found) if type(self.expected) is tuple else found[0]

        return call_child


def _filled(value: Any, inputs: Sequence[Any]) -> Any:
    if type(value) is Input:
        return inputs[value.place]
    return tuple([_filled(x, inputs) for x in value]) if type(value) is tuple else value


def _call(module: nn.Module, args: Any, kwargs: Any) -> Any:
    outer = cache.current.cache  # The child may run a graph of its own.
    try:
        return module(*args, **kwargs)
    finally:
        cache.current.cache = outer


def frozen_format(kind: type[Frozen], path: Path) -> Frozen:
    """Of a child of the layer that is running."""
    return kind(module_at(current.tape.layer, path))


def for_replay(graph: Callable[..., Any]) -> tuple[Callable[..., Any], list[Any]]:
    """Of the running layer, whose children are 4-bit: its graph, to be called later too, and their state."""
    layer, children = current.tape.layer, current.tape.children

    def run(*inputs: Any) -> Any:
        outer, current.tape = current.tape, Tape(layer, children, keeps_inputs=False)
        try:
            return graph(*inputs)
        finally:
            current.tape = outer

    return run, [x for child in children for x in FourBit.state_of(module_at(layer, child.path))]


def opaque_of(node: fx.Node) -> Opaque | None:
    return node.meta.get("opaque")


def is_linear(node: fx.Node) -> bool:
    """Whether it is a call with no effects, of a layer whose format we know."""
    call = opaque_of(node)
    return bool(call and call.child.format and call.args == (Input(0),) and not call.kwargs)


def with_effects(graph: fx.Graph) -> Iterator[fx.Node]:
    """The nodes that run code of which we know nothing. It may keep their inputs and results."""
    return (node for node in graph.nodes if opaque_of(node) and not is_linear(node))
