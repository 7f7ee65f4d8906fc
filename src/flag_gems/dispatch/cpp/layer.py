"""Turns the C++ layer on and off, and registers ops with it."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flag_gems.backends import active_backend
from flag_gems.dispatch.cpp.executor import ReplayExecutor
from flag_gems.dispatch.cpp.extension import build_facts, native
from flag_gems.runtime import calls, engine, stats
from flag_gems.runtime.declaration import CallableOp
from flag_gems.runtime.engine import Engine, Refusal, current_engine
from flag_gems.runtime.program import Action
from flag_gems.runtime.registry import OPS, Op, aten_overload
from flag_gems.runtime.torch_adapter import clear_dispatch_cache, has_computed_kernel, schema_of
from flag_gems.runtime.tracing import hidden_from_dynamo
from flag_gems.templates.forms import form

# Learns, from a call that Python handles, what the extension may do with the next one like it.
#
# The first call of each kind takes the same path as without the C++ layer, so the two cannot disagree. If it
# came down to one plan or one refusal, that is the verdict.

Front = Callable[[list[Any], bool], tuple[Any, Any]]
"""From every argument of a schema, and whether a verdict is wanted, to the results and the verdict."""


@dataclass
class _LookUp:
    op: Op
    entry: Action | Refusal
    slots: list[Any]
    results: Any = None


class _Watch(threading.local):
    seen: list[_LookUp] | None = None


_watch = _Watch()
_tallies: dict[tuple[Op, str | None], Any] = collections.defaultdict(lambda: native().Tally())
"""By op and the reason for declining."""


def collect_counts() -> None:
    for (op, reason), tally in list(_tallies.items()):
        if calls := tally.take():
            if reason is None:
                op.counter.triton += calls
            else:
                op.counter.reasons[reason] += calls


def watched(op: Op, entry: Action | Refusal, slots: list[Any]) -> Action | Refusal:
    """Notes a look-up in the plan cache, and what its program goes on to return."""
    if _watch.seen is None:
        return entry
    look_up = _LookUp(op, entry, slots.copy())
    _watch.seen.append(look_up)
    if isinstance(entry, Refusal):
        return entry

    def program(slots: list[Any]) -> Any:
        look_up.results = entry(slots)
        return look_up.results

    return program


def front(handle: Callable[..., Any], schema: Any, composite: bool) -> Front:
    """`handle` takes the schema's arguments, and returns NotImplemented to decline."""
    keywords = [argument.name for argument in schema.arguments if argument.kwarg_only]
    positional = len(schema.arguments) - len(keywords)

    @hidden_from_dynamo
    def run(values: list[Any], wants_verdict: bool) -> tuple[Any, Any]:
        seen: list[_LookUp] = []
        outer, _watch.seen = _watch.seen, seen if wants_verdict else None
        try:
            results = handle(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))
        finally:
            _watch.seen = outer
        return results, _verdict(seen[0], values, results, composite) if len(seen) == 1 else None

    return run


def _verdict(look_up: _LookUp, values: Sequence[Any], results: Any, composite: bool) -> Any:
    cpp, op, entry = native(), look_up.op, look_up.entry
    if isinstance(entry, Refusal):
        declined = results is NotImplemented
        return cpp.Verdict.decline(_tallies[op, entry.reason], entry.by_policy) if declined else None
    if not isinstance(entry, cpp.Program):
        return None
    shortcut = _shortcut(look_up, values, results) if composite else None
    return cpp.Verdict.replay(_tallies[op, None], entry, shortcut) if shortcut or not composite else None


def _shortcut(look_up: _LookUp, values: Sequence[Any], result: Any) -> Any:
    """If the composite passed its own tensors to the program, and returned an output with no gradient."""
    if not isinstance(result, Tensor) or result.requires_grad:
        return None
    tensors = [id(value) for value in values if isinstance(value, Tensor)]
    outputs = list(map(id, look_up.results if isinstance(look_up.results, tuple) else [look_up.results]))
    given = (id(slot) in tensors for slot in look_up.slots if isinstance(slot, Tensor))
    if id(result) not in outputs or not all(given):
        return None
    inputs = [tensors.index(id(slot)) if isinstance(slot, Tensor) else (slot,) for slot in look_up.slots]
    return native().Shortcut(inputs, outputs.index(id(result)))


class _ReplayEngine(Engine):
    """Makes `python`'s plans, as programs of the extension."""

    def __init__(self, python: Engine) -> None:
        super().__init__(ReplayExecutor(python.executor), python.device_type, python.forced, python.evidence)
        self._python, self.taken = weakref.proxy(python), python.taken

    def look_up(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        weighs_speed: bool,
        differentiated: bool = False,
    ) -> tuple[Action | Refusal, list[Any]]:
        source: Any = super() if _is_replayed(op) else self._python
        entry, slots = source.look_up(op, args, kwargs, weighs_speed, differentiated)
        return watched(op, entry, slots), slots


@functools.cache
def _is_replayed(op: Op) -> bool:
    if op.providers[-1].from_pack:
        return True
    planner = op.planner
    home = (planner.func if isinstance(planner, functools.partial) else planner).__module__
    return home.startswith("flag_gems.") or build_facts().REPLAYS_USER_OPS


_engines: weakref.WeakKeyDictionary[Engine, _ReplayEngine] = weakref.WeakKeyDictionary()
_library_registrations: list[Any] = []
_registered_for: tuple[Op, ...] = ()


def is_active() -> bool:
    return calls.replaying is not None


def activate(settings: calls.Settings) -> None:
    global _registered_for
    native().configure(True, settings.auto, settings.strict, settings.record)
    if (ops := tuple(OPS.values())) != _registered_for:
        _connect()
        _remove_registrations()  # What an interrupt left.
        keys = [active_backend().dispatch_key]
        for op in ops:
            if isinstance(op, CallableOp) and op.custom_op:
                name, entrance = f"flag_gems::{op.name}", _custom_op_entrance(op)
                _library_registrations.append(native().Registration(name, "", keys, entrance))
        _registered_for = ops
    calls.replaying = _replay_engine()


def deactivate(keep_idle: bool) -> None:
    """Verdicts are kept, so that entering `use_gems` again costs no planning."""
    calls.replaying = None
    if _registered_for:
        native().configure(False, False, False, False)
    if not keep_idle:
        _remove_registrations()


def _remove_registrations() -> None:
    global _registered_for
    _registered_for = ()
    while _library_registrations:
        _library_registrations[-1].remove()
        _library_registrations.pop()


def override(op: Op, overload: str) -> "NativeOverride | None":
    """None if the layer is off, takes no such tensors, or would have no kernel to hand a declined call to."""
    if not is_active() or not hasattr(torch.library, "get_kernel") or (op.adapter and op.adapter.layout):
        return None
    aten, key = aten_overload(overload), active_backend().dispatch_key
    if not has_computed_kernel(aten.name(), key):
        return None
    return NativeOverride(aten, op.keys(key), _aten_entrance(op, overload, aten))


class NativeOverride:
    """One ATen overload, registered in C++ until `remove`."""

    def __init__(self, aten: Any, keys: list[str], entrance: Any) -> None:
        self.active = self.is_registered = False
        self._aten, self._keys, self._entrance = aten, keys, entrance
        self._registration: Any = None

    def register(self) -> None:
        schema = schema_of(self._aten)
        self._registration = native().Registration(
            schema.name, schema.overload_name, self._keys, self._entrance
        )
        clear_dispatch_cache(self._aten)
        self.is_registered = True

    def remove(self) -> None:
        self.is_registered = False
        if self._registration is not None:
            self._registration.remove()
        clear_dispatch_cache(self._aten)


@functools.cache
def _connect() -> None:
    stats.collectors.append(collect_counts)
    engine.on_change.append(_follow_engine)


def _follow_engine() -> None:
    if is_active():
        calls.replaying = _replay_engine()
    native().forget_verdicts()


def _replay_engine() -> _ReplayEngine:
    python = current_engine()
    if python not in _engines or _engines[python].evidence is not python.evidence:
        _engines[python] = _ReplayEngine(python)
    return _engines[python]


@functools.cache
def _aten_entrance(op: Op, overload: str, aten: Any) -> Any:
    if op.adapter:
        attempt = op.adapter.attempts[overload]

        def composite(*args: Any, **kwargs: Any) -> Any:
            result = attempt(*args, **kwargs, weighs_speed=calls.settings.weighs_speed)
            return NotImplemented if result is None else result

        return _entrance(None, aten, composite)
    op = form(op, overload)

    def planned(*args: Any, **kwargs: Any) -> Any:
        weighs_speed = calls.settings.auto if op.is_random else calls.settings.weighs_speed
        if prepared := calls.prepare(op, args, kwargs, weighs_speed):
            program, slots = prepared
            return program(slots)
        return NotImplemented

    return _entrance(op, aten, planned)


@functools.cache
def _custom_op_entrance(op: CallableOp) -> Any:
    return _entrance(op, op.custom_op, op.kernel)


def _entrance(op: Op | None, overload: Any, handle: Callable[..., Any]) -> Any:
    """With no `op`, for a composite, whose arguments are not its planner's."""
    cpp, schema = native(), schema_of(overload)
    places = [argument.name if argument.kwarg_only else i for i, argument in enumerate(schema.arguments)]
    scalars, writes = (op.runtime_scalars, op.writes) if op else (frozenset(), frozenset())
    roles = [cpp.Role(place in scalars, place in writes) for place in places]
    return cpp.Entrance(roles, op is None, front(handle, schema, composite=op is None))
