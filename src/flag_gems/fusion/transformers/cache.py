"""Keeps a key-value cache out of a captured graph, which would otherwise be tied to one layer's place in it.

Dynamo and the guards see a blank cache whose `update` is one call. Whatever runs gets the real one.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from flag_gems.fusion.transformers import adapter

_HOME = "transformers.cache_utils"
_APPENDING = ("DynamicLayer", "DynamicSlidingWindowLayer")


class Unfit(Exception):
    """Raised by a graph before it has done anything."""


class _Current(threading.local):
    cache: Any = None


current = _Current()


@contextlib.contextmanager
def using(cache: Any) -> Iterator[None]:
    current.cache = cache
    try:
        yield
    finally:
        current.cache = None


def snapshot(cache: Any) -> Callable[[], None]:
    """What undoes the updates that follow. An empty layer's `update` only rebinds its attributes."""
    layers = [] if cache is None else [(layer, dict(vars(layer))) for layer in cache.layers]

    def undo() -> None:
        if cache is not None:
            del cache.layers[len(layers) :]
        for layer, attributes in layers:
            vars(layer).clear()
            vars(layer).update(attributes)

    return undo


def find(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if module := sys.modules.get(_HOME):
        for value in (*args, *kwargs.values()):
            if isinstance(value, module.Cache):
                return value
    return None


def is_empty(cache: Any, index: Any) -> bool:
    """Then `update` gives copies of its arguments."""
    if (
        type(cache) is not sys.modules[_HOME].DynamicCache
        or type(index) is not int
        or "update" in vars(cache)
    ):
        return False
    if index >= len(cache.layers):
        return _appends(adapter.class_of_new_layers(cache))
    return _appends(type(layer := cache.layers[index])) and layer.get_seq_length() == 0


def _appends(kind: Any) -> bool:
    return kind is not None and kind.__module__ == _HOME and kind.__name__ in _APPENDING


def _appended(keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, ...]:
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in (keys, values))


def _asked_length(marker: Tensor, index: int) -> Tensor:
    return marker


@functools.cache
def blank(kind: type) -> Any:
    torch.compiler.allow_in_graph([_appended, _asked_length])

    class Blank(kind):  # type: ignore[misc]
        def update(
            self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
        ) -> Any:
            return _appended(key_states, value_states, layer_idx)

        def get_seq_length(self, layer_idx: int = 0) -> int:
            _asked_length(torch.empty(0, device="meta"), layer_idx)
            return 0

        def __getattr__(self, name: str) -> Any:
            torch._dynamo.graph_break()
            raise AttributeError(name)

    return object.__new__(Blank)


def _require_empty(updated: Sequence[int], asked: Sequence[int]) -> None:
    if len(set(updated)) < len(updated) or not all(is_empty(current.cache, x) for x in (*updated, *asked)):
        raise Unfit


def _update(keys: Tensor, values: Tensor, index: int) -> Any:
    return current.cache.update(keys, values, index)


def bind(graph: fx.Graph) -> bool:
    """Makes the graph use the real cache. False if it cannot check first that the blank told the truth."""
    updates, asks = ([node for node in graph.nodes if node.target is x] for x in (_appended, _asked_length))
    indices = [[node.args[-1] for node in nodes] for nodes in (updates, asks)]
    inputs = [x for each in indices for x in each if isinstance(x, fx.Node)]
    if any(x.op != "placeholder" for x in inputs) or (updates and asks and asks[-1] > updates[0]):
        return False
    for node in updates:
        node.target, node.meta["copies_its_inputs"] = _update, True
    if updates or asks:
        first = next(node for node in graph.nodes if node.op != "placeholder")
        with graph.inserting_before(first):
            graph.call_function(_require_empty, tuple(indices))
    return True
