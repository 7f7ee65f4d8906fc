"""Turns the C++ layer on and off, and registers ops with it."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from flag_gems.backends import active_backend
from flag_gems.dispatch.aten import COMPOSITES, patched_keys
from flag_gems.dispatch.cpp import verdicts
from flag_gems.dispatch.cpp.executor import ReplayExecutor
from flag_gems.dispatch.cpp.extension import build_facts, native
from flag_gems.functional.library import LIBRARY_OPS
from flag_gems.ops.forms import form
from flag_gems.runtime import calls, engine, stats
from flag_gems.runtime.engine import Engine, Refusal, current_engine
from flag_gems.runtime.program import Action
from flag_gems.runtime.registry import Op, aten_overload


class _ReplayEngine(Engine):
    """Makes `python`'s plans, as programs of the extension."""

    def __init__(self, python: Engine) -> None:
        super().__init__(ReplayExecutor(python.executor), python.device_type, python.forced, python.evidence)
        self._python = weakref.proxy(python)

    def look_up(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        routed: bool,
        differentiated: bool = False,
    ) -> tuple[Action | Refusal, list[Any]]:
        source: Any = super() if _is_replayed(op) else self._python
        entry, slots = source.look_up(op, args, kwargs, routed, differentiated)
        return verdicts.watched(op, entry, slots), slots


@functools.cache
def _is_replayed(op: Op) -> bool:
    if op.providers[-1].from_pack:
        return True
    planner = op.planner
    home = (planner.func if isinstance(planner, functools.partial) else planner).__module__
    return home.startswith("flag_gems.") or build_facts().REPLAYS_USER_OPS


_engines: weakref.WeakKeyDictionary[Engine, _ReplayEngine] = weakref.WeakKeyDictionary()
_library_registrations: list[Any] = []


def is_active() -> bool:
    return calls.replaying is not None


def activate(settings: calls.Settings) -> None:
    native().configure(settings.auto, settings.strict, settings.record)
    if is_active():
        return
    _connect()
    deactivate()  # What an interrupt left.
    keys = [active_backend().dispatch_key]
    for name in LIBRARY_OPS:
        _library_registrations.append(
            native().Registration(f"flag_gems::{name}", "", keys, _library_entrance(name))
        )
    calls.replaying = _replay_engine()


def deactivate() -> None:
    """Verdicts are kept, so that entering `use_gems` again costs no planning."""
    calls.replaying = None
    while _library_registrations:
        _library_registrations[-1].remove()
        _library_registrations.pop()


def override(op: Op, overload: str) -> "NativeOverride | None":
    """None if the layer is off, or if it would have no kernel to hand a declined call to."""
    if not is_active() or not hasattr(torch.library, "get_kernel"):
        return None
    aten, key = aten_overload(overload), active_backend().dispatch_key
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(aten.name(), key):
        return None
    return NativeOverride(aten, patched_keys(overload, key), _aten_entrance(op, overload, aten))


class NativeOverride:
    """One ATen overload, registered in C++ until `remove`."""

    def __init__(self, aten: Any, keys: list[str], entrance: Any) -> None:
        self.active = False
        self._aten, self._keys, self._entrance = aten, keys, entrance
        self._registration: Any = None

    def register(self) -> None:
        schema = self._aten._schema
        self._registration = native().Registration(
            schema.name, schema.overload_name, self._keys, self._entrance
        )
        self._aten._dispatch_cache.clear()  # The Python dispatcher's, which torch.compile uses.

    def remove(self) -> None:
        if self._registration is not None:
            self._registration.remove()
        self._aten._dispatch_cache.clear()


@functools.cache
def _connect() -> None:
    stats.collectors.append(verdicts.collect_counts)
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
    op = op if overload in COMPOSITES else form(op, overload)

    def planned(*args: Any, **kwargs: Any) -> Any:
        routed = calls.settings.auto if op.is_random else calls.settings.routed
        prepared = calls.prepare(op, args, kwargs, routed)
        return NotImplemented if prepared is None else prepared[0](prepared[1])

    def composite(*args: Any, **kwargs: Any) -> Any:
        result = COMPOSITES[overload](*args, **kwargs)
        return NotImplemented if result is None else result

    return _entrance(None, aten, composite) if overload in COMPOSITES else _entrance(op, aten, planned)


@functools.cache
def _library_entrance(name: str) -> Any:
    return _entrance(
        LIBRARY_OPS[name].op, getattr(torch.ops.flag_gems, name).default, LIBRARY_OPS[name].kernel
    )


def _entrance(op: Op | None, overload: Any, handle: Callable[..., Any]) -> Any:
    """With no `op`, for a composite, whose arguments are not its planner's."""
    cpp, schema = native(), overload._schema
    places = [argument.name if argument.kwarg_only else i for i, argument in enumerate(schema.arguments)]
    scalars, writes = (op.runtime_scalars, op.writes) if op else (frozenset(), frozenset())
    roles = [cpp.Role(place in scalars, place in writes) for place in places]
    return cpp.Entrance(roles, op is None, verdicts.front(handle, schema, composite=op is None))
