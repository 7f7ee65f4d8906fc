"""transformers' experts, which reach a captured graph as one call."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from flag_gems.fusion.fp8 import precision as fp8
from flag_gems.fusion.sites import Graph, Match, Pattern
from flag_gems.fusion.terms import Term
from flag_gems.fusion.transformers import experts


def _find(graph: Graph, term: Term) -> Iterator[Match]:
    if term.node.target is experts.stock_experts:
        arguments: Any = term.node.args
        tensors, options = arguments[: experts.TENSORS], arguments[experts.TENSORS :]

        def run(*inputs: Any, in_fp8: bool = False) -> Any:
            out = experts.attempt(*inputs, *options, in_fp8=in_fp8)
            return out if out is None else [out]

        inputs = [None if node is None else graph.terms[node] for node in tensors]
        match = Match(experts.DESCRIPTION, experts.OP, inputs, (term,), run, saves=inputs[:3])
        if precision := fp8.of_experts(graph, term, inputs):
            chosen = precision.choosing(functools.partial(run, in_fp8=True), run)
            match = replace(match, run=run if precision.refusal else chosen, fp8_site=precision.site)
        yield match


EXPERTS = Pattern(_find, frozenset())
