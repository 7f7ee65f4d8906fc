"""Proves of a layer's graph that its tokens meet only in attention, so that it may be given other ones."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from flag_gems.fusion.opaque import nodes as opaque
from flag_gems.fusion.terms import name_of, value_of
from flag_gems.fusion.transformers import cache
from flag_gems.fusion.transformers.experts import stock_experts
from flag_gems.runtime.torch_adapter import OpOverloadPacket, tree_leaves

SDPA = "scaled_dot_product_attention"
_RESHAPES = frozenset(["view", "reshape", "flatten", "unflatten"])
_TAKE_THE_SIZE = _RESHAPES | {"expand", "new_empty"}
_KEEP_TOKENS_APART = _TAKE_THE_SIZE | {
    *(
        "to",
        "type",
        "float",
        "bool",
        "type_as",
        "contiguous",
        "clone",
        "detach",
        "getitem",
        "getattr",
        "size",
    ),
    *("transpose", "permute", "unsqueeze", "squeeze", "cat", "stack", "chunk", "split", "unbind"),
    *("linear", "addmm", "layer_norm", "rms_norm", "mean", "sum", "var", "repeat_interleave", "dropout"),
    *("gelu", "silu", "relu", "truediv", "where", "view_as_complex", "view_as_real"),
    *("topk", "zeros_like", "masked_fill", "copy_"),
}
"""With the pointwise ops. One that mixes tokens along a dimension would change that dimension's size."""
_ALONG_A_DIMENSION = frozenset(["softmax", "gather", "scatter", "scatter_"])
"""These keep its size, so it must not be the tokens'."""
_IN_PLACE = ("iadd", "isub", "imul", "itruediv")


class TokensMeet(Exception):
    """With the name of the call in which they may."""


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def is_symbol(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.expr.is_Symbol


class Proof:
    """Follows the batch or the length of a graph's input, whichever `size` is. It must be a symbol.

    Every tensor has it in one dimension or not at all, and no call loses it. That dimension is the size
    itself, or batch * length where the tokens are rows of a matrix.
    """

    def __init__(self, size: Any, batch: Any, length: Any) -> None:
        self._symbol, self._batch, self._length = map(expression, (size, batch, length))
        self._rows = self._batch * self._length

    def counts(self, size: Any) -> bool:
        """Whether it is the size of such a dimension."""
        if self._symbol not in getattr(size := expression(size), "free_symbols", ()):
            return False
        if size not in (self._symbol, self._rows):
            raise TokensMeet("a size that depends on their number")
        return True

    def is_square(self, value: Any) -> bool:
        """As attention's masks and scores are."""
        sizes = value.shape if isinstance(value, Tensor) else ()
        return [expression(size) == self._length for size in sizes] == [False, False, True, True]

    def dim_of(self, value: Any) -> int | None:
        dims = [i for i, x in enumerate(value.shape) if self.counts(x)] if isinstance(value, Tensor) else []
        if len(dims) > 1:
            raise TokensMeet("a tensor of their pairs")
        return dims[0] if dims else None

    def check(self, node: fx.Node, masks: Collection[fx.Node]) -> None:
        """Attention must be causal, or under one of `masks`."""
        name, made = name_of(node), [x for x in tree_leaves(value_of(node)) if isinstance(x, Tensor)]
        if name == "setitem" and any(self.dim_of(value_of(x)) is not None for x in node.all_input_nodes):
            raise TokensMeet(name)
        if not made:
            return  # A size, which is checked where it is used.
        read = [value_of(x) for x in node.all_input_nodes if x not in masks]
        read = tree_leaves([list(x) if isinstance(x, torch.Size) else x for x in read])
        tokens = [x for x in read if self.dim_of(x) is not None]
        takes_size = any(not isinstance(x, Tensor) and self.counts(x) for x in read)
        is_masked = any(x in masks for x in node.all_input_nodes)
        if not (tokens or takes_size or is_masked):
            return
        if any(self.dim_of(x) is None for x in made):
            is_right = False
        elif name == SDPA:
            qkv = [value_of(x) for x in node.args[:3] if isinstance(x, fx.Node)]
            is_right = (is_masked or node.kwargs.get("is_causal") is True) and self.attends(qkv)
        elif is_masked or (takes_size and name not in _TAKE_THE_SIZE):
            is_right = False
        elif name in _RESHAPES:
            is_right = bool(tokens) and self._elements_before(tokens[0]) == self._elements_before(made[0])
        else:
            is_known = self._keeps_them_apart(node, name, read)
            is_right = is_known and len(set(map(self._size_in, (*tokens, *made)))) == 1
        if not is_right:
            raise TokensMeet(name)

    def attends(self, qkv: Sequence[Tensor]) -> bool:
        """Whether attention on these runs along the length, within each row of the batch."""
        dims = [x.ndim - 2 if self._symbol == self._length else 0 for x in qkv]
        sizes = [expression(x.shape[dim]) for x, dim in zip(qkv, dims, strict=True)]
        return list(map(self.dim_of, qkv)) == dims and sizes == [self._symbol] * 3

    def _keeps_them_apart(self, node: fx.Node, name: str, read: Sequence[Any]) -> bool:
        if name in _ALONG_A_DIMENSION:
            dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
            return type(dim) is int and all(self.dim_of(x) not in (None, dim % x.ndim) for x in read)
        # A slice or a piece may be the whole dimension only at the sizes that were traced.
        if name == "getitem" and isinstance(x := value_of(node.all_input_nodes[0]), Tensor):
            return len(read) == 1 and _index_at(node.args[1], self.dim_of(x), x.ndim) == slice(None)
        if name == "split":
            dim = node.args[2] if len(node.args) > 2 else node.kwargs.get("dim", 0)
            return type(dim) is int and self.dim_of(read[0]) != dim % read[0].ndim
        name = name.removeprefix("i") if name in _IN_PLACE else name
        is_ours = cache.is_update(node) or opaque.is_linear(node) or node.target is stock_experts
        return is_ours or name in _KEEP_TOKENS_APART or is_pointwise(name)

    def _elements_before(self, x: Tensor) -> Any:
        """A reshape that keeps this number moves no token."""
        is_inner = self._symbol == self._length and self._size_in(x) != self._length
        return math.prod(map(expression, x.shape[: self.dim_of(x)])) * (self._batch if is_inner else 1)

    def _size_in(self, x: Tensor) -> Any:
        return next(expression(size) for size in x.shape if self.counts(size))


def _index_at(index: Any, dim: Any, ndim: int) -> Any:
    """What an index of slices and integers picks from one dimension."""
    parts = [x for x in (index if type(index) is tuple else (index,)) if x is not None]
    whole = [slice(None)] * (ndim - sum(x is not ... for x in parts))
    place = next((i for i, x in enumerate(parts) if x is ...), len(parts))
    return [*parts[:place], *whole, *parts[place + 1 :]][dim]


@functools.cache
def is_pointwise(name: str) -> bool:
    op = getattr(torch.ops.aten, name, None)
    is_op = isinstance(op, OpOverloadPacket)
    return is_op and any(torch.Tag.pointwise in getattr(op, x).tags for x in op.overloads())  # type: ignore[union-attr]
