"""The padded pass, which answers a script that reads masked positions after all.

It repeats the packed call's steps at the padded shape. A step is a layer's graph or one of torch's functions,
so no Python of the model's runs again, and a mode or an adapter that was switched since changes nothing.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from flag_gems.fusion import trial
from flag_gems.fusion.replay.padding import clone_all
from flag_gems.fusion.transformers.lazy_tensor import LazyTensor
from flag_gems.fusion.unpadding.padded import Padded, Slot, map_tensors, tensors_in
from flag_gems.runtime import parameter_data
from flag_gems.runtime.torch_adapter import version_of
from flag_gems.runtime.tracing import will_be_recomputed

Lookup = Callable[[Tensor], Tensor]
"""From a tensor that the packed call read to the one that stands for it now."""
Run = Callable[[Any, Lookup], Sequence[Tensor]]

_TOO_LATE = (
    "flag_gems skipped this call's padding, and cannot compute its outputs now: the model's weights have "
    "changed outside an optimizer's step. Read them before that, or pass unpad=False"
)


@dataclass(frozen=True)
class _Step:
    run: Run
    arguments: Any
    autocast: tuple[torch.dtype, bool]
    is_differentiated: bool
    generator: list[bytes] | None

    @property
    def slots(self) -> list[Slot]:
        return tensors_in(self.arguments, Slot)


class Tape:
    def __init__(self, device: torch.device, on_read: Callable[[], None]) -> None:
        self._device, self._on_read = device, on_read
        self._generators = trial.Generators({device})
        self._steps: list[_Step] = []
        self._read: dict[int, Tensor] = {}
        """Every tensor that the steps read from outside, by its id."""
        self._versions: dict[int, int] = {}
        self._dependencies: list[int] = []
        self._copies: dict[int, Tensor] = {}
        self.exposed: set[Slot] = set()
        """The results that the script may read."""
        self._values: dict[Slot, Tensor] = {}

    @property
    def is_answered(self) -> bool:
        return bool(self._values)

    @property
    def input_count(self) -> int:
        return len(self._read)

    def differentiable(self) -> list[Tensor]:
        return [x for x in self._read.values() if x.requires_grad]

    def generator_state(self) -> list[bytes]:
        return self._generators.states()

    def add(
        self, run: Run, arguments: Any, weights: Iterable[Tensor] = (), generator: list[bytes] | None = None
    ) -> int:
        """`weights` are what `run` looks up for itself, and `generator` the state from which it draws."""

        def recorded(x: Tensor) -> Any:
            if type(x) is Padded:
                return x.rows.slot
            if not isinstance(x, LazyTensor) and id(x) not in self._read:
                self._note(x)
                if not isinstance(x, nn.Parameter):  # The script may reuse it for the next batch.
                    self._copies[id(x)] = x.detach().clone()
            return x

        for x in weights:
            self._note(x)
        kind = self._device.type
        autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        is_differentiated = torch.is_grad_enabled() or will_be_recomputed()
        self._steps.append(
            _Step(run, map_tensors(recorded, arguments), autocast, is_differentiated, generator)
        )
        return len(self._steps) - 1

    def _note(self, x: Tensor) -> None:
        self._read[id(x)] = x
        if not x.is_inference():
            self._versions[id(x)] = version_of(x)

    def copy_trained_weights(self, most_bytes: float) -> bool:
        """False if they are larger than that."""
        weights = [x for x in self.differentiable() if id(x) not in self._copies]
        if sum(x.nbytes for x in weights) > most_bytes:
            return False
        for dtype in {x.dtype for x in weights}:
            group = [x for x in weights if x.dtype == dtype]
            with torch.no_grad():
                self._copies.update(zip(map(id, group), clone_all(group), strict=True))
        return True

    def before_data_is_used(self, parameter: nn.Parameter) -> None:
        if id(parameter) in self._read and id(parameter) not in self._copies:
            self.answer_if_it_can()

    def answer_if_it_can(self) -> None:
        """Before a weight changes. If one has already, a later read raises."""
        parameter_data.unwatch(self)
        if self._are_unchanged(self._versions.keys() - self._copies.keys()):
            self.answer()

    def depend_on(self, weight: Tensor) -> None:
        """No value is given once it has changed, even one that is computed already."""
        self._note(weight)
        self._dependencies.append(id(weight))

    def value(self, slot: Slot) -> Tensor:
        self._require_unchanged(self._dependencies)
        self.answer()
        return self._values[slot].clone()

    def answer(self) -> None:
        if not (wanted := self.exposed - self._values.keys()):
            return
        parameter_data.unwatch(self)
        self._on_read()
        self._require_unchanged(self._versions.keys() - self._copies.keys())
        with torch.no_grad():
            self._values |= self._run(wanted, lambda x: self._copies.get(id(x), x))

    def backward(self, grads: dict[Slot, Tensor], inputs: Sequence[int]) -> Sequence[Tensor | None]:
        """The gradients of the tensors with these ids."""
        self._require_unchanged(inputs)
        builds_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # A hook on an input must not see this share of its gradient by itself.
            aliases = {key: self._read[key].view_as(self._read[key]) for key in inputs}
            stand_ins = self._copies | aliases
            values = self._run(grads, lambda x: stand_ins.get(id(x), x))
        slots = [slot for slot in grads if values[slot].requires_grad]
        outputs, upstream = ([each[slot] for slot in slots] for each in (values, grads))
        options: Any = {"create_graph": builds_graph, "allow_unused": True}
        return torch.autograd.grad(outputs, list(aliases.values()), upstream, **options)

    def _are_unchanged(self, keys: Iterable[int]) -> bool:
        return all(version_of(self._read[x]) == self._versions[x] for x in keys if x in self._versions)

    def _require_unchanged(self, keys: Iterable[int]) -> None:
        if not self._are_unchanged(keys):
            raise RuntimeError(_TOO_LATE)

    def _run(self, wanted: Collection[Slot], lookup: Lookup) -> dict[Slot, Tensor]:
        last_uses = {slot: place for place, step in enumerate(self._steps) for slot in step.slots}
        values: dict[Slot, Tensor] = {}
        for place, step in enumerate(self._steps):
            arguments = map_tensors(values.__getitem__, map_tensors(lookup, step.arguments), Slot)
            if torch.is_grad_enabled():  # The script may have no room for a padded pass's activations.
                results = checkpoint(self._run_step, step, arguments, lookup, use_reentrant=False)
            else:
                results = self._run_step(step, arguments, lookup)
            values |= {Slot(place, index): x for index, x in enumerate(results)}
            values = {
                slot: x for slot, x in values.items() if slot in wanted or last_uses.get(slot, 0) > place
            }
        return values

    def _run_step(self, step: _Step, arguments: Any, lookup: Lookup) -> Sequence[Tensor]:
        with self._as_it_was(step):
            return step.run(arguments, lookup)

    @contextlib.contextmanager
    def _as_it_was(self, step: _Step) -> Iterator[None]:
        drawing = self._generators.rewound_to(step.generator) if step.generator else contextlib.nullcontext()
        casting = torch.autocast(self._device.type, *step.autocast, cache_enabled=False)
        with drawing, casting, torch.set_grad_enabled(step.is_differentiated and torch.is_grad_enabled()):
            yield
