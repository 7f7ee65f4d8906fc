"""The model call that is under way, and how much padding each model has met."""

import collections
import threading
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from flag_gems.runtime import stats
from flag_gems.runtime.torch_adapter import current_graph_task

SKIPPED = "skipped"


class _Thread(threading.local):
    call: Any = None
    """A `ModelCall`."""


thread = _Thread()
batches = WeakIdKeyDictionary()
"""Each packed `Batch` by its masks, which are all that a reentrant checkpoint keeps of the model's call."""


def may_pack() -> bool:
    """Whether a layer that is called now may be one of a packed batch's."""
    if thread.call is not None:
        return thread.call.reason is None
    return current_graph_task() != -1 and len(batches) > 0


@dataclass
class Tally:
    batches: int = 0
    rows: int = 0
    needed: Tensor | int = 0
    """The rows that were computed, or else that the masks kept. A tensor is not read until a report."""

    def add(self, rows: int, needed: Tensor | int) -> None:
        if isinstance(self.needed, Tensor) and isinstance(needed, Tensor):
            needed = needed.to(self.needed.device)
        self.batches, self.rows, self.needed = self.batches + 1, self.rows + rows, self.needed + needed

    @property
    def share(self) -> float:
        """Of the rows that were skipped, or would have been."""
        return 1 - int(self.needed) / self.rows


outcomes: dict[tuple[str, str], Tally] = collections.defaultdict(Tally)
"""By the model's class, and `SKIPPED` or the reason why not."""
stats.on_reset.append(outcomes.clear)
