"""What replay must know of a layer's graph: which inputs stay in place, and what forbids recording it."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from flag_gems.fusion import effects
from flag_gems.fusion.opaque import nodes as opaque
from flag_gems.fusion.replay import buckets
from flag_gems.fusion.terms import value_of
from flag_gems.fusion.transformers import cache
from flag_gems.ops.linear.bitsandbytes import FourBit
from flag_gems.runtime.torch_adapter import tree_leaves

Reader = Callable[[Sequence[Any]], int]


@dataclass(eq=False)
class Layout:
    """Inputs are named by their places."""

    why_not: str | None
    resident: Sequence[int] = ()
    """Parameters and buffers, which a graph reads at their addresses."""
    trained: Sequence[int] = ()
    """Those of them that need a gradient."""
    copied: Sequence[int] = ()
    numbers: Sequence[int] = ()
    have_gradients: Sequence[bool] = ()
    """Of each result. The keys and values for a cache follow the graph's own."""
    cache_indices: Sequence[Sequence[Reader]] = ((), ())
    """Of the cache's layers that are updated, and of those that are asked their length."""
    lengths: buckets.Lengths | None = None
    draws: bool | None = None
    """Whether it draws random numbers, once a call has shown that."""


def layout_of(graph: fx.Graph, traits: effects.Traits) -> Layout:
    """Before the graph is rewritten, while its nodes have traced values."""
    inputs = graph.find_nodes(op="placeholder")
    values = list(map(value_of, inputs))
    returned = [value_of(x) for x in tree_leaves(graph.find_nodes(op="output")[0].args)]
    results = [*returned, *(x for node in graph.nodes if cache.is_update(node) for x in value_of(node))]
    tensors = [place for place, x in enumerate(values) if isinstance(x, Tensor)]
    resident = [place for place in tensors if str(inputs[place].target).startswith("L_module_")]
    copied = [place for place in tensors if place not in resident]
    if reason := _why_not(graph, traits, [values[place] for place in tensors], results):
        return Layout(reason)

    def reader(index: Any) -> Reader:
        return operator.itemgetter(inputs.index(index)) if isinstance(index, fx.Node) else lambda _: index

    return Layout(
        None if copied else "it is given no tensor",
        resident,
        [place for place in resident if values[place].requires_grad],
        copied,
        [place for place in range(len(inputs)) if place not in tensors],
        [x.requires_grad for x in results],
        [list(map(reader, indices)) for indices in cache.indices_in(graph)],
        buckets.lengths_of(graph, copied, results),
        None if traits.draws_on else False,
    )


def _why_not(
    graph: fx.Graph, traits: effects.Traits, inputs: Sequence[Tensor], results: Sequence[Any]
) -> str | None:
    if any(opaque.with_effects(graph)):
        return "it calls a child as it is, and a replay would skip that child's Python and hooks"
    if any(call.child.format is not FourBit for call in map(opaque.opaque_of, graph.nodes) if call):
        return "bitsandbytes' INT8 layers read their outliers on the host"
    if traits.written:
        return "it changes an input or a buffer in place"
    if not results or not all(isinstance(x, Tensor) for x in results):
        return "it returns something other than tensors"
    storages = list(map(effects.storage_of, results))
    if len({*storages} - {None, *map(effects.storage_of, inputs)}) < len(storages):
        return "one of its results is a view of an input or of another"
    devices = {x.device for node in graph.nodes if isinstance(x := value_of(node), Tensor) and not x.is_meta}
    return "it computes on more than one device" if len(devices) > 1 else None
