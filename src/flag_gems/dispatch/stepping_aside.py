"""Falling back costs up to four native calls, so an op that can only fall back steps aside."""

import sys
import threading
import traceback
from collections.abc import Iterable

from flag_gems.backends import active_backend, device_module, device_target
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import policy, shape_recorder
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.stats import stats

STEPS_SEEN_FIRST, SMALL_LAYERS_SEEN_FIRST = 2, 64
"""So that the tuner and the report know the script's calls."""


def idle_ops(names: Iterable[str]) -> frozenset[str]:
    """Those that have passed calls on, and that no table or rule would give us."""
    if shape_recorder.is_on():
        return frozenset()
    backend, evidence, seen = active_backend(), current_engine().evidence, stats()
    target = device_target(backend, device_module(backend).current_device())
    ops = (OPS[name] for name in names)
    return frozenset(
        x.name for x in ops if seen[x.name].native and policy.is_plainly_unmeasured(x, target, evidence)
    )


def other_threads_use_torch() -> bool:
    """The dispatcher's table must not change under a call."""
    stacks = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    homes = (frame.f_globals.get("__name__", "") for top in stacks for frame, _ in traceback.walk_stack(top))
    return any(home.startswith(("torch.nn", "torch.autograd", "torch.optim", "flag_gems")) for home in homes)
