"""Replaces the calls that patterns match, where that cannot change what the rest of the graph sees."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from flag_gems.fusion import effects, spellings
from flag_gems.fusion.fp8.precision import left_over
from flag_gems.fusion.patterns import PATTERNS
from flag_gems.fusion.sites import Graph, Layout, Match, Pattern, Site, call_at
from flag_gems.fusion.terms import Term, fixed, name_of, path_of, value_of
from flag_gems.fusion.transformers.masks import rule_of
from flag_gems.runtime.registry import OPS
from flag_gems.runtime.tracing import example

_MAY_BE_IDLE = ("to", "type_as", "float", "dropout")
_IN_ATEN = {
    "truediv": "div",
    "dropout": "native_dropout",
    "softmax": "_softmax",
    "layer_norm": "native_layer_norm",
}
_SIZES = (int, torch.Size, torch.SymInt)


def rewritten(graph: fx.Graph, ops: frozenset[str]) -> tuple[Callable[..., Any], list[Site]]:
    """The function to run, and every site that was found, fused or not."""
    traced = list(graph.nodes)
    _read_sizes_from_inputs(graph)
    drop_idle_calls(graph)
    rewriter = _Rewriter(graph, ops)
    # From the end, so that the longest chain is met first.
    for pattern, node in itertools.product(PATTERNS, reversed(list(graph.nodes))):
        if (term := rewriter.view.terms.get(node)) and term.node is node and node not in rewriter.taken:
            rewriter.take_best(pattern, term)
    rewriter.sites += left_over(rewriter.view, rewriter.replaced())
    rewriter.replace()
    for node in traced:  # A match may keep its terms, and a class that these name may hold its module.
        node.meta.pop("nn_module_stack", None)
    return effects.runnable(graph), rewriter.sites


def _read_sizes_from_inputs(graph: fx.Graph) -> None:
    """So that no tensor stays computed for its shape alone."""
    symbols: dict[object, fx.Node] = {}

    def earliest(node: fx.Node) -> Any:
        if not isinstance(value := value_of(node), torch.SymInt):
            return node
        return symbols.setdefault(value.node.expr, node) if fixed(value) is None else fixed(value)

    for node in graph.nodes:
        earliest(node)
        node.args, node.kwargs = fx.node.map_arg(node.args, earliest), fx.node.map_arg(node.kwargs, earliest)
    for node in reversed(list(graph.nodes)):
        if not node.users and isinstance(value_of(node), _SIZES) and name_of(node) in ("size", "getitem"):
            graph.erase_node(node)


def drop_idle_calls(graph: fx.Graph) -> None:
    """Casts and dropout that return their input itself."""
    for node in list(graph.nodes):
        is_idle = (
            name_of(node) in _MAY_BE_IDLE
            and node.args
            and (value_of(node) is value_of(node.all_input_nodes[0]) or _drops_nothing(node))
        )
        if (
            is_idle
            and isinstance(value_of(node), Tensor)
            and not (effects.written_by(node) or "memory_format" in node.kwargs)
        ):
            for alias in [x for x in graph.nodes if value_of(x) is value_of(node)]:
                alias.meta["example_value"] = value_of(node.all_input_nodes[0])
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def _drops_nothing(node: fx.Node) -> bool:
    """On fake tensors, some releases copy the input of such a dropout."""
    given = dict(zip(("input", "p", "training"), node.args, strict=False)) | dict(node.kwargs)
    return name_of(node) == "dropout" and bool(given.get("p") == 0 or given.get("training") is False)


class _Rewriter:
    def __init__(self, graph: fx.Graph, ops: frozenset[str]) -> None:
        self._graph, self.view = graph, Graph(spellings.read(graph), ops)
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._writes = {node: written for node in graph.nodes if (written := effects.written_by(node))}
        self._exposed = effects.exposed_nodes(graph)
        self._outside = effects.outside_storages(graph)
        self._results = set(map(id, effects.results_of(graph)))
        self._draws = [x for x in graph.nodes if effects.may_draw(x) and not self._is_plain_sdpa(x)]
        self._accepted: list[tuple[Match, list[fx.Node], list[Site]]] = []
        self.taken: set[fx.Node] = set()
        self.sites: list[Site] = []

    def _is_plain_sdpa(self, node: fx.Node) -> bool:
        return node in self.view.terms and self.view.terms[node].op == "sdpa"

    def take_best(self, pattern: Pattern, term: Term) -> None:
        refused = None
        for match in (x for x in pattern.find(self.view, term) if x.op in self.view.ops):
            inside = self._inside(match)
            if self.taken.intersection(inside) - self._kept(match, inside):
                continue
            reason = match.obstacle or self._obstacle(match, inside)
            sites = [Site(_credits([(match.description, term), *match.also]), reason)]
            sites += [Site(_credits(match.follows), reason, shares_a_call=True)] if match.follows else []
            if reason is None:
                self._accepted.append((match, inside, sites))
                self._note(sites, set(inside) - self._kept(match, inside))
                self.sites += filter(None, [match.fp8_site])
                return
            refused = (sites, inside) if match.description else refused
        if refused:
            # Its shorter chains would be refused, or counted, once more.
            self._note(*refused)

    def _note(self, sites: Sequence[Site], nodes: Iterable[fx.Node]) -> None:
        self.sites += sites
        self.taken.update(nodes)

    def _inside(self, match: Match) -> list[fx.Node]:
        """The nodes on a way from an input to an output, in order."""
        inputs, terms = set(filter(None, match.inputs)), self.view.terms
        ends = {x.node for x in inputs} | {
            node for node, x in terms.items() if x.node is node and x in inputs
        }
        before, pending = set(), [*(x.node for x in match.outputs), *match.writes]
        while pending:
            if (node := pending.pop()) not in before and node not in ends:
                before.add(node)
                pending += node.all_input_nodes
        inside: dict[fx.Node, None] = {}
        for node in sorted(before, key=self._places.__getitem__):
            if any(x in inside or x in ends for x in node.all_input_nodes):
                inside[node] = None
        return list(inside)

    def _kept(self, match: Match, inside: Sequence[fx.Node]) -> set[fx.Node]:
        """Those that stay computed, because something else reads them."""
        own, kept = {*(x.node for x in match.outputs), *match.writes}, set()
        for node in reversed(inside):
            if node not in own and any(user in kept or user not in inside for user in node.users):
                kept.add(node)
        return kept

    def _obstacle(self, match: Match, inside: Sequence[fx.Node]) -> str | None:
        first, last, kept = self._places[inside[0]], self._places[inside[-1]], self._kept(match, inside)
        ready = max(self._places[x] for x in _read_by(inside))
        for output in match.outputs:
            readers = (x for x in output.node.users if x not in inside or x in kept)
            if any(self._places[x] <= ready for x in readers):
                return "its first result is read before its last input is made"
        size = _elements(match.outputs[0].value)
        if any(self._costs(node) and 2 * _elements(value_of(node)) >= size for node in kept):
            return "a value inside it is used elsewhere"
        reads = (x for node in inside for x in node.all_input_nodes[node in match.writes :] if x in inside)
        if any(map(self._is_watched, reads)):
            return "a value inside it leaves the layer with its gradient"
        # Its draws move to the place of the fused call, which is just after its last input.
        start = min([max(first, ready + 1), *(self._places[x] for x in inside if x in self._draws)])
        draws = [x for x in self._draws if start <= self._places[x] <= last]
        if (match.draws or set(draws) & set(inside)) and (draws != list(match.draws) or kept & set(draws)):
            return "its random draws would change in number or order"
        values = (x.value for x in (*filter(None, match.inputs), *match.outputs))
        storages = set(map(effects.storage_of, (*values, *map(value_of, inside))))
        for node, written in self._writes.items():
            if node not in match.writes and self._places[node] > first and written & storages:
                return "one of its tensors is changed in place"
        if any(effects.is_switch(x) and first < place < last for x, place in self._places.items()):
            return "autocast or gradients are switched inside it"
        return None

    def _is_watched(self, node: fx.Node) -> bool:
        """The script can ask for its gradient, which must then include what flows through its users."""
        value = value_of(node)
        return id(value) in self._results and isinstance(value, Tensor) and value.requires_grad

    def _to_copy(self, match: Match) -> set[Term]:
        """What we save and PyTorch does not, if the script could overwrite it before the backward pass."""
        results = [x.value for x in match.outputs if x.value.requires_grad]
        reachable = {
            x
            for x in filter(None, match.saves if results else ())
            if effects.storage_of(x.value) in self._outside and not _is_matrix_of_weights(x)
        }
        saved = effects.saved_storages(results) if reachable else set()
        return {x for x in reachable if effects.storage_of(x.value) not in saved}

    def _costs(self, node: fx.Node) -> bool:
        """Views are free, and a cast that others need was not ours to save."""
        term = self.view.terms.get(node)
        if term is None or term.op == "widen":
            return False
        return all(
            effects.storage_of(value_of(x)) != effects.storage_of(term.value) for x in node.all_input_nodes
        )

    def replaced(self) -> set[fx.Node]:
        return {node for _, inside, _ in self._accepted for node in inside}

    def replace(self) -> None:
        graph, renamed = self._graph, dict[fx.Node, fx.Node]()
        for match, inside, sites in self._accepted:
            inputs: list[Any] = [x and renamed.get(x.node, x.node) for x in match.inputs]
            outputs = [x.node for x in match.outputs]
            arguments = [*inputs, *(x for x in _read_by(inside) if x not in inputs)]
            layouts = [
                Layout(x.dtype, _order(x.value) if x.node in self._exposed else None, x.value.requires_grad)
                for x in match.outputs
            ]
            kept = self._kept(match, inside)
            packs = _packs_among([x for x in inside if x not in kept], match.op)
            fused = call_at(sites, match, _extracted(inside, arguments, outputs), layouts, packs)
            copied = self._to_copy(match)
            with graph.inserting_before(max(inside[0], max(filter(None, arguments)).next)):
                arguments[: len(inputs)] = _with_copies(graph, inputs, match.inputs, copied)
                call = graph.call_function(fused, tuple(arguments))
                results = [graph.call_function(operator.getitem, (call, i)) for i in range(len(outputs))]
                results = _with_copies(graph, results, match.outputs, copied)
            for old, new in zip(outputs, results, strict=True):
                for user in [x for x in old.users if x not in inside or x in kept]:
                    user.replace_input_with(old, new)
                renamed[old] = new
            for node in reversed(inside):
                if node not in kept:
                    graph.erase_node(node)


def _packs_among(nodes: Sequence[fx.Node], fused_op: str) -> dict[str, str]:
    """The ops of these calls that a pack provides, each with its pack. A fused `linear` still calls `mm`."""
    names = {_IN_ATEN.get(name, name) for name in map(name_of, nodes)}
    return {
        op.name: provider.name
        for op in OPS.values()
        for provider in op.providers[::-1]
        if provider.from_pack
        and op.name != fused_op
        and any(x.partition(".")[0] in names for x in provider.overloads)
    }


def _is_matrix_of_weights(x: Term) -> bool:
    """No fusion would repay copying these."""
    return x.ndim > 1 and isinstance(x.value, torch.nn.Parameter)


def _with_copies(graph: fx.Graph, nodes: Sequence[Any], terms: Sequence[Any], copied: set[Term]) -> list[Any]:
    return [
        graph.call_function(_copy, (node,)) if term in copied else node
        for node, term in zip(nodes, terms, strict=True)
    ]


def _copy(x: Tensor) -> Tensor:
    if x.requires_grad:
        return x.clone()
    if rule_of(x):  # transformers made it for this pass alone.
        return x
    return x[tuple(slice(None if stride else 1) for stride in x.stride())].clone().expand(x.shape)


def _read_by(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    return list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in nodes))


def _extracted(inside: Sequence[fx.Node], arguments: Sequence[Any], outputs: Sequence[fx.Node]) -> Any:
    """The original calls, as a function."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"argument_{place}") for place, node in enumerate(arguments)}
    for node in inside:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return effects.runnable(graph)


def _elements(value: Tensor) -> int:
    return math.prod(example(value).shape)


def _order(value: Tensor) -> list[int]:
    """Empty if it is contiguous."""
    spec = example(value)
    sized = [dim for dim in spec.order if spec.shape[dim] > 1]
    return [] if sized == sorted(sized) else list(spec.order)


def _credits(fusions: Sequence[tuple[str, Term]]) -> list[tuple[str, str]]:
    return [(name, path_of(x.node)) for name, x in fusions]
