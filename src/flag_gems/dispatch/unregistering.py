"""Falling back costs up to three native calls, so an op that keeps falling back is unregistered."""

from torch import nn

from flag_gems.backends import active_backend, device_module, device_target
from flag_gems.dispatch import between_steps, overrides
from flag_gems.fusion import discovery, layers, payoff
from flag_gems.fusion.replay import state as replay
from flag_gems.ops.catalog import OPS
from flag_gems.runtime import policy, shape_recorder
from flag_gems.runtime.engine import current_engine
from flag_gems.runtime.stats import OpStats, stats
from flag_gems.runtime.threads import other_threads_use_torch


class Watch:
    """Over the ops that one enabling call patched. It lasts until the patches or the verdicts change."""

    def __init__(self, names: frozenset[str]) -> None:
        self._names = names
        self._steps = self._small_layers = 0
        self._for_good = self._while_small = frozenset[str]()
        self._ran: set[int] = set()
        """The ids of the small layers of this pass. The next pass begins when one runs again."""
        self._passes = 0
        self._is_training = self._has_tried = False
        self._before: dict[str, OpStats] = {}

    @property
    def unregistered(self) -> frozenset[str]:
        return self._for_good | self._while_small

    def after_step(self) -> None:
        self._steps += 1
        if self._has_tried and (not self._is_training or replay.small_layers.are_due()):
            self.restore()
        if self._steps == policy.STEPS_BEFORE_UNREGISTERING:
            self._unregister(is_small=False)

    def before_layer(self, layer: nn.Module, is_small: bool) -> None:
        if not is_small or self._passes > policy.CALLS_BEFORE_REHOOKING:
            self.restore()
            return
        self._small_layers += 1
        if id(layer) in self._ran:
            self._ran.clear()
            self._passes += 1
            self._is_training = not payoff.is_inference()
            if self._passes == 1:
                self._before = stats()
            elif self._small_layers >= policy.SMALL_LAYERS_BEFORE_UNREGISTERING and not self._has_tried:
                self._has_tried = True
                self._unregister(is_small=True)
        self._ran.add(id(layer))

    def restore(self) -> None:
        self._small_layers = self._passes = 0
        self._is_training = self._has_tried = False
        self._ran.clear()
        discovery.rehook_layers()
        if self._while_small:
            with overrides.lock:
                self._while_small = frozenset()
                overrides.restore(staying=self._for_good)

    def _unregister(self, is_small: bool) -> None:
        if shape_recorder.is_on() or not _is_safe():
            return
        backend, engine, seen = active_backend(), current_engine(), stats()
        target = device_target(backend, device_module(backend).current_device())
        passed_on = [OPS[name] for name in self._names if seen[name].native]
        hopeless = {x.name for x in passed_on if policy.rests_on_shipped_table(x, target, engine.evidence)}
        with overrides.lock:
            self._for_good |= hopeless - engine.taken
            if is_small:
                idle = (x.name for x in passed_on if seen[x.name].triton == self._before[x.name].triton)
                self._while_small |= frozenset(idle)
                discovery.unhook_layers()
            overrides.withdraw(overrides.of_ops(self.unregistered))


def _is_safe() -> bool:
    return not (between_steps.obstacle() or other_threads_use_torch())


watch: Watch | None = None


def start(names: frozenset[str]) -> Watch | None:
    global watch
    watch = Watch(names) if names else None
    layers.before_layer = watch.before_layer if watch else None
    return watch


def restore() -> None:
    if watch:
        watch.restore()
