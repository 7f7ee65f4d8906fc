"""What a script has done with a model's outputs, which decides whether its padding may be skipped unasked."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_pre_hook

from flag_gems.fusion.unpadding.tape import Tape
from flag_gems.runtime import parameter_data, policy
from flag_gems.runtime.tracing import hidden_from_dynamo

ASK = "pass unpad=True if the script uses no masked position"
FIRST_STEP = "its first step shows what the script reads"
READ = f"the script reads its outputs; {ASK}"
KEPT = f"the script keeps its outputs past the optimizer's step, and its weights are too large to copy; {ASK}"
NO_OPTIMIZER = (
    "its weights are too large to copy, and no optimizer's step has shown its outputs to be dropped"
)
UNFUSED = f"its loss is not fused, so its logits are computed; {ASK}"

Mode = tuple[bool, bool]
"""Whether `unpad=True` holds, and whether gradients are on."""
_UNASKED = False, True


class History:
    def __init__(self, model: nn.Module) -> None:
        self.stays_padded: dict[Mode, str] = {}
        self.has_fused_loss: bool | None = None
        """In its last call with labels."""
        self.longest_declined = 0
        """Of the packed rows whose attention fell back to a dense mask."""
        sizes = [
            (x.numel() * x.element_size(), x.requires_grad) for x in model.parameters() if not is_lazy(x)
        ]
        self._most_copied = max(policy.MOST_COPIED_BYTES, policy.MOST_COPIED_SHARE * sum(x for x, _ in sizes))
        self._can_copy = sum(x for x, is_trained in sizes if is_trained) <= self._most_copied
        self._why_not_dropped: str | None = NO_OPTIMIZER
        self._outputs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def why_not_unasked(self) -> str | None:
        if not self.has_fused_loss:
            return FIRST_STEP if self.has_fused_loss is None else UNFUSED
        return None if self._can_copy else self._why_not_dropped

    def note_read(self) -> None:
        self.stays_padded.setdefault(_UNASKED, READ)

    def watch(self, outputs: Iterable[Any]) -> None:
        """Of a padded call: the objects that live as long as the script could read it."""
        if not self._can_copy:
            self._watch(outputs)

    def protect(self, tape: Tape) -> None:
        """The padded pass needs the weights as they are now."""
        parameter_data.watch(tape)
        if not tape.copy_trained_weights(self._most_copied):
            self._watch([tape])

    def _watch(self, outputs: Iterable[Any]) -> None:
        _hook_optimizers()
        _watched.add(self)
        self._outputs.update({id(x): x for x in outputs})

    def before_step(self) -> None:
        alive = list(self._outputs.values())
        self._outputs.clear()
        self._why_not_dropped = KEPT if alive else None
        for tape in (x for x in alive if isinstance(x, Tape)):
            self.stays_padded.setdefault(_UNASKED, KEPT)
            tape.answer_if_it_can()


_histories: weakref.WeakKeyDictionary[nn.Module, History] = weakref.WeakKeyDictionary()
_watched: weakref.WeakSet[History] = weakref.WeakSet()


def history_of(model: nn.Module) -> History:
    return _histories.get(model) or _histories.setdefault(model, History(model))


@functools.cache
def _hook_optimizers() -> None:
    """For good, since outputs may outlive `disable()`."""
    register_optimizer_step_pre_hook(_hook)


def _hook(*step: Any) -> None:
    if not torch.compiler.is_compiling():
        _before_step()


@hidden_from_dynamo
def _before_step() -> None:
    while _watched:
        _watched.pop().before_step()
