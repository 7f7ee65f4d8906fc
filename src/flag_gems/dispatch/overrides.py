"""Which of ATen's overloads have a kernel of ours registered.

Some callers put `use_gems` around single ops, and registering hundreds of kernels takes milliseconds. So when
the last block ends they stay registered, idle, and pass calls on. One that is called meanwhile is soon
removed, so a script pays for each about what removing it at once would have cost.
"""

import functools
import threading
from collections.abc import Iterable

import torch

from flag_gems.backends import active_backend
from flag_gems.dispatch import aten, numbers
from flag_gems.dispatch.aten import NumberGuard, Override
from flag_gems.dispatch.cpp import layer
from flag_gems.dispatch.selection import Route
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.threads import other_threads_use_torch
from flag_gems.runtime.torch_adapter import has_computed_kernel, python_kernels

lock = threading.RLock()
"""Held by whoever changes what is patched."""

AnyOverride = Override | layer.NativeOverride

_registered: dict[Route, AnyOverride] = {}
_in_cpp = False
_served: frozenset[Route] | None = None
"""What `_registered` holds, but for `_withdrawn`. None in the middle of a change."""
_withdrawn: dict[Route, AnyOverride | None] = {}
"""With the override, if it can be registered again as it is."""
_covered: dict[Route, list[AnyOverride]] = {}
"""Those that were idle under another library's kernel. They stay for as long as that does."""


@functools.lru_cache(maxsize=64)
def in_aten(routes: frozenset[Route], guarded_key: str | None) -> frozenset[Route]:
    """The overloads among `routes`, and with no op those that Python kernels on that key need guarded."""
    overloads = frozenset(route for route in routes if route.overload)
    # Only light ops are handed a wrapped number.
    if guarded_key is None or all(OPS[route.op].heavy for route in overloads):
        return overloads
    unguarded = set(numbers.OVERLOADS) - {route.overload for route in overloads}
    return overloads | {Route("", x) for x in unguarded if has_computed_kernel(f"aten::{x}", guarded_key)}


def override(route: Route, library: torch.library.Library | None = None) -> Override:
    key, overload = active_backend().dispatch_key, route.overload or ""
    # Other idle kernels rely on the guards.
    on_idle = None if library or overload in numbers.OVERLOADS else functools.partial(_retire, route)
    return (Override if route.op else NumberGuard)(OPS.get(route.op), overload, key, library, on_idle)


def serve(routes: frozenset[Route], cpp: bool) -> None:
    """Registers these and no others. Each change is noted before it is made, in case of an interrupt."""
    global _served, _in_cpp
    _set_contested_apart()
    is_same, _served, aten.all_idle = _served is routes and _in_cpp == cpp, None, False
    if is_same:
        withdraw(_withdrawn.keys() & _registered.keys())  # An interrupt left them halfway.
    else:
        kept = routes if _in_cpp == cpp else ()
        withdraw([route for route, x in _registered.items() if not (route in kept and x.is_registered)])
        _withdrawn.clear()
        for each in _registered.values():
            each.active = True
    _in_cpp = cpp
    _register([route for route in (_withdrawn if is_same else routes) if route not in _registered])
    _served = routes


def _set_contested_apart() -> None:
    for route in _contested(_served) if aten.all_idle and _served else ():
        _withdrawn[route] = None
        if route in _registered:
            _registered[route].active = False
            _covered[route] = [*_covered.get(route, ()), _registered.pop(route)]
    for route in _covered.keys() - _contested(frozenset(_covered)) if _covered else ():
        withdraw([route])  # It may hand its calls to the one that goes.
        for covered in _covered.pop(route):
            covered.remove()


def keep_idle() -> None:
    if _served is None:
        return serve(frozenset(), cpp=False)
    # Compilers can tell that a composite has a kernel. Another library may remove the one underneath ours.
    contested = [] if aten.all_idle else _contested(_served)
    reusable = {x: _registered[x] for x in _composites(_served) if x in _registered and x not in contested}
    withdraw([*reusable, *contested])
    _withdrawn.update(reusable)
    aten.all_idle = True


def withdraw(routes: Iterable[Route]) -> None:
    """Until the next `serve` or `restore`."""
    for route in routes:
        if installed := _registered.get(route):
            _withdrawn[route] = None
            installed.active = False
            installed.remove()
            del _registered[route]


def restore(staying: frozenset[str]) -> None:
    """What was withdrawn, but for those ops."""
    if _served is not None:
        _register([route for route in _withdrawn if route.op not in staying])


def _register(routes: Iterable[Route]) -> None:
    for route in routes:
        _registered[route] = new = (
            _withdrawn.get(route)
            or (_in_cpp and layer.override(OPS[route.op], route.overload or ""))
            or override(route)
        )
        new.register()
        new.active = True
        _withdrawn.pop(route, None)


def of_ops(names: frozenset[str]) -> list[Route]:
    return [route for route in _registered if route.op in names]


def _retire(route: Route, idle: Override) -> None:
    if other_threads_use_torch() or not lock.acquire(blocking=False):
        return
    try:
        if aten.all_idle and _served and _registered.get(route) is idle and route not in _contested(_served):
            withdraw([route])
    finally:
        lock.release()


@functools.lru_cache(maxsize=64)
def _composites(routes: frozenset[Route]) -> list[Route]:
    return [route for route in routes if route.op in OPS and OPS[route.op].is_composite]


def _contested(routes: frozenset[Route]) -> list[Route]:
    """Those for which another library has a Python kernel."""
    by_name, names = _names_in_torch(routes, active_backend().dispatch_key)
    return [by_name[name] for name in python_kernels & names]


@functools.lru_cache(maxsize=64)
def _names_in_torch(routes: frozenset[Route], key: str) -> tuple[dict[str, Route], frozenset[str]]:
    by_name = {
        f"aten/{route.overload}/{each}": route
        for route in routes
        for each in (OPS[route.op].keys(key) if route.op in OPS else [key])
    }
    return by_name, frozenset(by_name)
