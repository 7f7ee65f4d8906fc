"""Brings the process from one set of patches to another, touching only what differs."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import torch
import torch.compiler.config

import flag_gems
from flag_gems.backends import active_backend
from flag_gems.dispatch import between_steps, overrides, recomputation, recording, unregistering
from flag_gems.dispatch.aten import Override
from flag_gems.dispatch.cpp import layer
from flag_gems.dispatch.recording import Recording
from flag_gems.dispatch.selection import Route
from flag_gems.fusion import discovery
from flag_gems.runtime import calls, policy
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.tuning import Evidence

_OUR_TAG = re.compile("<flag_gems [^>]*>")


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
    replay: bool = False
    unpad: bool | None = None
    precision: str | None = None
    after_step: Callable[[], None] | None = None


current = PatchSet()
_lent: set[Override] = set()


def in_aten(patches: PatchSet) -> frozenset[Route]:
    backend = active_backend()
    is_guarded = not (backend.interpreted or patches.cpp)
    return overrides.in_aten(patches.routes, backend.dispatch_key if is_guarded else None)


def apply(wanted: PatchSet, may_keep_idle: bool = False) -> None:
    """Each change is noted before it is made, so after an interrupt at any point the next call finishes."""
    global current
    current, calls.settings = wanted, wanted.settings

    own = in_aten(wanted) if wanted.lent is None else frozenset()
    keeps_idle = may_keep_idle and not wanted.routes
    if wanted.cpp:
        layer.activate(wanted.settings)
    else:
        layer.deactivate(keeps_idle)
    if keeps_idle:
        overrides.keep_idle()
    else:
        overrides.serve(own, wanted.cpp)
    lent = set((wanted.lent or {}).values())
    _lent.update(lent)
    for each in _lent:
        each.active = each in lent
    _lent.intersection_update(lent)

    discovery.select(
        _model_ops(wanted.routes, wanted.precision), wanted.fused_loss, wanted.replay, wanted.unpad
    )
    recomputation.watch(_as_it_is_now if wanted.routes else None)
    unregisters = own and policy.needs_evidence(wanted.settings, active_backend()) and not wanted.after_step
    watch = unregistering.start(wanted.settings.patched if unregisters else frozenset())
    between_steps.call_after_steps(watch.after_step if watch else wanted.after_step)
    recording.record_to(wanted.recording)
    config, tag = (
        torch.compiler.config,
        _compile_tag(wanted.routes, wanted.settings.auto, wanted.settings.weighs_speed),
    )
    config.cache_key_tag = _OUR_TAG.sub("", config.cache_key_tag) + tag


@functools.lru_cache(maxsize=64)
def _model_ops(routes: frozenset[Route], precision: str | None) -> frozenset[str]:
    return frozenset([*(route.op for route in routes if not route.overload), *filter(None, [precision])])


@functools.lru_cache(maxsize=64)
def _compile_tag(routes: frozenset[Route], auto: bool, weighs_speed: bool) -> str:
    """torch.compile's disk cache cannot see what is patched, so this joins its key."""
    names = ",".join(sorted(route.overload or route.op for route in routes))
    digest = hashlib.sha256(names.encode()).hexdigest()
    return f"<flag_gems {flag_gems.__version__} {auto} {weighs_speed} {digest}>" if names else ""


def _as_it_is_now(stock: bool) -> Callable[[], AbstractContextManager[None]]:
    """What returns for a while to the present patches and verdicts, or to none."""
    unregistering.restore()  # A checkpoint's two passes must meet the same layers.
    return functools.partial(_as_it_was, PatchSet() if stock else current, current_engine().evidence)


@contextlib.contextmanager
def _as_it_was(patches: PatchSet, evidence: Evidence) -> Iterator[None]:
    engine = current_engine()
    unregistering.restore()
    with contextlib.ExitStack() as stack:
        if patches is not current or evidence is not engine.evidence:
            stack.enter_context(overrides.lock)
            stack.callback(apply, current)
            apply(replace(patches, recording=current.recording, after_step=current.after_step))
        if evidence is not engine.evidence:
            stack.callback(engine.adopt, engine.evidence)
            engine.adopt(evidence)
        yield
