"""One call of a model on a padded batch: whether it is packed, and what becomes of its hidden states."""

import functools
import itertools
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from flag_gems.fusion import checkpoints, choices
from flag_gems.fusion.transformers import adapter, cache
from flag_gems.fusion.transformers.masks import MaskRule
from flag_gems.fusion.unpadding import row_wise, state
from flag_gems.fusion.unpadding.batch import Batch
from flag_gems.fusion.unpadding.history import ASK, History
from flag_gems.fusion.unpadding.outputs import Outputs
from flag_gems.fusion.unpadding.packing import Packing, sees_a_key, spans
from flag_gems.fusion.unpadding.padded import (
    Padded,
    Rows,
    Slot,
    as_padded,
    map_tensors,
    pack,
    spread,
    with_zeros,
)
from flag_gems.fusion.unpadding.tape import Lookup, Tape
from flag_gems.runtime import policy
from flag_gems.runtime.tracing import will_be_recomputed

TOO_LITTLE = "too little padding to pay"
_NEAREST_FRAMES = 8


class Abandoned(Exception):
    """A packed call has met something that needs every row. The model is called again, padded."""


class ModelCall:
    def __init__(
        self,
        history: History,
        is_asked: bool,
        reason: str | None,
        kwargs: dict[str, Any],
        predicts_next: bool,
    ) -> None:
        """`is_asked` says that masked positions may be zeros. With a `reason`, the call is only watched."""
        self._history, self._is_asked, self.reason, self._kwargs = history, is_asked, reason, kwargs
        self._predicts_next = predicts_next
        self.rules = WeakIdKeyDictionary()
        self.kept: Tensor | None = None
        self.batch: Batch | None = None
        """From its first packed layer on."""
        self.records_routers = self.has_fused_loss = False
        self.is_past_layers = False
        """Whether the model that holds the layers has returned to one that holds it."""
        self.why_own_code: str | None = None
        """Of the layer whose own code is running on packed hidden states."""
        self._outputs: Outputs | None = None
        self._is_running, self._last_function = True, "a function"
        self._handed_out: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}
        self._cached: list[tuple[Any, int, Sequence[Any]]] = []

    @property
    def tape(self) -> Tape | None:
        return self._outputs.tape if self._outputs else None

    def add_mask(self, mask: Tensor, mask_rule: MaskRule, kept: Tensor) -> None:
        if self.reason or self.batch:
            return
        if self.kept is not None and not torch.equal(self.kept, kept):
            self.reason = "its masks hide different tokens"
        self.rules[mask], self.kept = mask_rule, kept

    def pack(self, x: Tensor) -> Batch | str:
        """Before the first layer. It reads from the device how many rows are live."""
        from flag_gems.fusion.replay import buckets  # It needs what capturing imports.

        if reason := self._why_not_recorded():
            return reason
        kept: Any = self.kept
        live, width = self._live(kept), kept.shape[1]
        # A window counts positions, so padding inside a row must keep its place.
        left = min(
            (x.left for x in self.rules.values() if x.left is not None and x.left < width - 1), default=None
        )
        carried = live if left is None else spans(live)
        # Under an additive mask, a row that sees no key weighs all keys alike.
        is_additive = any(mask.dtype != torch.bool for mask in self.rules)
        counted = [carried, live & ~sees_a_key(kept, left)] if is_additive else [carried]
        count, *blind = torch.stack(counted).sum((1, 2)).tolist()
        length = buckets.round_up(count, count * x.shape[-1])
        skipped = kept.numel() - length
        if not count or skipped < policy.LEAST_SHARE_SKIPPED * kept.numel():
            return TOO_LITTLE
        if choices.current_policy().weighs_speed and skipped * x.shape[-1] ** 2 < policy.LEAST_SKIPPED_WORK:
            return TOO_LITTLE
        if any(blind):
            return "a masked token predicts a label, and eager attention shows it all the padding"
        if length <= self._history.longest_declined:
            return "attention on its packed row would not be ours"
        return Batch(Packing.of(kept.clone(), live, carried, length), self.rules)

    def _why_not_recorded(self) -> str | None:
        if (recorded := adapter.recorded_outputs()) is None:
            return "this release of transformers records its outputs in a way that we do not know"
        self.records_routers = adapter.ROUTER_LOGITS in recorded
        others = sorted(recorded.keys() - {adapter.ROUTER_LOGITS, adapter.HIDDEN_STATES})
        if others:
            return f"the script asks for its {others[0]}"
        is_read = adapter.HIDDEN_STATES in recorded and not self._is_asked
        return f"the script asks for its hidden states; {ASK}" if is_read else None

    def _live(self, kept: Tensor) -> Tensor:
        shifted = self._kwargs.get("shift_labels")
        labels = self._kwargs.get("labels") if shifted is None else shifted
        if not isinstance(labels, Tensor) or labels.shape != kept.shape or labels.is_floating_point():
            return kept.clone()
        predicts = labels.to(kept.device) != self._kwargs.get("ignore_index", -100)
        if shifted is None and self._predicts_next:
            predicts = F.pad(predicts[:, 1:], (0, 1))
        return kept | predicts

    def begin(self, batch: Batch) -> None:
        if self.batch is None:
            self.batch = batch
            state.batches.update(dict.fromkeys(self.rules, batch))
            if not self._is_asked:
                self._outputs = Outputs(Tape(batch.packing.kept.device, self._history.note_read))

    def refuse(self, reason: str) -> None:
        """Returns only if no layer has been packed yet."""
        if self.batch:
            self._abandon(reason)
        self.reason = reason

    def _abandon(self, reason: str) -> NoReturn:
        self.reason = reason
        raise Abandoned(reason)

    def intercept(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_running:
            return NotImplemented
        name = function.__name__
        if row_wise.changes_nothing(name, args, kwargs):
            return args[0]
        if self.records_routers and self._is_in_router_loss():
            args, kwargs = map_tensors(self._for_a_masked_sum, (args, kwargs), Padded)
            return function(*args, **kwargs)
        # A recomputation would come after the model's call.
        if row_wise.is_row_wise(name, args, kwargs) and not (checkpoints.thread.open or will_be_recomputed()):
            return self._on_packed_rows(function, args, kwargs)
        if self._is_asked and row_wise.picks_one_position(name, args):
            return with_zeros(args[0])[args[1]]
        self._last_function = name.strip("_")
        return NotImplemented

    def _on_packed_rows(self, function: Any, args: Any, kwargs: Any) -> Tensor:
        packing = self.batch.packing  # type: ignore[union-attr]
        packed_args, packed_kwargs = map_tensors(lambda x: pack(x, packing), (args, kwargs), Padded)
        result = function(*packed_args, **packed_kwargs)
        if result is packed_args[0]:
            return args[0]
        if result.device != packing.kept.device:
            self._abandon("its hidden states move to another device")
        slot = (
            Slot(self.tape.add(functools.partial(_call, function), (args, kwargs)), 0) if self.tape else None
        )
        return as_padded(result, packing, self, slot)

    def _is_in_router_loss(self) -> bool:
        frames = itertools.islice(traceback.walk_stack(sys._getframe()), _NEAREST_FRAMES)
        masks = (adapter.mask_of_router_loss(frame) for frame, _ in frames)
        return any(mask is not None and mask is self._kwargs.get("attention_mask") for mask in masks)

    def _for_a_masked_sum(self, x: Padded) -> Tensor:
        return self._once(x, True, lambda: with_zeros(self.for_the_script(x) if self._outputs else x))

    def read(self, rows: Rows) -> Tensor:
        """Something has reached for every row of a tensor that only the model should have."""
        is_router = rows.packed.shape[0] == rows.packing.length
        if self._is_running and not (self._is_asked and self.is_past_layers and not is_router):
            what = "router logits" if is_router else "hidden states"
            place = f"outside its layers, its {what} go to {self._last_function}, which may mix tokens"
            self._abandon(self.why_own_code or place)
        if not self._is_asked:
            raise RuntimeError(
                "flag_gems skipped the padding of this hidden state; pass unpad=False to keep it"
            )
        return rows.packing.spread(rows.packed)

    def for_the_loss(self, x: Padded) -> Tensor:
        """It keeps its packed rows, which are all that the fused loss needs."""
        packing = x.rows.packing
        return self.for_the_script(x) if self._outputs else as_padded(pack(x, packing), packing)

    def vouches_for(self, weight: Tensor) -> bool:
        """Whether logits that are read later may take this frozen weight as it is then, like the layers'."""
        if not self.tape or weight.requires_grad or weight.is_inference():
            return False
        self.tape.depend_on(weight)
        return True

    def for_the_script(self, x: Padded) -> Any:
        if x.rows.owner is not self:
            return x
        if outputs := self._outputs:
            return self._once(x, False, lambda: outputs.of(x))
        return self._once(x, True, lambda: x.clone() if x.is_read else with_zeros(x))

    def _once(self, x: Padded, has_zeros: bool, make: Any) -> Any:
        if (key := (id(x), has_zeros)) not in self._handed_out:
            self._handed_out[key] = x, make()
        return self._handed_out[key][1]

    def update_cache(self, real: Any, index: int, packed: Sequence[Tensor], slots: Sequence[Any]) -> None:
        """With a layer's keys and values, as (1, heads, length, dim)."""
        if not cache.is_empty(real, index):
            self._abandon(cache.UNFIT)
        packing = self.batch.packing  # type: ignore[union-attr]
        if self._outputs:  # These only set its lengths, until `finish` replaces them.
            batch, width = packing.kept.shape
            real.update(
                *(x.new_empty(()).expand(batch, x.shape[1], width, x.shape[3]) for x in packed), index
            )
            self._cached.append((real, index, slots))
        else:
            real.update(*(spread(x.transpose(1, 2), packing).transpose(1, 2) for x in packed), index)

    def finish(self) -> None:
        """Once its outputs have been through `for_the_script`."""
        batch: Any = self.batch
        if batch.has_dense_mask():
            self._history.longest_declined = max(self._history.longest_declined, batch.packing.length)
        if outputs := self._outputs:
            for real, index, slots in self._cached:
                layer = real.layers[index]
                layer.keys, layer.values = (
                    self._cached_later(outputs, slot, like)
                    for slot, like in zip(slots, (layer.keys, layer.values), strict=True)
                )
            self._history.protect(outputs.tape)

    @staticmethod
    def _cached_later(outputs: Outputs, slot: Slot, like: Tensor) -> Tensor:
        step = outputs.tape.add(functools.partial(_last_tokens, like.shape[2]), slot)
        return outputs.postponed(Slot(step, 0), like)

    def close(self) -> None:
        """Its hidden states outlive it in checkpoints, and must keep nothing else alive."""
        self._is_running, self._outputs, self._handed_out, self._cached, self._kwargs = (
            False,
            None,
            {},
            [],
            {},
        )
        if self.batch:
            self.batch.release()


def _call(function: Any, arguments: Any, lookup: Lookup) -> list[Tensor]:
    return [function(*arguments[0], **arguments[1])]


def _last_tokens(count: int, x: Tensor, lookup: Lookup) -> list[Tensor]:
    """A window's cache drops the others."""
    return [x[:, :, x.shape[2] - count :].contiguous()]
