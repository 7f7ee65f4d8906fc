"""Brings the process from one set of patches to another, touching only what differs."""

import contextlib
import functools
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import torch
import torch.compiler.config

import flag_gems
from flag_gems.backends import active_backend
from flag_gems.dispatch import between_steps, numbers, recomputation, recording
from flag_gems.dispatch.aten import NumberGuard, Override
from flag_gems.dispatch.cpp import layer
from flag_gems.dispatch.recording import Recording
from flag_gems.dispatch.selection import Route
from flag_gems.fusion import discovery, layers
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import calls
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.tuning import Evidence


@dataclass(frozen=True)
class PatchSet:
    """What one enabling call asked for. The default is nothing."""

    routes: frozenset[Route] = frozenset()
    settings: calls.Settings = field(default_factory=calls.Settings)
    recording: Recording | None = None
    lent: dict[Route, Override] | None = None
    """The overrides, if they were registered into the caller's `lib`."""
    cpp: bool = False
    """Whether the C++ layer dispatches."""
    fused_loss: bool | None = None
    after_step: Callable[[], None] | None = None

    @property
    def compile_tag(self) -> str:
        """torch.compile's disk cache cannot see what is patched, so this joins its key."""
        names = sorted(route.overload or route.op for route in self.routes)
        policy = f"{self.settings.auto} {self.settings.routed}"
        return f"<flag_gems {flag_gems.__version__} {policy} {','.join(names)}>" if names else ""


current = PatchSet()
lock = threading.RLock()
"""Held by whoever calls `apply`."""
_overrides: dict[tuple[Route, bool], Override | layer.NativeOverride] = {}
"""By route, and by whether it was made for the C++ layer."""
_lent: set[Override] = set()
aside: frozenset[str] = frozenset()
"""Ops that are enabled, but not registered until the patches or the verdicts change."""


def in_aten(routes: frozenset[Route], from_python: bool = True) -> frozenset[Route]:
    """The overloads among `routes`, and with no op those that Python kernels need guarded."""
    overloads = frozenset(route for route in routes if route.overload)
    backend = active_backend()
    # Only light ops are handed a wrapped number.
    if not from_python or backend.interpreted or all(OPS[route.op].heavy for route in overloads):
        return overloads
    unguarded = set(numbers.OVERLOADS) - {route.overload for route in overloads}
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    return overloads | {Route("", x) for x in unguarded if has_kernel(f"aten::{x}", backend.dispatch_key)}


def override(route: Route, library: torch.library.Library | None = None) -> Override:
    if not route.op:
        return NumberGuard(None, route.overload or "", active_backend().dispatch_key, library)
    op, overload = OPS[route.op], route.overload or ""
    return Override(op, overload, active_backend().dispatch_key, library)


def release_own_overrides(keep: frozenset[Route] = frozenset(), cpp: bool = False) -> None:
    for key, installed in list(_overrides.items()):
        if not (key[0] in keep and key[1] == cpp and installed.active):
            installed.active = False
            installed.remove()
            del _overrides[key]


def apply(wanted: PatchSet) -> None:
    """Each change is noted before it is made, so after an interrupt at any point the next call finishes."""
    global current, aside
    current, calls.settings, aside = wanted, wanted.settings, frozenset()

    own = in_aten(wanted.routes, from_python=not wanted.cpp) if wanted.lent is None else frozenset()
    release_own_overrides(own, wanted.cpp)
    if wanted.cpp:
        layer.activate(wanted.settings)
    else:
        layer.deactivate()
    for route in own - {route for route, _ in _overrides}:
        in_cpp = wanted.cpp and layer.override(OPS[route.op], route.overload or "")
        new = _overrides[route, wanted.cpp] = in_cpp or override(route)
        new.register()
        new.active = True
    lent = set((wanted.lent or {}).values())
    _lent.update(lent)
    for each in _lent:
        each.active = each in lent
    _lent.intersection_update(lent)

    model_ops = [route.op for route in wanted.routes if not route.overload]
    discovery.select(model_ops, wanted.fused_loss)
    recomputation.watch(_as_it_is_now if wanted.routes else None)
    after_step, layers.on_small_inference = wanted.after_step, None
    if own and wanted.settings.routed and active_backend().needs_evidence and not after_step:
        after_step = _stepping_aside_after(between_steps.STEPS_SEEN_FIRST)
        layers.on_small_inference = _stepping_aside_after(between_steps.SMALL_LAYERS_SEEN_FIRST)
    between_steps.call_after_steps(after_step)
    recording.record_to(wanted.recording)
    config = torch.compiler.config
    config.cache_key_tag = re.sub("<flag_gems [^>]*>", "", config.cache_key_tag) + wanted.compile_tag


def _stepping_aside_after(count: int) -> Callable[[], None]:
    seen = itertools.count(1)

    def step_aside() -> None:
        global aside
        if next(seen) != count or between_steps.obstacle() or between_steps.other_threads_use_torch():
            return
        with lock:
            aside = between_steps.idle_ops(current.settings.patched)
            staying = frozenset(route for route, _ in _overrides if route.op not in aside)
            release_own_overrides(staying, current.cpp)

    return step_aside


def _as_it_is_now(stock: bool) -> Callable[[], AbstractContextManager[None]]:
    """What returns for a while to the present patches and verdicts, or to none."""
    return functools.partial(_as_it_was, PatchSet() if stock else current, current_engine().evidence)


@contextlib.contextmanager
def _as_it_was(patches: PatchSet, evidence: Evidence) -> Iterator[None]:
    engine = current_engine()
    with contextlib.ExitStack() as stack:
        if patches is not current or evidence is not engine.evidence:
            stack.enter_context(lock)
            stack.callback(apply, current)
            apply(replace(patches, recording=current.recording, after_step=current.after_step))
        if evidence is not engine.evidence:
            stack.callback(engine.adopt, engine.evidence)
            engine.adopt(evidence)
        yield
