"""Replays the model's call in `generate()`. The loop around it stays transformers' own.

Recording and fusing are paid for out of the time that replay has saved or is sure to save, so a short
generation loses nothing.
"""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.fusion import choices, layers, trial
from flag_gems.fusion.replay import faults, model_state, state, static_cache
from flag_gems.fusion.replay.pace import Pace
from flag_gems.fusion.replay.pool import Graph, Pool
from flag_gems.fusion.transformers import cache, generation
from flag_gems.runtime import policy, stats

_SLOTS = 128
_TOO_SHORT = "too few tokens so far to repay recording"


@dataclass(frozen=True)
class _Recording:
    pool: Pool
    graph: Graph
    cache: Any
    inputs: dict[str, Tensor]
    logits: Tensor
    output_class: type
    key: Any


class _Decoder:
    """What one model keeps from one generation to the next."""

    def __init__(self) -> None:
        self.pace, self.is_busy = Pace(), False
        self.credit = 0.0
        self.fuses = False
        self.release()
        state.holders.add(self)

    def release(self) -> None:
        self.recording: _Recording | None = None
        self.failure: str | None = None


_decoders: weakref.WeakKeyDictionary[nn.Module, _Decoder] = weakref.WeakKeyDictionary()


def install() -> None:
    generation.install(_sample)


def _sample(stock: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """In the place of the loop of greedy and sampled generation."""
    if not state.is_on or torch.compiler.is_compiling():
        return stock(model, *args, **kwargs)
    request = generation.Request(stock, model, args, kwargs)
    with state.lock:
        decoder = _decoders.get(model) or _decoders.setdefault(model, _Decoder())
        reason = "another generation of this model is under way" if decoder.is_busy else request.why_not()
        decoder.is_busy |= reason is None
    if reason:
        state.outcomes[_kind(model), reason] += 1
        return stock(model, *args, **kwargs)
    steps = _Generation(model, decoder, request)
    try:
        with generation.stepping_by(model, steps):
            results = stock(model, *args, **kwargs)
        if request.returns_cache:
            steps.leave_graph()
        return results
    finally:
        steps.end()
        decoder.is_busy = False


def _kind(model: nn.Module) -> str:
    return f"{type(model).__name__}.generate"


class _Generation:
    def __init__(self, model: nn.Module, decoder: _Decoder, request: generation.Request) -> None:
        self._model, self._decoder, self._request = model, decoder, request
        self._replaying: _Recording | None = None
        """While it is set, it has the keys and values that transformers' cache lacks."""
        self._dynamic = request.cache
        self._length = self._steps = 0
        self._refusal: str | None = None
        self._modules = list(model.modules()) if request.runs_scripts_code else []
        self._bindings: list[Any] = []

    def __call__(self, **inputs: Any) -> Any:
        if cache.find((), inputs) is not self._dynamic:  # A generation inside a logits processor, say.
            return self._model(**inputs)
        self._steps += 1
        with state.lock:
            if (recording := self._replaying) and self._may_go_on(recording):
                return self._replay(recording, inputs)
            self.leave_graph()
        ids = inputs.get("input_ids")
        self._refusal = self._refusal or generation.why_not_static(inputs, self._dynamic)
        if reason := self._refusal or self._decoder.failure or state.why_not_now():
            state.outcomes[_kind(self._model), reason] += 1
            return self._model(**inputs)
        assert ids is not None
        self._length = self._dynamic.get_seq_length()
        with state.lock:
            if not isinstance(found := self._start(inputs, ids), str):
                return found
        state.outcomes[_kind(self._model), found] += 1
        self._decoder.credit += policy.STEPS_RISKED_PER_EAGER_STEP
        return self._decoder.pace.run(self._size(ids), ids.device, lambda: self._model(**inputs))

    def _size(self, ids: Tensor) -> int:
        """Weights take about as long to read as the keys of some thousands of tokens."""
        return len(ids) * 2 ** (self._length + 1024).bit_length()

    def _may_go_on(self, recording: _Recording) -> bool:
        if state.why_not_now() or self._decoder.recording is not recording:
            return False
        if self._length >= recording.cache.capacity or self._should_fuse():
            return False
        return model_state.bindings(self._modules) == self._bindings

    def _should_fuse(self) -> bool:
        """Capturing the layers takes seconds."""
        decoder = self._decoder
        if decoder.fuses or not choices.selected:
            return False
        return (
            not choices.current_policy().auto
            or decoder.credit * decoder.pace.host_seconds >= policy.SECONDS_SAVED_BEFORE_FUSING
        )

    def _start(self, inputs: dict[str, Any], ids: Tensor) -> Any:
        """The step's output, or why it must be an eager one."""
        decoder, recording = self._decoder, self._decoder.recording
        sure = max(self._request.fewest_steps - self._steps, 0)
        left = self._request.most_steps - self._steps
        can_pay = (
            decoder.credit + sure * policy.STEPS_SAVED_BY_A_REPLAY >= policy.STEPS_TO_RECORD
            or not choices.current_policy().auto
        )
        why_not_record = decoder.pace.why_not(self._size(ids)) or (None if can_pay else _TOO_SHORT)
        is_large_enough = recording and self._length < recording.cache.capacity <= 4 * (self._length + _SLOTS)
        may_fit = (
            recording and is_large_enough and len(ids) == len(recording.logits) and not self._should_fuse()
        )
        if why_not_record and not (may_fit and self._steps == 1):
            return why_not_record
        if reason := model_state.why_not_skipped(self._model):
            self._refusal = reason
            return reason
        constants = {
            name: x for name, x in inputs.items() if not isinstance(x, Tensor) and x is not self._dynamic
        }
        key = model_state.fingerprint(self._model), constants
        if recording and may_fit and recording.key == key:
            self._load(recording.cache, recording.inputs, inputs)
            return self._replay(self._entered(recording), inputs)
        decoder.recording = recording = None
        capacity = math.ceil(min(self._length + left + 1, 1.5 * self._length + _SLOTS) / _SLOTS) * _SLOTS
        needed = capacity * static_cache.bytes_a_token(self._dynamic)
        self._refusal = state.why_not_record(ids.device, needed)
        return why_not_record or self._refusal or self._record(inputs, ids, capacity, constants)

    def _record(self, inputs: dict[str, Any], ids: Tensor, capacity: int, constants: dict[str, Any]) -> Any:
        """The step itself is an eager one, which the graph must match."""
        decoder, model = self._decoder, self._model
        if self._should_fuse():
            decoder.fuses, decoder.credit = True, 0.0
        decoder.credit -= policy.STEPS_TO_RECORD
        try:
            with torch.inference_mode(False), torch.no_grad():
                static = static_cache.static_cache(self._dynamic, capacity)
                buffers = {name: torch.empty_like(ids) for name in ("input_ids", "position_ids")}
                buffers["attention_mask"] = ids.new_empty((len(ids), capacity), dtype=torch.bool)
            self._load(static, buffers, inputs)
            self._copy_token(buffers, inputs)
        except torch.OutOfMemoryError as error:
            return faults.explain(_kind(model), error)
        generators = trial.Generators({ids.device})
        before = generators.states()
        wanted = model(**inputs)
        if generators.states() != before:
            self._refusal = "its model draws random numbers"
            return wanted
        arguments = constants | buffers | {name: static for name, x in inputs.items() if x is self._dynamic}

        def step() -> Tensor:
            casting = torch.is_autocast_enabled(ids.device.type)
            uncached = torch.autocast(
                ids.device.type, torch.get_autocast_dtype(ids.device.type), casting, False
            )
            # A trainer's wrapper has an autocast of its own, whose cached casts would go stale in a graph.
            torch.clear_autocast_cache()
            try:
                with uncached, state.decoding(decoder.fuses):
                    logits = model(**arguments).logits
            finally:
                torch.clear_autocast_cache()
            static.length += 1
            return logits

        try:
            if decoder.fuses and layers.before_layer:
                layers.before_layer(model, False)  # Layers that were unhooked as too small come back.
            with stats.uncounted():  # Kernels compile and plan, and layers are captured, outside a capture.
                step()
            static.length.fill_(self._length)
            pool = state.pool_for(id(decoder), ids.device)
            graph, logits = pool.record(step)
            with stats.uncounted():
                graph.replay()
            faults.require_same([logits], [wanted.logits])
        except Exception as error:
            decoder.failure = faults.explain(_kind(model), error)
        else:
            key = model_state.fingerprint(model), constants
            decoder.recording = _Recording(pool, graph, static, buffers, logits, type(wanted), key)
            self._entered(decoder.recording)
            self._length += 1
        return wanted

    def _entered(self, recording: _Recording) -> _Recording:
        self._replaying, self._bindings = recording, model_state.bindings(self._modules)
        return recording

    def _load(self, static: Any, buffers: dict[str, Tensor], inputs: dict[str, Any]) -> None:
        if recording := self._decoder.recording:
            recording.pool.recorder.wait_for_last_use()
        static.load(self._dynamic)
        buffers["attention_mask"].fill_(True)  # `generate` hides no token that it makes.
        if (mask := inputs.get("attention_mask")) is not None:
            buffers["attention_mask"][:, : mask.shape[1]] = mask

    def _copy_token(self, buffers: dict[str, Tensor], inputs: dict[str, Any]) -> None:
        buffers["input_ids"].copy_(inputs["input_ids"])
        positions = inputs.get("position_ids")
        buffers["position_ids"].fill_(self._length) if positions is None else buffers["position_ids"].copy_(
            positions
        )

    def _replay(self, recording: _Recording, inputs: dict[str, Any]) -> Any:
        self._copy_token(recording.inputs, inputs)
        recording.graph.replay()
        self._length += 1
        self._decoder.credit += policy.STEPS_SAVED_BY_A_REPLAY
        state.outcomes[_kind(self._model), state.REPLAYED] += 1
        return recording.output_class(logits=recording.logits.clone())

    def leave_graph(self) -> None:
        if self._replaying:
            self._replaying.cache.store(self._dynamic, self._length)
        self._replaying = None

    def end(self) -> None:
        if recording := self._decoder.recording:
            device, held = (
                recording.logits.device,
                sum(x.nbytes for x in (*recording.cache.keys, *recording.cache.values)),
            )
            if (
                state.recorder.free_share(device) - state.recorder.free_share(device, held)
                > policy.LARGEST_KEPT_CACHE_SHARE
            ):
                self._decoder.recording = None
