"""Decides, for each call of a captured layer, whether to replay it, record it or run it eagerly."""

import collections
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from flag_gems.fusion import checkpoints, choices, trial
from flag_gems.fusion.opaque import nodes as opaque
from flag_gems.fusion.replay import buckets, faults, passes, state
from flag_gems.fusion.replay.layer_call import LayerCall
from flag_gems.fusion.replay.pace import MEASURING, Pace
from flag_gems.fusion.replay.passes import Pass, Recording
from flag_gems.fusion.replay.pool import Pool
from flag_gems.fusion.transformers import cache
from flag_gems.runtime import policy

if TYPE_CHECKING:
    from flag_gems.fusion.captures import Captures, Fused
    from flag_gems.fusion.replay.layout import Layout

_MOST_KEPT, _MOST_REMEMBERED = 24, 256
_MOST_CALLS_HELD_UP = 8
"""Then the forward pass that is in the way has probably been left without a backward pass."""

_paces: "weakref.WeakKeyDictionary[Captures, dict[bool, Pace]]" = weakref.WeakKeyDictionary()


class LayerReplay:
    """The graphs of one layer. Layers of one structure share their pool, and what was timed of them."""

    def __init__(self, kind: str, captures: "Captures") -> None:
        self._kind, self._group = kind, id(captures)
        self._paces = _paces.setdefault(captures, collections.defaultdict(Pace))
        self._runs: dict[Fused, Callable[..., Any]] = {}
        self._recordings: dict[Hashable, Recording] = {}
        self.release()
        state.holders.add(self)

    def release(self) -> None:
        self._recordings.clear()
        self._seen: collections.Counter[Hashable] = collections.Counter()
        self._addresses: tuple[int, ...] = ()
        self._given_up: str | None = None
        self._calls = self._largest = self._recorded = self._replayed = self._recomputed = self._held_up = 0

    def run_for(self, fused: "Fused") -> Callable[..., Any]:
        """`fused.captured.run`, with this in the place of its graph."""
        if fused not in self._runs:
            self._runs[fused] = fused.captured.calling(functools.partial(_call, weakref.ref(self), fused))
        return self._runs[fused]

    def __call__(
        self,
        fused: "Fused",
        inputs: Sequence[Any],
        wrapped: "tuple[Callable[..., Any], Layout] | None" = None,
    ) -> Sequence[Any]:
        """`wrapped` stands for the graph and its layout, in every call of this `fused`."""
        graph, layout = wrapped or (fused.captured.graph, fused.layout)
        if state.thread.fuses_decoding is not None:  # The whole model is being recorded.
            return graph(*inputs)
        # A recomputation must save what its first pass saved.
        is_bound = (
            None if checkpoints.thread.repeating is None else bool(checkpoints.repeated((None, id(self))))
        )
        reason = layout.why_not or self._given_up or _why_not_saved() or state.why_not_now()
        if is_bound is False or (reason and not is_bound):
            return self._eagerly(reason, graph, *inputs)
        repeatable, held = opaque.for_replay(graph) if fused.children else (graph, ())
        call = LayerCall(repeatable, layout, inputs, held, choices.FP8 in fused.ops)
        updated, asked = call.cache_indices()
        cache.require_empty(updated, asked)
        is_differentiated = any(layout.have_gradients)
        keeps = is_differentiated and not checkpoints.thread.open
        with state.lock:
            found = reason or call.why_not() or self._replay(fused, call, keeps, bool(is_bound))
        if isinstance(found, str):
            if not is_bound:
                return self._eagerly(found, self._observed, call, functools.partial(graph, *inputs))
            waiting = Pass(call, self._after_backward)
            waiting.keep_inputs()
            found = passes.without_activations(call), waiting
        else:
            state.outcomes[self._kind, state.REPLAYED] += 1
        checkpoints.note((None, id(self)), is_differentiated)
        results = passes.attach(call, *found) if is_differentiated else found[0]
        own = len(results) - 2 * len(updated)
        for index, keys, values in zip(updated, results[own::2], results[own + 1 :: 2], strict=True):
            cache.current.cache.update(keys, values, index)
        return results[:own]

    def _eagerly(self, reason: str | None, function: Callable[..., Any], *args: Any) -> Any:
        if reason:
            state.outcomes[self._kind, reason] += 1
        checkpoints.note((None, id(self)), False)
        return function(*args)

    def _observed(self, call: LayerCall, run: Callable[[], Any]) -> Any:
        """An eager call shows whether the host bounds the layer, and whether it draws random numbers."""
        self._calls += 1
        layout = call.layout
        generators = trial.Generators({call.device} if layout.draws is None else set())
        before = generators.states()
        results = self._paces[any(layout.have_gradients)].run(call.size, call.device, run)
        if layout.draws is None:
            layout.draws = generators.states() != before
        return results

    def _replay(
        self, fused: "Fused", call: LayerCall, keeps: bool, is_due: bool
    ) -> tuple[list[Tensor], Pass | None] | str:
        """With `keeps`, the activations stay in the pool for a backward pass."""
        addresses, before = call.addresses(), self._addresses
        self._addresses, key = addresses, (fused, keeps, addresses, call.shapes())
        pool = state.existing_pool((self._group, keeps), call.device)
        recording = self._recordings.get(key)
        if recording and (
            recording.pool is not pool or recording.is_stale or (keeps and not recording.backward)
        ):
            recording = None
        if recording and not recording.pool.overwritten_by(recording.forward.graph):
            self._recordings[key] = self._recordings.pop(key)
            self._replayed, self._held_up = self._replayed + 1, 0
            state.small_layers.replays += 1
            recording.pool.settle()
            if waiting := Pass(call, self._after_backward) if keeps else None:
                waiting.wait_in(recording)
            return passes.replay_forward(recording, call), waiting
        if not (is_due or recording) and (reason := self._why_not_yet(call, key, addresses == before)):
            return reason
        if self._recorded >= policy.FIRST_RECORDINGS + self._replayed // policy.REPLAYS_PER_RECORDING:
            return "it has been recorded more often than its replays repay"
        return (
            (pool and self._why_held_up(pool))
            or state.why_not_record(call.device)
            or self._record(key, call, keeps)
        )

    def _why_not_yet(self, call: LayerCall, key: Hashable, stayed: bool) -> str | None:
        """Each layer of a model answers alike, so that they are all recorded in one step."""
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.clear()
        self._seen[key] += 1
        size = buckets.round_up(call.size, 0)
        is_largest, self._largest = size > self._largest, max(size, self._largest)
        if is_largest and state.has_pools() and not state.has_room(call.device):
            state.halt(state.NO_ROOM)
        reason = self._paces[any(call.layout.have_gradients)].why_not(call.size)
        if reason not in (None, MEASURING):
            return reason
        if reason or is_largest or call.layout.draws is None or self._calls < state.patience:
            return MEASURING
        if not stayed:
            return "its weights have moved"
        return None if call.padding.padded or self._seen[key] > 1 else "its shapes are new"

    def _why_held_up(self, pool: Pool) -> str | None:
        own = set(self._recordings.values())
        is_second = any(x.recording in own for x in pool.waiting())
        in_the_way = pool.waiting() if is_second else pool.overwritten_by(None)
        if not in_the_way:
            return None
        self._held_up += 1
        if self._held_up > _MOST_CALLS_HELD_UP:
            for waiting in pool.waiting():
                waiting.leave_pool()
        if is_second:
            return "its last forward pass awaits its backward pass"
        for waiting in in_the_way:  # The next step records them again, and this layer with them.
            waiting.record_again()
        return "the layers before it were recorded without it"

    def _record(self, key: Hashable, call: LayerCall, keeps: bool) -> tuple[list[Tensor], Pass | None] | str:
        self._recorded += 1
        waiting = Pass(call, self._after_backward) if keeps else None
        try:
            pool = state.pool_for((self._group, keeps), call.device)
            recording, results = passes.record_forward(pool, call, waiting)
        except Exception as error:
            return self._give_up(error)
        self._recordings.pop(key, None)
        self._recordings[key] = recording
        if len(self._recordings) > _MOST_KEPT:
            del self._recordings[next(iter(self._recordings))]
        return results, waiting

    def _after_backward(self, outcome: str | Exception | None) -> None:
        if isinstance(outcome, Exception):
            self._give_up(outcome)
        elif outcome:
            state.outcomes[self._kind, outcome] += 1
            self._recomputed += 1
            if (
                self._recomputed
                >= policy.FIRST_RECOMPUTATIONS + self._replayed // policy.REPLAYS_PER_RECORDING
            ):
                self._recordings.clear()
                self._given_up = outcome

    def _give_up(self, error: Exception) -> str:
        self._recordings.clear()
        self._given_up = faults.explain(self._kind, error)
        return self._given_up


def _call(replay: "weakref.ref[LayerReplay]", fused: "Fused", *inputs: Any) -> Any:
    return replay()(fused, inputs)  # type: ignore[misc]


def _why_not_saved() -> str | None:
    if torch.is_grad_enabled() and checkpoints.has_other_hooks():
        return "its activations go through the script's saved-tensor hooks"
    return None
