"""Brings the process from one set of patches to another, touching only what differs."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.compiler.config

import flag_gems
from flag_gems.backends import active_backend
from flag_gems.dispatch import between_steps, device_numbers, sparse
from flag_gems.dispatch.aten import NumberGuard, Override
from flag_gems.dispatch.cpp import layer
from flag_gems.dispatch.recording import Recording
from flag_gems.dispatch.selection import Route
from flag_gems.integrations import transformers_patches
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import calls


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
_overrides: dict[Route, Override | layer.NativeOverride] = {}


def in_aten(routes: frozenset[Route], from_python: bool = True) -> frozenset[Route]:
    """The overloads among `routes`, and with no op those that Python kernels need guarded."""
    overloads = frozenset(route for route in routes if route.overload)
    backend = active_backend()
    # Only light ops are handed a wrapped number.
    if not from_python or backend.interpreted or all(OPS[route.op].heavy for route in overloads):
        return overloads
    unguarded = set(device_numbers.OVERLOADS) - {route.overload for route in overloads}
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    return overloads | {Route("", x) for x in unguarded if has_kernel(f"aten::{x}", backend.dispatch_key)}


def override(route: Route, library: torch.library.Library | None = None) -> Override:
    if not route.op:
        return NumberGuard(None, route.overload or "", active_backend().dispatch_key, library)
    op, overload = OPS[route.op], route.overload or ""
    if route.is_sparse:
        return sparse.SparseOverride(op, overload, sparse.sparse_key(), library)
    return Override(op, overload, active_backend().dispatch_key, library)


def release_own_overrides(keep: frozenset[Route] = frozenset()) -> None:
    for route in _overrides.keys() - keep:
        _overrides.pop(route).remove()


def apply(wanted: PatchSet) -> None:
    global current
    previous, current = current, wanted
    calls.settings = wanted.settings

    own = in_aten(wanted.routes, from_python=not wanted.cpp) if wanted.lent is None else frozenset()
    release_own_overrides(keep=own if wanted.cpp == previous.cpp else frozenset())
    if wanted.cpp:
        layer.activate(wanted.settings)
    else:
        layer.deactivate()
    for route in own - _overrides.keys():
        native = (
            None if route.is_sparse or not wanted.cpp else layer.override(OPS[route.op], route.overload or "")
        )
        _overrides[route] = native or override(route)
    for patch_set, active in ((previous, False), (wanted, True)):
        for lent in (patch_set.lent or {}).values():
            lent.active = active
    transformers_patches.select(
        [route.op for route in wanted.routes if not route.overload], wanted.fused_loss
    )

    between_steps.call_after_steps(wanted.after_step)
    if previous.recording:
        previous.recording.stop()
    if wanted.recording:
        wanted.recording.start()
    config = torch.compiler.config
    config.cache_key_tag = config.cache_key_tag.replace(previous.compile_tag, "") + wanted.compile_tag
