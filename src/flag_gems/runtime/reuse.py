"""Keeps a buffer that a launch fills from constant tensors alone, for later calls that would fill it alike.

Every layer of a step lists the same tiles from the same documents, in its forward and its backward pass.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from flag_gems.runtime.plan import Launch
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tracing import is_capturing

Action = Callable[[list[Any]], Any]
_kept = WeakIdKeyDictionary()
"""By storage, which a tensor keeps when it is saved for backward. Those declared together share one dict."""


def declare_constant(*tensors: Tensor) -> None:
    """Nothing will write to these. What is filled from them lives as long as they do."""
    shared: dict[Hashable, Tensor] = {}
    _kept.update({x.untyped_storage(): shared for x in tensors})


def reusing(launch: Launch, filled: int, run: Action) -> Action:
    """`run`, unless an equal launch has filled a buffer that can take the slot `filled`."""
    specs = {name: x for name, x in launch.arguments.items() if isinstance(x, TensorSpec)}
    sources = [x.slot for x in specs.values() if x.slot != filled]
    constants = {**launch.arguments, **{name: replace(x, slot=0) for name, x in specs.items()}}
    kind: Hashable = launch.kernel.fn, launch.programs, repr(constants)

    def action(slots: list[Any]) -> None:
        kept, *others = (_kept.get(slots[slot].untyped_storage()) for slot in sources)
        # A launch that is only recorded fills nothing yet.
        if kept is None or any(x is not kept for x in others) or is_capturing():
            return run(slots)
        if (key := (kind, *(slots[slot].data_ptr() for slot in sources))) not in kept:
            run(slots)
            kept[key] = slots[filled]
        slots[filled] = kept[key]

    return action
