"""transformers' experts, which reach a captured graph as one call."""

from collections.abc import Iterator
from typing import Any

from flag_gems.fusion.sites import Graph, Match, Pattern
from flag_gems.fusion.terms import Term
from flag_gems.fusion.transformers import experts


def _find(graph: Graph, term: Term) -> Iterator[Match]:
    if term.node.target is experts.stock_experts:
        arguments: Any = term.node.args
        tensors, options = arguments[: experts.TENSORS], arguments[experts.TENSORS :]

        def run(*inputs: Any) -> Any:
            out = experts.attempt(*inputs, *options)
            return out if out is None else [out]

        inputs = [None if node is None else graph.terms[node] for node in tensors]
        yield Match(experts.DESCRIPTION, experts.OP, inputs, (term,), run, saves=inputs[:3])


EXPERTS = Pattern(_find, frozenset())
