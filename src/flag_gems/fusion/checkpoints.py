"""Makes a checkpoint's recomputation run each layer the way that its forward pass did.

The two passes must save the same tensors, though a hook or a mode may have come or gone between them.
A reentrant checkpoint saves nothing in its first pass, so it needs none of this.
"""

import collections
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch.utils import checkpoint

from flag_gems.fusion.swaps import Swap
from flag_gems.runtime.torch_adapter import (
    checkpoint_hook,
    current_graph_task,
    set_checkpoint_hook,
    top_saved_tensors_hooks,
)
from flag_gems.runtime.tracing import hidden_from_dynamo

Key = tuple[Swap | None, Hashable]
"""A layer's method and its module's id; or None, and a question to `bypass` or a replay's id."""
Record = dict[Key, list[Any]]
"""What each layer chose, call by call."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[Record] = []
        """One for each checkpoint whose forward pass is under way."""
        self.repeating: dict[Key, Iterator[Any]] | None = None


thread = _Thread()


def saves_activations() -> bool:
    """Under checkpointing or offloading, what is saved soon leaves, so recomputing would gain nothing."""
    # torch 2.7 cannot say, but a checkpoint's two passes must agree.
    is_hooked = top_saved_tensors_hooks(False) is not None if top_saved_tensors_hooks else bool(thread.open)
    return not is_hooked and thread.repeating is None and current_graph_task() == -1


def has_other_hooks() -> bool:
    """On saved tensors, and not a checkpoint's."""
    hooks = top_saved_tensors_hooks and top_saved_tensors_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__module__", None) != checkpoint.__name__


def note(layer: Key, choice: Any) -> None:
    for record in thread.open:
        record[layer].append(choice)


def repeated(layer: Key) -> Any:
    """In a recomputation, the layer's next choice. None if it made none, and so ran its own code."""
    return next(thread.repeating.get(layer, iter(())), None) if thread.repeating else None


@functools.partial(hidden_from_dynamo, recursively=False)
def _repeat(record: Record, recompute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for swap, _ in record:  # A change of selection removes them, and no first call need follow.
        if swap:
            swap.install()
    # A backward pass may run inside another checkpoint's forward pass, of which this is no part.
    before = thread.open, thread.repeating
    thread.open, thread.repeating = [], {layer: iter(choices) for layer, choices in record.items()}
    try:
        return recompute(*args, **kwargs)
    finally:
        thread.open, thread.repeating = before


@functools.cache
def _hooks() -> tuple[Any, Any]:
    """PyTorch's scope around a checkpoint's forward pass, and ours."""
    stock: Any = checkpoint_hook()

    class Recording(stock):
        def __init__(self, frame: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(frame, *args, **kwargs)
            self._record: Record = collections.defaultdict(list)
            frame.recompute_fn = functools.partial(_repeat, self._record, frame.recompute_fn)

        def __enter__(self) -> None:
            super().__enter__()
            thread.open.append(self._record)

        def __exit__(self, *exception: object) -> None:
            thread.open[:] = [x for x in thread.open if x is not self._record]
            super().__exit__(*exception)

    return stock, Recording


def why_not_watched() -> str | None:
    """Without the record, no layer may be captured."""
    hook, frame = (getattr(checkpoint, name, None) for name in ("_checkpoint_hook", "_CheckpointFrame"))
    if hook is None or frame is None or "recompute_fn" not in frame.__init__.__code__.co_names:
        return "torch.utils.checkpoint has no _checkpoint_hook or _CheckpointFrame.recompute_fn"
    return None


def watch(is_on: bool) -> None:
    if not why_not_watched():
        set_checkpoint_hook(_hooks()[is_on])
