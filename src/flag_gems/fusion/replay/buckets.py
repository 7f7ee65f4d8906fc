"""Rounds lengths up, so that a few graphs serve them all.

That is right where a layer's graph proves that no token sees a later one. The padding repeats the last
token, so it is as finite as the batch is, and it gets a gradient of zero.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from flag_gems.fusion.opaque import nodes as opaque
from flag_gems.fusion.terms import name_of, value_of
from flag_gems.fusion.transformers import cache
from flag_gems.runtime.torch_adapter import OpOverloadPacket, tree_leaves

_LEAST_STEP = 16
_CHEAP_ELEMENTS = 2**21
"""Of a layer's input. Up to here a bucket may waste a quarter, and above an eighth."""

_RESHAPES = frozenset(["view", "reshape", "flatten", "unflatten"])
_TAKE_THE_LENGTH = _RESHAPES | {"expand"}
_KEEP_TOKENS_APART = _TAKE_THE_LENGTH | {
    *("to", "float", "type_as", "contiguous", "clone", "detach", "dropout", "getitem", "getattr", "size"),
    *("transpose", "permute", "unsqueeze", "squeeze", "cat", "stack", "chunk", "split", "unbind"),
    *("linear", "layer_norm", "rms_norm", "mean", "sum", "var", "repeat_interleave"),
    *("gelu", "silu", "relu", "truediv", "where", "view_as_complex", "view_as_real"),
}
"""With the pointwise ops. One that mixes tokens along the length would change that dimension's size."""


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


class _MixesTokens(Exception):
    pass


def lengths_of(graph: fx.Graph, copied: Sequence[int], results: Sequence[Any]) -> Lengths | None:
    """None unless the length is a symbol, and each result's first tokens do not depend on it."""
    inputs = graph.find_nodes(op="placeholder")
    hidden = (x for place in copied if (x := value_of(inputs[place])).ndim == 3 and x.is_floating_point())
    length = next((x.shape[1] for x in hidden), None)
    if not isinstance(length, torch.SymInt) or not length.node.expr.is_Symbol:
        return None
    proof = _Proof(length.node.expr)
    try:
        masks = [node for node in inputs if proof.is_square(value_of(node))]
        dims = {i: proof.dim_of(value_of(x)) for i, x in enumerate(inputs) if x not in masks}
        for node in graph.nodes:
            if node.op.startswith("call"):
                proof.check(node, masks)
        numbers = [i for i, x in enumerate(inputs) if proof.is_length(value_of(x))]
        outputs = list(map(proof.dim_of, results))
    except _MixesTokens:
        return None
    padded = {place: dim for place, dim in dims.items() if dim is not None}
    return (
        Lengths(padded, numbers, list(map(inputs.index, masks)), outputs)
        if padded.keys() <= {*copied}
        else None
    )


class _Proof:
    """Every tensor has the length as one whole dimension or not at all, and no call loses it."""

    def __init__(self, symbol: Any) -> None:
        self._symbol = symbol

    def is_length(self, size: Any) -> bool:
        if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
            return False
        expression = size.node.expr
        if expression != self._symbol and self._symbol in expression.free_symbols:
            raise _MixesTokens
        return expression == self._symbol

    def is_square(self, value: Any) -> bool:
        sizes = value.shape if isinstance(value, Tensor) else ()
        return list(map(self.is_length, sizes)) == [False, False, True, True]

    def dim_of(self, value: Any) -> int | None:
        dims = (
            [i for i, x in enumerate(value.shape) if self.is_length(x)] if isinstance(value, Tensor) else []
        )
        if len(dims) > 1:
            raise _MixesTokens
        return dims[0] if dims else None

    def check(self, node: fx.Node, masks: Sequence[fx.Node]) -> None:
        name, made = name_of(node), [x for x in tree_leaves(value_of(node)) if isinstance(x, Tensor)]
        if not made:
            return  # A size, which is checked where it is used.
        read = [value_of(x) for x in node.all_input_nodes if x not in masks]
        read = tree_leaves([list(x) if isinstance(x, torch.Size) else x for x in read])
        tokens = [x for x in read if self.dim_of(x) is not None]
        counts, is_masked = any(map(self.is_length, read)), any(x in masks for x in node.all_input_nodes)
        if not (tokens or counts or is_masked):
            return
        if name == "scaled_dot_product_attention":
            qkv = [value_of(x) for x in node.args[:3] if isinstance(x, fx.Node)]
            is_causal = is_masked or node.kwargs.get("is_causal") is True
            is_right = is_causal and [self.dim_of(x) for x in qkv] == [made[0].ndim - 2] * 3
        else:
            is_known = name in _KEEP_TOKENS_APART or _is_pointwise(name) or cache.is_update(node)
            is_known |= opaque.is_linear(node)
            is_right = is_known and not is_masked and (not counts or name in _TAKE_THE_LENGTH)
            is_right &= (
                name != "getitem"
                or not isinstance(value_of(node.all_input_nodes[0]), Tensor)
                or len(read) == 1
            )
        if not is_right or any(self.dim_of(x) is None for x in made):
            raise _MixesTokens
        if name in _RESHAPES and (not tokens or self._rows_before(tokens[0]) != self._rows_before(made[0])):
            raise _MixesTokens

    def _rows_before(self, x: Tensor) -> Any:
        sizes = x.shape[: self.dim_of(x)]
        return math.prod(size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes)


@functools.cache
def _is_pointwise(name: str) -> bool:
    op = getattr(torch.ops.aten, name.removeprefix("i") if name in ("iadd", "isub", "imul") else name, None)
    is_op = isinstance(op, OpOverloadPacket)
    return is_op and any(torch.Tag.pointwise in getattr(op, x).tags for x in op.overloads())  # type: ignore[union-attr]
