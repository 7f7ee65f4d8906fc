"""What was fused in each layer that has run, for `report()` and `patch()`."""

import collections
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import nn

from flag_gems.runtime import stats

if TYPE_CHECKING:
    from flag_gems.fusion.sites import Site

    Outcome = Sequence[Site] | str
    """The sites of the graph that ran, or why the layer's own code did."""

_outcomes: "dict[int, tuple[weakref.ref[nn.Module], Outcome, int]]" = {}
stats.on_reset.append(_outcomes.clear)


def record(module: nn.Module, outcome: "Outcome") -> None:
    """A later call hides none that says more: decoding no captured one, and evaluation no training."""
    _, before, rank_before = _outcomes.get(key := id(module), (None, None, 0))
    rank = 0 if isinstance(outcome, str) else 1 + torch.is_grad_enabled()
    if before is outcome or rank < rank_before:
        return
    _outcomes[key] = weakref.ref(module, lambda _: _outcomes.pop(key, None)), outcome, rank
    for inner in _included(module, outcome):
        _outcomes.pop(inner, None)


def _included(module: nn.Module, outcome: "Outcome") -> set[int]:
    """The ids of the modules that its graph stands for. Opaque children account for themselves."""
    if isinstance(outcome, str) or hasattr(module, "get_output_embeddings"):
        return set()
    opaque = (x for site in outcome if site.calls for x in module.get_submodule(site.calls).modules())
    return set(map(id, module.modules())) - {id(module), *map(id, opaque)}


def outcome_of(module: nn.Module) -> "Outcome | None":
    return _outcomes.get(id(module), (None, None))[1]


def credits(outcome: "Outcome | None") -> Iterator[tuple[str, str, str | None]]:
    """Each fusion's description, the path to its module, and why it did not run."""
    for site in () if isinstance(outcome, str | None) else outcome:
        yield from ((description, path, site.reason) for description, path in site.credits if description)


@dataclass
class Summary:
    sites: dict[str, collections.Counter[str | None]] = field(default_factory=dict)
    """For each fusion, how many did not run for each reason. None counts those that ran."""
    uncaptured: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)
    """By class and reason."""


def summary() -> Summary:
    found = Summary()
    layers = [
        (module, outcome) for ref, outcome, _ in list(_outcomes.values()) if (module := ref()) is not None
    ]
    # A captured layer's children may have run by themselves since, as in `generate()`.
    counted = {x for layer in layers for x in _included(*layer)}
    for module, outcome in layers:
        if id(module) in counted:
            continue
        if isinstance(outcome, str):
            found.uncaptured[type(module).__name__, outcome] += 1
        for description, _, reason in credits(outcome):
            found.sites.setdefault(description, collections.Counter())[reason] += 1
    return found
