"""A layer's forward and backward passes as graphs, and their place in autograd.

Inputs are copied into the pool and results out of it, so nothing that a script holds is ever overwritten.
A backward pass that cannot be replayed runs the layer again, eagerly, from the copies of its inputs.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from flag_gems.fusion import checkpoints, effects, trial
from flag_gems.fusion.replay import state
from flag_gems.fusion.replay.faults import Differs, require_same
from flag_gems.fusion.replay.layer_call import LayerCall
from flag_gems.fusion.replay.padding import Groups, small_groups
from flag_gems.fusion.replay.pool import Graph, Pool
from flag_gems.fusion.replay.recorder import unowned
from flag_gems.runtime import stats, torch_adapter
from flag_gems.runtime.tracing import direct_apply, obstacle

Gradients = Sequence[Tensor | None]


@dataclass(frozen=True)
class Buffered:
    """A graph with the memory that it reads and writes, which it does not own."""

    graph: Graph
    inputs: Sequence[Tensor]
    results: Sequence[Tensor | None]
    groups: Groups = ()
    """The small ones among the results."""


@dataclass(eq=False)
class Recording:
    pool: Pool
    forward: Buffered
    saved: Sequence[int] = ()
    """The parameters and buffers that the backward pass reads, by their places among those."""
    backward: Buffered | None = None
    recorded_for: Any = None
    """Which results had gradients when the backward pass was recorded, and where the parameters were."""
    is_stale: bool = False


class Pass:
    """A forward pass that awaits its backward pass."""

    def __init__(self, call: LayerCall, on_backward: Callable[[str | Exception | None], None]) -> None:
        self._call, self._on_backward = call, on_backward
        self._generators = trial.Generators({call.device} if call.layout.draws else set())
        self._draws_from = self._generators.states()
        self._versions = self._present_versions()
        self._histories = [_history_of(x) for x in call.tensors if x.requires_grad]
        self._inputs: list[Tensor] | None = None
        self._unrecorded: tuple[list[Any], list[Tensor], list[Tensor]] | None = None
        """The recorded forward pass's autograd graph, leaves and inputs, which own its memory."""
        self.recording: Recording | None = None

    def wait_in(self, recording: Recording, unrecorded: Any = None) -> None:
        self.recording, self._unrecorded = recording, unrecorded
        last = recording.backward.graph.place if recording.backward else math.inf
        recording.pool.hold(self, (recording.forward.graph.place, last))

    def keep_inputs(self) -> None:
        self._inputs = [x.detach().clone() for x in self._call.tensors]

    def leave_pool(self) -> None:
        self._copy_inputs()
        self._forget_pool()

    def record_again(self) -> None:
        assert self.recording
        self.recording.is_stale = True

    def _copy_inputs(self) -> list[Tensor]:
        if self._inputs is None:
            assert self.recording
            self.recording.pool.recorder.wait_for_last_use()
            self._inputs = self._call.padding.copies(self.recording.forward.inputs, self._call.dims)
        return self._inputs

    def _forget_pool(self) -> None:
        if self.recording:
            self.recording.pool.let_go(self)
        self.recording = self._unrecorded = None

    def gradients(self, upstream: Gradients) -> Gradients:
        with state.lock:
            try:
                if (reason := self._why_not_replayed(upstream)) is None:
                    return self._replayed(upstream)
                self._copy_inputs()
            finally:
                self._forget_pool()
        self._on_backward(reason)
        self._require_unchanged(range(len(self._versions)))
        return self._recomputed(self._copy_inputs(), upstream)

    def _key(self, upstream: Gradients) -> tuple[Any, ...]:
        return [x is not None for x in upstream], self._call.addresses()

    def _why_not_replayed(self, upstream: Gradients) -> str | None:
        if self.recording is None:
            return "its activations had left the pool before its backward pass"
        if torch.is_grad_enabled():
            return "its backward pass has create_graph=True"
        given = [x for x in upstream if x is not None]
        if not given or obstacle(given) or any(map(torch_adapter.is_legacy_batched, given)):
            return "its gradients are batched, or no ordinary tensors"
        if self.recording.backward and self.recording.recorded_for != self._key(upstream):
            return "its weights moved, or other results have gradients"
        return state.why_not_now()

    def _present_versions(self) -> list[int]:
        return list(map(torch_adapter.version_of, self._call.residents))

    def _require_unchanged(self, places: Sequence[int]) -> None:
        present = self._present_versions()
        for place in places if present != self._versions else ():
            if present[place] != self._versions[place]:
                x = self._call.residents[place]
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace "
                    f"operation: a weight of shape {list(x.shape)} changed after its layer's forward pass"
                )

    def _replayed(self, upstream: Gradients) -> Gradients:
        recording = self.recording
        assert recording
        if torch_adapter.backward_keeps_graph():
            self._copy_inputs()
        self._require_unchanged(recording.saved)
        if recording.backward is None:
            return self._first_backward(recording, upstream)
        self._on_backward(None)
        return self._replay(recording, recording.backward, upstream)

    def _replay(self, recording: Recording, backward: Buffered, upstream: Gradients) -> Gradients:
        call = self._call
        recording.pool.recorder.wait_for_last_use()
        for other in recording.pool.overwritten_by(backward.graph):
            other.leave_pool()
        dims = [dim for x, dim in zip(upstream, call.result_dims, strict=True) if x is not None]
        call.padding.fill(backward.inputs, [x for x in upstream if x is not None], dims, zeros=True)
        backward.graph.replay()
        return call.padding.copies(backward.results, call.gradient_dims(), backward.groups)

    def _first_backward(self, recording: Recording, upstream: Gradients) -> Gradients:
        call, is_changed = self._call, self._versions != self._present_versions()
        with stats.uncounted():
            wanted = None if is_changed else self._recomputed(self._copy_inputs(), upstream)
            if call.padding.length != call.padding.padded:  # Kernels compile and plan outside a capture.
                zeros = [
                    x if x is None else call.padding.buffer_for(x, dim).zero_()
                    for x, dim in zip(upstream, call.result_dims, strict=True)
                ]
                self._recomputed(recording.forward.inputs, zeros, is_padded=True)
        assert self._unrecorded
        results, leaves, _ = self._unrecorded

        def backward() -> tuple[list[Tensor], Gradients]:
            used = [x for x in zip(results, upstream, call.result_dims, strict=True) if x[1] is not None]
            buffers = [call.padding.buffer_for(x, dim) for _, x, dim in used]  # type: ignore[arg-type]
            return buffers, torch.autograd.grad([x for x, _, _ in used], leaves, buffers, allow_unused=True)

        try:
            graph, memory = recording.pool.record(backward)
            inputs, gradients = (list(map(unowned, x)) for x in memory)
            buffered = Buffered(graph, inputs, gradients, small_groups(gradients, call.gradient_dims()))
            recording.pool.hold(self, (recording.forward.graph.place, graph.place))
            got = self._replay(recording, buffered, upstream)
            if wanted is not None:
                require_same(got, wanted, call.rounds_anew)
        except Exception as error:
            if wanted is None:
                raise
            self._on_backward(error)
            return wanted
        recording.backward, recording.recorded_for = buffered, self._key(upstream)
        self._on_backward(None)
        return got

    def _recomputed(
        self, inputs: Sequence[Tensor], upstream: Gradients, is_padded: bool = False
    ) -> Gradients:
        is_differentiated = torch.is_grad_enabled()
        histories = [*self._histories, *self._call.differentiable()]

        def link(place: int, x: Tensor) -> Tensor:
            return _WithHistory.apply(histories[place], [x])

        with torch_adapter.outside_vmap(), self._generators.rewound_to(self._draws_from):
            results, leaves = self._call.run(inputs, is_padded, link if is_differentiated else None)
        used = [pair for pair in zip(results, upstream, strict=True) if pair[1] is not None]
        if not used:
            return [None] * len(leaves)
        outputs, gradients = zip(*used, strict=True)
        return torch.autograd.grad(
            outputs, leaves, gradients, create_graph=is_differentiated, allow_unused=True
        )


def replay_forward(recording: Recording, call: LayerCall) -> list[Tensor]:
    forward = recording.forward
    recording.pool.recorder.wait_for_last_use()
    with torch.no_grad():
        call.padding.fill(forward.inputs, call.tensors, call.dims)
    forward.graph.replay()
    return call.padding.copies(forward.results, call.result_dims)


def record_forward(pool: Pool, call: LayerCall, waiting: Pass | None) -> tuple[Recording, list[Tensor]]:
    """Replays it too. If that raises, the generator is as it was."""
    generators = trial.Generators({call.device})
    before = generators.states()
    with generators.rewound_to(before), stats.uncounted():
        wanted, drawn = without_activations(call), generators.states()
        if call.padding.length != call.padding.padded:  # Kernels compile and plan outside a capture.
            with torch.no_grad():
                call.padding.fill(padded := call.buffers(), call.tensors, call.dims)
            with _unseen_by_checkpoints():
                call.run(padded, is_padded=True)

    def forward() -> tuple[list[Tensor], list[Tensor], list[Tensor], list[Any]]:
        inputs = call.buffers()
        with _unseen_by_checkpoints():
            results, leaves = call.run(inputs, is_padded=True)
        # Autograd runs a node on the stream that it was made on, so these too are made in the capture.
        return inputs, results, leaves, [_history_of(x) if x.requires_grad else None for x in results]

    try:
        graph, (inputs, results, leaves, histories) = pool.record(forward)
        recording = Recording(pool, Buffered(graph, list(map(unowned, inputs)), list(map(unowned, results))))
        require_same(got := replay_forward(recording, call), wanted, call.rounds_anew)
        if generators.states() != drawn:
            raise Differs("it draws other random numbers")
    except BaseException:
        generators.rewind(before)
        raise
    if waiting:
        saved = effects.saved_storages(results)
        recording.saved = [i for i, x in enumerate(call.residents) if effects.storage_of(x) in saved]
        waiting.wait_in(recording, (histories, leaves, inputs))
    return recording, got


def without_activations(call: LayerCall) -> list[Tensor]:
    with _unseen_by_checkpoints():
        return [x.detach() for x in call.run(call.tensors)[0]]


@contextlib.contextmanager
def _unseen_by_checkpoints() -> Iterator[None]:
    is_watched = checkpoints.thread.open or checkpoints.thread.repeating is not None
    with saved_tensors_hooks(Tensor.detach, lambda x: x) if is_watched else contextlib.nullcontext():
        yield


def attach(call: LayerCall, results: list[Tensor], waiting: Pass | None) -> Sequence[Tensor]:
    """Joins the results to autograd. A checkpoint's first pass has no `waiting`: its recomputation will."""
    inputs, call.tensors = call.differentiable(), []
    return _apply_replayed((results, call.layout.have_gradients, waiting), *inputs)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, replayed: tuple[list[Tensor], Sequence[bool], Pass | None], *inputs: Tensor
    ) -> Any:
        results, have_gradients, waiting = replayed
        # As a saved tensor's baggage, the pass is freed, retained and recomputed when activations would be.
        token = torch.empty(1, device="cpu")
        vars(token.untyped_storage())["waiting"] = waiting
        context.save_for_backward(token)
        context.set_materialize_grads(False)
        context.mark_non_differentiable(
            *(x for x, has in zip(results, have_gradients, strict=True) if not has)
        )
        return tuple(results)

    @staticmethod
    def backward(context: Any, *upstream: Tensor | None) -> Any:
        return None, *context.saved_tensors[0].untyped_storage().waiting.gradients(upstream)


class _WithHistory(torch.autograd.Function):
    """The value of one tensor, with the place in autograd of another."""

    @staticmethod
    def forward(context: Any, history: Tensor, value: list[Tensor]) -> Tensor:
        return value[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return gradient, None


_apply_replayed, _apply_history = map(direct_apply, (_Replayed, _WithHistory))


def _history_of(x: Tensor) -> Tensor:
    """It holds no memory, and does not mind if x is changed."""
    return _apply_history(x, [x.new_empty_strided(x.shape, [0] * x.ndim)])
