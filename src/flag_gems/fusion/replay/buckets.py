"""Rounds lengths up, so that a few graphs serve them all.

That is right where a layer's graph proves that no token sees a later one. The padding repeats the last
token, so it is as finite as the batch is, and it gets a gradient of zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from flag_gems.fusion.terms import value_of
from flag_gems.fusion.tokens import Proof, TokensMeet, expression, is_symbol

_LEAST_STEP = 16
_CHEAP_ELEMENTS = 2**21
"""Of a layer's input. Up to here a bucket may waste a quarter, and above an eighth."""


def round_up(length: int, elements: int) -> int:
    steps = 4 if elements <= _CHEAP_ELEMENTS else 8
    step = max(2 ** (max(length - 1, 1).bit_length() - 1) // steps, _LEAST_STEP)
    return -(-length // step) * step


@dataclass(frozen=True)
class Lengths:
    """Where the length is, in a graph that may be padded."""

    inputs: dict[int, int]
    """The dimension of each input that has one, by its place."""
    numbers: Sequence[int]
    """The places of the inputs that are the length itself."""
    masks: Sequence[int]
    """The places of attention's masks, which each call must show to be causal."""
    outputs: Sequence[int | None]


def lengths_of(graph: fx.Graph, copied: Sequence[int], results: Sequence[Any]) -> Lengths | None:
    """None unless the length is a symbol, and each result's first tokens do not depend on it."""
    inputs = graph.find_nodes(op="placeholder")
    values = list(map(value_of, inputs))
    hidden = next((x for place in copied if (x := values[place]).ndim == 3 and x.is_floating_point()), None)
    if hidden is None or not is_symbol(length := hidden.shape[1]):
        return None
    proof = Proof(length, hidden.shape[0], length)

    def dim_of(x: Any) -> int | None:
        if (dim := proof.dim_of(x)) is not None and expression(x.shape[dim]) != expression(length):
            raise TokensMeet("a matrix of all their rows")
        return dim

    try:
        masks = [node for node in inputs if proof.is_square(value_of(node))]
        dims = {i: dim_of(values[i]) for i, x in enumerate(inputs) if x not in masks}
        for node in graph.nodes:
            if node.op.startswith("call"):
                proof.check(node, masks)
        numbers = [i for i, x in enumerate(values) if not isinstance(x, Tensor) and proof.counts(x)]
        outputs = list(map(dim_of, results))
    except TokensMeet:
        return None
    padded = {place: dim for place, dim in dims.items() if dim is not None}
    if not padded.keys() <= {*copied} or any(expression(values[i]) != expression(length) for i in numbers):
        return None
    return Lengths(padded, numbers, list(map(inputs.index, masks)), outputs)
