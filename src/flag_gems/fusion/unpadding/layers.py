"""One call of a layer on the packed row.

Its graph is captured and guarded at the padded shape, with the batch and the length as symbols. Once it is
proved to keep tokens apart, that same graph runs on (1, length, ...).
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from flag_gems.fusion import account, checkpoints, payoff, trial
from flag_gems.fusion.captures import Captures, Fused, Unseen
from flag_gems.fusion.layers import Layer
from flag_gems.fusion.opaque.children import Child
from flag_gems.fusion.opaque.nodes import Unexpected
from flag_gems.fusion.replay import state as replay
from flag_gems.fusion.transformers import cache
from flag_gems.fusion.transformers.masks import MaskRule
from flag_gems.fusion.unpadding import recorders, state
from flag_gems.fusion.unpadding.batch import Batch
from flag_gems.fusion.unpadding.packing import Packing
from flag_gems.fusion.unpadding.padded import (
    Padded,
    Slot,
    as_padded,
    is_unread,
    map_tensors,
    tensors_in,
    with_zeros,
)
from flag_gems.fusion.unpadding.tape import Lookup
from flag_gems.ops.linear import dropout
from flag_gems.ops.linear.bitsandbytes import FourBit
from flag_gems.runtime import calls, stats
from flag_gems.runtime.torch_adapter import uses_tf32
from flag_gems.runtime.tracing import will_be_recomputed

Graph = Callable[[Sequence[Any]], Any]
_MOST_ATTEMPTS = 4


def run(layer: Layer, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    """In place of `layer`'s own call. A reentrant checkpoint's recomputation has no model call."""
    call, x = state.thread.call, payoff.input_of(args, kwargs)
    if x is None or checkpoints.thread.repeating is not None:
        return layer(original, module, args, kwargs)
    known = call.rules if call else state.batches
    masks = [y for y in (*args, *kwargs.values()) if isinstance(y, Tensor) and y is not x and y in known]
    if not (masks or is_unread(x)):
        return layer(original, module, args, kwargs)
    if call is None:
        batch = state.batches[masks[0]] if masks else Batch(x.rows.packing)  # type: ignore[attr-defined]
    else:
        batch = call.batch or layer.announce(module, x) or call.pack(x)
    reason = batch if isinstance(batch, str) else None
    if reason is None:
        found = _packed_layer_of(layer, module).attempt(batch, call, x, original, module, args, kwargs)
        if not isinstance(found, str):
            return found.results
        reason = f"its {type(module).__name__} {found}"
    if call is None:
        return layer(original, module, *map_tensors(with_zeros, (args, kwargs), Padded))
    if not masks:  # Such as the last norm. Each of its calls is judged by itself.
        outer, call.why_own_code = call.why_own_code, call.why_own_code or reason
        results, call.why_own_code = original(module, *args, **kwargs), outer
        return results
    call.refuse(reason)
    return layer(original, module, args, kwargs)


class _Done(NamedTuple):
    results: Any


class _Computed(NamedTuple):
    results: Any
    router_logits: list[Tensor]
    cached: cache.Deferred

    def tensors(self) -> list[Tensor]:
        return [*tensors_in(self.results), *self.router_logits, *self.cached.tensors]


class _Choice(NamedTuple):
    """All that a recomputation or the padded pass needs to repeat a call."""

    fused: Fused
    records_routers: bool


class PackedLayer(Layer):
    """It stands beside a module's ordinary `Layer`. Its graphs serve any batch and length."""

    def attempt(self, batch: Batch, call: Any, x: Tensor, *given: Any) -> _Done | str:
        """Or why not. `given` are the layer's `forward`, its module, and the call's `args` and `kwargs`."""
        original, module, args, kwargs = given
        if x.ndim != 3 or x.shape[:2] != batch.packing.kept.shape or not x.is_contiguous():
            return "is not given its tokens as (batch, length, width)"
        if any(y.is_read or y.ndim < 3 for y in tensors_in((args, kwargs), Padded)):
            return "is given a tensor that we cannot pack"
        records_routers = bool(call and call.records_routers)
        with self._lifted(records_routers) as routers:
            fused = self._proved_graph(batch, bool(routers), *given)
            if isinstance(fused, str):
                return fused
            if call:
                call.begin(batch)
            choice = _Choice(fused, records_routers)
            if checkpoints.thread.open:
                checkpoints.note((self._swap, id(module)), functools.partial(self._again, choice, batch))
            generator = call.tape.generator_state() if call and call.tape and fused.tokens.draws else None
            try:
                computed, weights = self._packed(fused, batch, routers, True, *given)
            except Unexpected as surprise:
                self.captures.drop(fused)
                return f"was stopped: {surprise}"
        account.record(module, fused.sites)
        real, step = cache.find(args, kwargs), None
        if call and call.tape:
            repeat = functools.partial(
                self._padded, choice, batch.packing, weights, will_be_recomputed(), original, module
            )
            step = call.tape.add(
                repeat, _for_the_tape((args, kwargs), batch, real), weights.values(), generator
            )
        return _Done(_returned(computed, routers, batch.packing, call, step, real))

    def _lifted(self, records_routers: bool) -> contextlib.AbstractContextManager[list[recorders.Router]]:
        return recorders.lifted(map(weakref.ref.__call__, self._parts), records_routers)

    def _proved_graph(self, batch: Batch, has_routers: bool, *given: Any) -> Fused | str:
        placeholders = batch.placeholders(given[2:])
        if reason := self._why_not(payoff.input_of(*placeholders)):
            return f"is not captured: {reason}"
        for _ in range(_MOST_ATTEMPTS):
            found = self._graph(*given[:2], *placeholders)
            if isinstance(found, str):
                return f"is not captured: {found}"
            if reason := next(filter(None, map(_why_not_child, found.children)), None):
                return reason
            if isinstance(found, Fused):
                if found.captured.changes_objects and not has_routers:
                    return "changes an object"
                if found.tokens.why_padded or found.is_tried:
                    return found.tokens.why_padded or found
            self._try(found, batch, *given)
        return "changes from call to call"

    def _try(
        self, found: Fused | Unseen, batch: Batch, original: Any, module: nn.Module, *given: Any
    ) -> None:
        """A graph's first call: the layer's own code, the graph and the packed graph must agree."""
        device, real = batch.packing.kept.device, cache.find(*given)
        generators = trial.Generators({device})
        before = generators.states()
        with _unseen(), generators.rewound_to(before), trial.comparing():
            scratch = map_tensors(cache.copy_of, given, type(real))
            padded = original, module, *batch.padded(scratch)
            if isinstance(found, Unseen):
                self._learning_call(found, padded)
                return
            wanted = tensors_in(self._first_call(found, device, padded))
            if found.fault or not found.is_tried:
                return
            generators.rewind(before)
            fault = self._difference(found, batch, wanted, original, module, *given)
        if fault:
            found.fault = f"on the packed row {fault}"
            calls.turn_off(f"the skipping of padding in {type(module).__name__}", found.fault)

    def _difference(self, fused: Fused, batch: Batch, padded: Sequence[Tensor], *given: Any) -> str | None:
        try:
            packed = tensors_in(self._packed(fused, batch, [], False, *given)[0].results)
        except (calls.FallbackError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return f"it raised {type(error).__name__}: {error}"
        with calls.suspended():
            got = [batch.packing.clear_fillers(x.detach().clone()) for x in packed]
            wanted = [batch.packing.clear_fillers(batch.packing.gather(x.detach())) for x in padded]
            return trial.difference(got, wanted, fused.traits.has_half_floats or uses_tf32(), True)

    def _run(self, choice: Fused | trial.Run | None, call: tuple[Any, ...]) -> Any:
        """Only a first call comes here, and it is never replayed."""
        return self._through(choice, None, *call) if isinstance(choice, Fused) else super()._run(choice, call)

    def _through(self, fused: Fused, graph: Callable[..., Any] | None, *given: Any) -> Any:
        run: Any = functools.partial(self._run_with_children, fused) if fused.children else fused.run
        return run(*given, graph and fused.captured.calling(graph))

    def _computed(
        self, fused: Fused, graph: Graph, routers: Sequence[recorders.Router], *given: Any
    ) -> _Computed:
        cached = cache.Deferred()

        def deferring(*inputs: Any) -> Any:
            with cache.using(cached):
                return graph(inputs)

        results = self._through(fused, deferring, *given)
        return _Computed(results, [router.take_logits() for router in routers], cached)

    def _packed(
        self, fused: Fused, batch: Batch, routers: Sequence[recorders.Router], may_replay: bool, *given: Any
    ) -> tuple[_Computed, dict[int, Tensor]]:
        """With the weights that the graph read, by their places among its inputs."""
        packing, weights = batch.packing, dict[int, Tensor]()
        arguments = batch.packed(given[2:], payoff.input_of(*given[2:]))
        own = set(map(id, tensors_in(arguments)))

        def graph(inputs: Sequence[Any]) -> Any:
            weights.update((i, x) for i, x in enumerate(inputs) if isinstance(x, Tensor) and id(x) not in own)
            replays = replay.is_on and may_replay
            if not fused.tokens.draws:
                return self._replay(fused, inputs) if replays else fused.captured.graph(*inputs)
            drawing, inputs = _drawing_form(fused, len(inputs)), (*inputs, packing.rows, packing.kept.numel())
            return self._replay(fused, inputs, drawing) if replays else drawing[0](*inputs)

        return self._computed(fused, graph, routers, *given[:2], *arguments), weights

    def _again(self, choice: _Choice, batch: Batch, *given: Any) -> Any:
        """A checkpoint's recomputation."""
        with self._lifted(choice.records_routers) as routers:
            computed, _ = self._packed(choice.fused, batch, routers, True, *given)
        return map_tensors(lambda x: as_padded(x, batch.packing), computed.results)

    def _padded(
        self,
        choice: _Choice,
        packing: Packing,
        weights: dict[int, Tensor],
        is_reentrant: bool,
        original: Any,
        module: nn.Module,
        arguments: Any,
        lookup: Lookup,
    ) -> list[Tensor]:
        """A step of the padded pass."""
        arguments = map_tensors(Tensor.contiguous, arguments)
        arguments = map_tensors(lambda x: packing.padded_mask(*x), arguments, _Mask)
        fused = choice.fused
        with self._lifted(choice.records_routers) as routers:
            if is_reentrant and torch.is_grad_enabled():  # That graph was captured without gradients.
                fused, weights = (
                    self._graph_with_gradients(packing, bool(routers), original, module, *arguments),
                    {},
                )

            def graph(inputs: Sequence[Any]) -> Any:
                read = (weights.get(place, x) for place, x in enumerate(inputs))
                return fused.captured.graph(*(lookup(x) if isinstance(x, Tensor) else x for x in read))

            return self._computed(fused, graph, routers, original, module, *arguments).tensors()

    def _graph_with_gradients(self, packing: Packing, has_routers: bool, *given: Any) -> Fused:
        batch = Batch.of_padded_masks(packing, tensors_in(given[2:]))
        if isinstance(fused := self._proved_graph(batch, has_routers, *given), str):
            raise RuntimeError(
                f"flag_gems has no gradient at skipped padding, as {self._kind} {fused}; pass unpad=False"
            )
        return fused


_drawing_forms: weakref.WeakKeyDictionary[Fused, Any] = weakref.WeakKeyDictionary()


def _drawing_form(fused: Fused, count: int) -> Any:
    """A graph with dropout, and its layout. After its `count` inputs come those of `drawing_for`."""
    graph, layout = fused.captured.graph, fused.layout

    def drawing(*inputs: Any) -> Any:
        with dropout.drawing_for(*inputs[count:]):
            return graph(*inputs[:count])

    if fused not in _drawing_forms:
        longer = replace(
            layout, copied=[*layout.copied, count], numbers=[*layout.numbers, count + 1], lengths=None
        )
        _drawing_forms[fused] = drawing, longer
    return _drawing_forms[fused]


class _Mask(NamedTuple):
    """Stands for a mask on the tape."""

    rule: MaskRule
    dtype: torch.dtype


def _for_the_tape(arguments: Any, batch: Batch, real: Any) -> Any:
    """Without the cache, which will hold the tape, and without the masks, which the script may change."""
    arguments = map_tensors(lambda x: _Mask(rule, x.dtype) if (rule := batch.rule_of(x)) else x, arguments)
    return map_tensors(lambda _: None, arguments, type(real))


def _returned(
    computed: _Computed,
    routers: Sequence[recorders.Router],
    packing: Packing,
    call: Any,
    step: int | None,
    real: Any,
) -> Any:
    """The layer's results at the padded shape. The cache and the recorded outputs get theirs."""
    slots = (None if step is None else Slot(step, place) for place in range(2**31))

    def padded(x: Tensor) -> Tensor:
        return as_padded(x, packing, call, next(slots))

    results = map_tensors(padded, computed.results)
    for router, logits in zip(routers, computed.router_logits, strict=True):
        router.record(padded(logits))
    tensors = computed.cached.tensors
    for index, keys, values in zip(computed.cached.indices, tensors[::2], tensors[1::2], strict=True):
        call.update_cache(real, index, (keys, values), (next(slots), next(slots)))
    return results


def _why_not_child(child: Child) -> str | None:
    if child.format is FourBit:
        return None
    if child.format:  # LLM.int8 picks its outlier columns by all rows.
        return f"has {child.name}, whose INT8 matmul depends on every token"
    return f"calls its {child.name} as it is, since that {child.reason}"


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """By a checkpoint or a count."""
    thread = checkpoints.thread
    before, thread.open, thread.repeating = (thread.open, thread.repeating), [], None
    try:
        with stats.uncounted(), saved_tensors_hooks(lambda x: None, lambda x: x):
            yield
    finally:
        thread.open, thread.repeating = before


_packed_layers: weakref.WeakKeyDictionary[Layer, PackedLayer] = weakref.WeakKeyDictionary()
_captures: weakref.WeakKeyDictionary[Captures, Captures] = weakref.WeakKeyDictionary()


def _packed_layer_of(layer: Layer, module: nn.Module) -> PackedLayer:
    if (found := _packed_layers.get(layer)) is None:
        captures = _captures.setdefault(layer.captures, Captures())
        captures.admit_model()
        found = _packed_layers[layer] = PackedLayer(module, layer._swap, captures, _nothing, _nothing)
    return found


def _nothing(module: nn.Module) -> None:
    """The ordinary `Layer` looks after the module's children."""
