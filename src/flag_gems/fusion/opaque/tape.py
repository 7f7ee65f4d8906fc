"""Records the calls of opaque children, so that a layer can run twice while each of them runs once.

The second run gets the recorded results. It is a graph being compared with the layer's own code, or that code
finishing a call that the graph could not.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flag_gems.fusion import bypass
from flag_gems.fusion.opaque.children import Child, module_at
from flag_gems.runtime.torch_adapter import version_of

Call = Callable[[nn.Module, Any, Any], Any]
"""Calls a module with `args` and `kwargs`."""
Setting = tuple[dict[str, Any], str, Any]
"""A module's attributes, the name of a number or a flag among them, and a value."""


class Entry(NamedTuple):
    inputs: Sequence[Tensor]
    is_differentiated: bool
    result: Any
    random_state: Any
    changes: Sequence[Setting] = ()
    """The layer's numbers and flags that the call changed, as they were after it."""


class Tape:
    def __init__(
        self, layer: nn.Module, children: Sequence[Child], generators: Any = None, keeps_inputs: bool = True
    ) -> None:
        """`generators` are given if the layer draws random numbers."""
        self.layer, self.children, self._generators = layer, children, generators
        self._keeps_inputs, self._start = keeps_inputs, generators and generators.states()
        self.entries: dict[Child, collections.deque[Entry]] = collections.defaultdict(collections.deque)
        self._recorded: dict[Child, collections.deque[Entry]] = {}
        self._is_strict = False
        self.repeated: list[tuple[Sequence[Tensor], Sequence[Tensor]]] = []
        """The inputs of each call that got a recorded result, and those that were recorded."""
        self.overwrites: Child | None = None
        """One that has changed an input in place."""
        self._settings: list[Setting] = []

    def watch_settings(self) -> "Tape":
        """For a graph, which has the layer's numbers and flags baked in, though a hook may change them."""
        if all(x.format for x in self.children):  # They have no hooks.
            return self
        opaque, pending = {id(module_at(self.layer, x.path)) for x in self.children}, [self.layer]
        while pending:
            own = vars(module := pending.pop())
            self._settings += [
                (own, name, x) for name, x in own.items() if type(x) in (bool, int, float, str)
            ]
            pending += [x for x in module.children() if id(x) not in opaque]
        return self

    def rewind(self, strictly: bool = False) -> None:
        """Strictly, a call that was not recorded is an error, unless it has no effects."""
        self._is_strict = strictly
        self._recorded, self.entries = self.entries, collections.defaultdict(collections.deque)
        _restore(self._settings)
        self._settings = []
        if self._generators:
            self._generators.rewind(self._start)

    def has_skipped_calls(self) -> bool:
        """Whether the second run left out a call. One with no effects need not be made."""
        return any(entries and not child.format for child, entries in self._recorded.items())

    def call(self, child: Child, call: Call, args: Any, kwargs: Any) -> Entry:
        inputs = tensors_among((*args, *kwargs.values()))
        if recorded := self._recorded.get(child):
            self.repeated.append((inputs, (entry := recorded.popleft()).inputs))
            _restore(entry.changes)
            if self._generators:
                self._generators.rewind(entry.random_state)
            return entry
        if self._is_strict and not child.format:
            raise RuntimeError(f"{child.name} is called more often than before")
        is_differentiated, versions = differentiates(child, inputs), _versions(inputs)
        result = call(module_at(self.layer, child.path), args, kwargs)  # type: ignore[arg-type]
        if type(result).__name__ == "AsyncCollectiveTensor":  # Tensor parallelism's. Any op waits for it.
            result = result.clone()
        if _versions(inputs) != versions:
            self.overwrites = child
        state = self._generators and self._generators.states()
        changes = [(own, name, own[name]) for own, name, x in self._settings if own.get(name, x) is not x]
        entry = Entry(inputs if self._keeps_inputs else (), is_differentiated, result, state, changes)
        self.entries[child].append(entry)
        return entry

    @contextlib.contextmanager
    def intercepting(self, call: Call) -> Iterator[None]:
        """Meanwhile this thread's calls of the children go through the tape, and from there to `call`."""

        def taped(child: Child, outer: Any, args: Any, kwargs: Any) -> Any:
            # A layer around this one may be taping the same child.
            onward = call if outer is None else lambda _, *arguments: outer(*arguments)
            return self.call(child, onward, args, kwargs).result

        with contextlib.ExitStack() as stack:
            for child in self.children:
                outer = _thread.handlers.get(id(module := module_at(self.layer, child.path)))
                stack.enter_context(_intercepted(module, functools.partial(taped, child, outer)))
            yield


def _restore(settings: Sequence[Setting]) -> None:
    for own, name, value in settings:
        own[name] = value


def tensors_among(values: Sequence[Any]) -> list[Tensor]:
    nested = ([x] if isinstance(x, Tensor) else tensors_among(x) if type(x) is tuple else () for x in values)
    return [x for each in nested for x in each]


def differentiates(child: Child, inputs: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and (child.learns or any(x.requires_grad for x in inputs))


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [version_of(x) for x in tensors if type(x) is Tensor and not x.is_inference()]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.handlers: dict[int, Callable[..., Any]] = {}


_thread, _lock = _Thread(), threading.Lock()
_users: collections.Counter[int] = collections.Counter()
"""How many tapes intercept each module."""


@contextlib.contextmanager
def _intercepted(module: Any, handler: Callable[..., Any]) -> Iterator[None]:
    def intercept(*args: Any, **kwargs: Any) -> Any:
        own = _thread.handlers.get(id(module))
        return own(args, kwargs) if own else module._call_impl(*args, **kwargs)

    vars(intercept)[bypass.OURS] = True
    with _lock:
        _users[id(module)] += 1
        vars(module)[bypass.CALL_SLOT] = intercept
    before, _thread.handlers = _thread.handlers, _thread.handlers | {id(module): handler}
    try:
        yield
    finally:
        _thread.handlers = before
        with _lock:
            _users[id(module)] -= 1
            if not _users[id(module)]:
                del _users[id(module)]
                vars(module)[bypass.CALL_SLOT] = None
