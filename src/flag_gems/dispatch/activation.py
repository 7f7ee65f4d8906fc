"""The calls that turn flag_gems on and off."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from flag_gems.backends import active_backend
from flag_gems.dispatch import aten, overrides, patch_set
from flag_gems.dispatch.cpp import extension
from flag_gems.dispatch.patch_set import PatchSet
from flag_gems.dispatch.recording import Recording
from flag_gems.dispatch.selection import Route, Selection, all_routes, is_default, select
from flag_gems.fusion import choices
from flag_gems.fusion.replay import state as replay_state
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import torch_adapter
from flag_gems.runtime.calls import Settings, turn_off
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.policy import registers_light_ops, requested
from flag_gems.runtime.registry import Op, has_overload

LogPath = str | os.PathLike[str] | None


@dataclass(eq=False)
class _Scope:
    patches: PatchSet


_scopes = [_Scope(PatchSet())]
"""The process, then each open `use_gems`. The last one holds."""


def only_enable(
    lib: torch.library.Library | None = None,
    include: Selection = None,
    registrar: Any = None,
    record: bool = False,
    once: bool = False,
    path: LogPath = None,
    *,
    policy: str | None = None,
    strict: bool = False,
    models: bool = True,
    fused_loss: bool | None = None,
    replay: bool | None = None,
    unpad: bool | None = None,
    precision: str | None = None,
) -> None:
    """As `enable`, for the ops in `include` alone. They run on Triton at every size."""
    if include is None:
        warnings.warn("only_enable() was given no include=, so it enables nothing", stacklevel=2)
    replace_current(
        request(
            None,
            include or (),
            record,
            once,
            path,
            policy,
            strict,
            models,
            fused_loss,
            replay,
            unpad,
            precision,
        ),
        lib,
        registrar,
    )


class use_gems(contextlib.ContextDecorator):
    """As `enable`, or with `include` as `only_enable`, for a `with` block. It holds for all threads."""

    def __init__(
        self,
        exclude: Selection = None,
        include: Selection = None,
        record: bool = False,
        once: bool = False,
        path: LogPath = None,
        *,
        policy: str | None = None,
        strict: bool = False,
        models: bool = True,
        fused_loss: bool | None = None,
        replay: bool | None = None,
        unpad: bool | None = None,
        precision: str | None = None,
    ) -> None:
        self._patches = request(
            exclude,
            include or None,
            record,
            once,
            path,
            policy,
            strict,
            models,
            fused_loss,
            replay,
            unpad,
            precision,
        )
        self._open: list[_Scope] = []

    def __enter__(self) -> "use_gems":
        with overrides.lock, _restored_on_error():
            patch_set.apply(self._patches)
            self._open.append(_Scope(self._patches))
            _scopes.append(self._open[-1])
        return self

    def __exit__(self, *exception: object) -> None:
        with overrides.lock, _restored_on_error():
            _scopes.remove(self._open.pop())
            patch_set.apply(_scopes[-1].patches, may_keep_idle=True)


def disable() -> None:
    """Puts back PyTorch's kernels and other libraries' layers; inside `use_gems`, until the block ends."""
    replace_current(PatchSet())


def all_registered_ops() -> list[str]:
    """The names of the ops that are enabled now."""
    return sorted({route.op for route in patch_set.current.routes})


def all_registered_keys() -> list[str]:
    """The ATen overloads that are enabled now."""
    return sorted({route.overload for route in patch_set.current.routes if route.overload})


def register_afresh() -> None:
    """Ops that were unregistered come back, since new verdicts may give them calls."""
    with overrides.lock:
        patch_set.apply(patch_set.current)


@contextlib.contextmanager
def stock_aten() -> Iterator[None]:
    """Meanwhile every thread has PyTorch's own kernels."""
    with overrides.lock:
        current = patch_set.current
        layers = frozenset(route for route in current.routes if not route.overload)
        try:
            patch_set.apply(
                PatchSet(
                    layers,
                    fused_loss=current.fused_loss,
                    unpad=current.unpad,
                    precision=current.precision,
                    after_step=current.after_step,
                )
            )
            yield
        finally:
            patch_set.apply(_scopes[-1].patches)


@contextlib.contextmanager
def _restored_on_error() -> Iterator[None]:
    try:
        yield
    except BaseException:
        patch_set.apply(_scopes[-1].patches)
        raise


def replace_current(
    patches: PatchSet, lib: torch.library.Library | None = None, registrar: Any = None
) -> None:
    if registrar is not None:
        warnings.warn("flag_gems registers its own ops and ignores registrar=", stacklevel=3)
    if lib is not None and not isinstance(lib, torch.library.Library):
        raise TypeError(f"lib must be a torch.library.Library, not {lib!r}; pass a selection by keyword")
    with overrides.lock, _restored_on_error():
        if lib is not None:
            overrides.serve(frozenset(), cpp=False)  # Or they would be kept as the kernels to fall back to.
            lent = {x: overrides.override(x, lib) for x in patch_set.in_aten(replace(patches, cpp=False))}
            for each in lent.values():
                each.register()
            patches = replace(patches, lent=lent)
        patch_set.apply(patches)
        _scopes[-1].patches = patches


def request(
    exclude: Selection,
    include: Selection,
    record: bool,
    once: bool,
    path: LogPath,
    policy: str | None,
    strict: bool,
    models: bool,
    fused_loss: bool | None,
    replay: bool | None,
    unpad: bool | None,
    precision: str | None,
) -> PatchSet:
    """Checks everything, and changes nothing."""
    choices.check(fused_loss=fused_loss, replay=replay, unpad=unpad)
    choices.check_precision(precision)
    if precision and not models:
        raise ValueError('precision="fp8" changes the layers of models, which models=False leaves alone')
    backend, names_ops = active_backend(), include is not None and not is_default(include)
    chosen = requested(policy, strict, names_ops, backend)
    named = select(exclude, "exclude") if include is None else select(include, "include")
    current_engine()  # Says so, once, if it is the interpreter.
    cpp = extension.should_dispatch()
    light = registers_light_ops(chosen, cpp, backend)
    routes = _open_routes(named, include is None, models, light, backend.dispatch_key, tuple(OPS.values()))
    for feature, cause in torch_adapter.unavailable.items():
        turn_off(feature, cause)
    routes, limit = _patchable(routes, aten.can_fall_back())
    if limit:
        turn_off(*limit, by_policy=True)
    patched = _patched_ops(routes)
    settings = Settings(**vars(chosen), strict=strict, record=record, once=once, patched=patched)
    return PatchSet(
        routes,
        settings,
        Recording(path) if record else None,
        cpp=cpp,
        fused_loss=fused_loss,
        replay=chosen.auto and not replay_state.why_unsupported() if replay is None else replay,
        unpad=unpad,
        precision=precision,
    )


@functools.lru_cache(maxsize=64)
def _open_routes(
    named: frozenset[Route], excludes: bool, models: bool, light: bool, key: str, ops: tuple[Op, ...]
) -> frozenset[Route]:
    """Equal requests get one set, so that nothing need compare them. Packs add to `ops`."""

    def is_open(route: Route) -> bool:
        needed = torch_adapter.OVERRIDES if route.overload else torch_adapter.FUSION
        if torch_adapter.why_unavailable(needed):
            return False
        if route.overload is None:
            return route.op == choices.OPTIMIZER or (models and route.op in choices.OPS)
        return aten.has_keys(OPS[route.op], key) and (OPS[route.op].heavy or light)

    return frozenset(filter(is_open, all_routes() - named if excludes else named))


@functools.lru_cache(maxsize=64)
def _patched_ops(routes: frozenset[Route]) -> frozenset[str]:
    return frozenset(route.op for route in routes if route.overload)


@functools.lru_cache(maxsize=64)
def _patchable(routes: frozenset[Route], falls_back: bool) -> tuple[frozenset[Route], tuple[str, str] | None]:
    """The routes that this torch allows, and if it closes any, what is lost and why."""
    overloads = {route: route.overload for route in routes if route.overload}
    missing = {route for route, overload in overloads.items() if not has_overload(overload)}
    if not falls_back and (replaced := {route for route in overloads if not OPS[route.op].is_composite}):
        cause = f"torch {torch.__version__} cannot hand a call back to a kernel that was replaced (2.9 can)"
        return routes - missing - replaced, ("its ATen overrides other than attention and RMSNorm", cause)
    if missing:
        names = ", ".join(sorted(overloads[route] for route in missing))
        return routes - missing, (f"its overrides of {names}", f"torch {torch.__version__} has no such op")
    return routes, None
