"""Keeps a key-value cache out of a captured graph, which would otherwise be tied to one layer's place in it.

Dynamo and the guards see a blank cache whose `update` is one call. Whatever runs gets the real one.
"""

import contextlib
import copy
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from flag_gems.fusion.transformers import adapter
from flag_gems.runtime.torch_adapter import graph_break, mark_dynamic

UNFIT = "its cache is not an empty one of keys and values; to train, pass `use_cache=False`"

_HOME = "transformers.cache_utils"
_APPENDING = ("DynamicLayer", "DynamicSlidingWindowLayer")


class Unfit(Exception):
    """Raised by a graph before it has done anything."""


class _Current(threading.local):
    cache: Any = None


current = _Current()


@contextlib.contextmanager
def using(cache: Any) -> Iterator[None]:
    before, current.cache = current.cache, cache
    try:
        yield
    finally:
        current.cache = before


class Deferred:
    """In an empty cache's place, it keeps the keys and values for the real one."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.indices: list[int] = []

    def update(self, keys: Tensor, values: Tensor, index: int) -> Sequence[Tensor]:
        self.tensors += _appended(keys, values, index)
        self.indices.append(index)
        return self.tensors[-2:]


def base_class() -> type:
    return sys.modules[_HOME].Cache


def is_static(cache: Any) -> bool:
    """Ours, for decoding from a graph."""
    return getattr(type(cache), "is_static", False)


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


def is_appended_to(cache: Any) -> bool:
    """Whether every layer has keys and values, and does nothing but append to them."""
    if type(cache) is not sys.modules[_HOME].DynamicCache or "update" in vars(cache) or cache.offloading:
        return False
    lengths = {layer.get_seq_length() if _appends(type(layer)) else 0 for layer in cache.layers}
    return len(lengths) == 1 and 0 not in lengths


def _is_recurrent(cache: Any, index: Any) -> bool:
    """Whether that layer holds the state of a linear attention, which only an opaque child can use."""
    if type(cache) is not sys.modules[_HOME].DynamicCache or type(index) is not int:
        return False
    return index < len(cache.layers) and type(cache.layers[index]).__name__ == "LinearAttentionLayer"


def copy_of(cache: Any) -> Any:
    """Updates of its empty layers leave the original as it is."""
    if cache is not None:
        cache = copy.copy(cache)
        cache.layers = list(map(copy.copy, cache.layers))
    return cache


def _appends(kind: Any) -> bool:
    return kind is not None and kind.__module__ == _HOME and kind.__name__ in _APPENDING


def _appended(keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, ...]:
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in (keys, values))


def _stored(keys: Tensor, values: Tensor, slots: Tensor, index: int) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(*x.shape[:2], slots.shape[0], x.shape[3]) for x in (keys, values))


def _asked_length(marker: Tensor, index: int) -> Tensor:
    return marker


def can_hide(cache: Any, index: Any) -> bool:
    """Whether a blank may stand for it: not if that layer has keys and values, unless the cache is static."""
    return is_static(cache) or is_empty(cache, index) or _is_recurrent(cache, index)


def blank_of(cache: Any) -> Any:
    return cache.blank if is_static(cache) else blank(cache.__class__)


def is_static_blank(traced: Any) -> bool:
    return traced is not None and traced.slots is not None


def static_blank(kind: type, slots: Tensor) -> Any:
    """`slots` is as long as the cache, which one graph should not be tied to."""
    static = object.__new__(type(blank(kind)))
    mark_dynamic(slots, 0)
    static.slots = slots
    return static


@functools.cache
def blank(kind: type) -> Any:
    torch.compiler.allow_in_graph([_appended, _stored, _asked_length])

    class Blank(kind):  # type: ignore[misc]
        slots = None

        def update(
            self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
        ) -> Any:
            if self.slots is not None:
                return _stored(key_states, value_states, self.slots, layer_idx)
            return _appended(key_states, value_states, layer_idx)

        def get_seq_length(self, layer_idx: int = 0) -> int:
            if self.slots is not None:
                graph_break()
            _asked_length(torch.empty(0, device="meta"), layer_idx)
            return 0

        def __getattr__(self, name: str) -> Any:
            graph_break()
            raise AttributeError(name)

    return object.__new__(Blank)


def require_empty(updated: Sequence[int], asked: Sequence[int]) -> None:
    if isinstance(current.cache, Deferred):
        return
    if len(set(updated)) < len(updated) or not all(is_empty(current.cache, x) for x in (*updated, *asked)):
        raise Unfit


def _update(keys: Tensor, values: Tensor, index: int) -> Any:
    return current.cache.update(keys, values, index)


def is_update(node: fx.Node) -> bool:
    return node.target is _update


def indices_in(graph: fx.Graph) -> Any:
    """Once it is bound: of the layers that it updates, and of those that it asks their length."""
    return next((node.args for node in graph.nodes if node.target is require_empty), ((), ()))


def is_used_by(graph: fx.Graph) -> bool:
    """Before `bind`."""
    return any(node.target in (_appended, _stored, _asked_length) for node in graph.nodes)


def bind(graph: fx.Graph) -> bool:
    """Makes the graph use the real cache. False if it cannot check first that the blank told the truth."""
    updates, asks = ([node for node in graph.nodes if node.target is x] for x in (_appended, _asked_length))
    indices = [[node.args[-1] for node in nodes] for nodes in (updates, asks)]
    inputs = [x for each in indices for x in each if isinstance(x, fx.Node)]
    if any(x.op != "placeholder" for x in inputs) or (updates and asks and asks[-1] > updates[0]):
        return False
    for node in updates:
        node.target, node.meta["copies_its_inputs"] = _update, True
    for node in [node for node in graph.nodes if node.target is _stored]:
        node.target, node.meta["copies_its_inputs"] = _update, True
        node.args = (*node.args[:2], node.args[3])
    if updates or asks:
        first = next(node for node in graph.nodes if node.op != "placeholder")
        with graph.inserting_before(first):
            graph.call_function(require_empty, tuple(indices))
    return True
