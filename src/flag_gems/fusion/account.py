"""What was fused in each module that has run, for `report()` and `patch()`."""

import collections
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from flag_gems.fusion.sites import Site
from flag_gems.runtime import stats

if TYPE_CHECKING:
    Outcome = Sequence[Site] | str
    """The sites of the graph that ran, or why the layer's own code did."""

OWN_CODE, EVALUATION, TRAINING = range(3)
"""How much a call tells. The most informative one is kept, so decoding hides no training step."""

Credit = tuple[str, str, str | None]
"""A fusion's description, the path to its module, and why it did not run."""


@dataclass(eq=False)
class _Entry:
    """It holds no module, and so can be counted when its module is freed."""

    kind: str
    path: str = ""
    outcome: "Outcome | None" = None
    rank: int = OWN_CODE
    notes: dict[str, tuple[Site, int]] = field(default_factory=dict)
    """Fusions that need no graph, by description, each with its rank."""
    outer: "Sequence[Site] | None" = None
    """The sites of a captured layer that includes it."""

    expected_sites: "Callable[[], Sequence[Site]] | None" = None
    """Those of a captured layer of the same structure."""
    parts: "Sequence[_Entry]" = ()

    def missed(self) -> collections.Counter[str]:
        """Where its own code ran: the expected fusions that none of its parts accounts for."""
        expected = credits(self.expected_sites() if self.expected_sites else None)
        found = (x for entry in (self, *self.parts) for x in entry.credits())
        return collections.Counter(x[0] for x in expected) - collections.Counter(x[0] for x in found)

    def clear(self) -> None:
        self.outcome, self.rank, self.notes, self.outer = None, OWN_CODE, {}, None

    def credits(self) -> Iterator[Credit]:
        # A captured layer's children may have run by themselves since, as in `generate()`.
        graph = list(credits(self.outer or self.outcome))
        yield from graph if self.outer is None else ()
        counted = {description for description, _, _ in graph}
        yield from credits([site for name, (site, _) in self.notes.items() if name not in counted])


@dataclass
class Summary:
    sites: dict[str, collections.Counter[str | None]] = field(default_factory=dict)
    """For each fusion, how many did not run for each reason. None counts those that ran."""
    uncaptured: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)
    """By class and reason."""
    examples: dict[tuple[str, str], str] = field(default_factory=dict)
    """The path of one module, by fusion or class, and reason."""

    def add(self, entry: _Entry) -> None:
        found = list(entry.credits())
        if isinstance(entry.outcome, str) and entry.outer is None:
            found += [(description, "", entry.outcome) for description in entry.missed().elements()]
            self.uncaptured[entry.kind, entry.outcome] += 1
            self.examples.setdefault((entry.kind, entry.outcome), entry.path)
        for description, path, reason in found:
            self.sites.setdefault(description, collections.Counter())[reason] += 1
            if reason:
                self.examples.setdefault((description, reason), joined(entry.path, path) or entry.kind)


_entries: dict[int, _Entry] = {}
_originals = WeakIdKeyDictionary()
_freed = Summary()


def family_of(module: nn.Module) -> Any:
    """An object that a module shares with the replicas that `DataParallel` makes of it at each step."""
    return module._forward_hooks


def _entry(module: nn.Module) -> _Entry:
    if entry := _entries.get(id(module)):
        return entry
    if "_is_replica" in vars(module) and (entry := _originals.get(family_of(module))):
        return entry
    entry = _entries[id(module)] = _originals[family_of(module)] = _Entry(type(module).__name__)
    weakref.finalize(module, _retire, id(module)).atexit = False
    return entry


def _retire(key: int) -> None:
    _freed.add(_entries.pop(key))


def _reset() -> None:
    global _freed
    for entry in list(_entries.values()):
        entry.clear()
    _freed = Summary()


stats.on_reset.append(_reset)


def joined(*paths: str) -> str:
    return ".".join(filter(None, paths))


def learn_paths(model: nn.Module) -> None:
    for path, module in model.named_modules():
        entry = _entry(module)
        entry.path = max(entry.path, path, key=len)  # The outermost model gives the longest.


def expect(layer: nn.Module, expected_sites: Callable[[], Sequence[Site]]) -> None:
    entry = _entry(layer)
    entry.expected_sites, entry.parts = expected_sites, list(map(_entry, layer.modules()))[1:]


def record(module: nn.Module, outcome: "Outcome") -> None:
    entry, rank = _entry(module), OWN_CODE if isinstance(outcome, str) else _rank_of_this_call()
    if rank < entry.rank:
        return
    before, entry.outcome, entry.rank = entry.outcome, outcome, rank
    if before is outcome or isinstance(outcome, str):
        return
    # A child that the graph calls as it is records its own outcome.
    opaque = {id(x) for site in outcome if site.calls for x in module.get_submodule(site.calls).modules()}
    for inner in list(module.modules())[1:]:
        part = _entry(inner)
        if id(inner) not in opaque:
            part.outcome, part.rank, part.outer = None, OWN_CODE, outcome
        elif part.outer is before:
            part.outer = None


def note(module: nn.Module, description: str, reason: str | None, rank: int | None = None) -> Site:
    """Records a fusion that needs no graph. The site's reason may be changed later."""
    site, notes = Site([(description, "")], reason), _entry(module).notes
    rank = _rank_of_this_call() if rank is None else rank
    if description not in notes or rank >= notes[description][1]:
        notes[description] = site, rank
    return site


def _rank_of_this_call() -> int:
    return TRAINING if torch.is_grad_enabled() else EVALUATION


def forget(model: nn.Module) -> None:
    for module in model.modules():
        _entry(module).clear()


def outcome_of(module: nn.Module) -> "Outcome | None":
    return _entry(module).outcome


def credits_of(module: nn.Module) -> list[Credit]:
    return list(_entry(module).credits())


def credits(outcome: "Outcome | None") -> Iterator[Credit]:
    for site in () if isinstance(outcome, str | None) else outcome:
        yield from ((description, path, site.reason) for description, path in site.credits if description)


def summary() -> Summary:
    sites = {name: counts.copy() for name, counts in list(_freed.sites.items())}
    found = Summary(sites, _freed.uncaptured.copy(), _freed.examples.copy())
    for entry in list(_entries.values()):
        found.add(entry)
    return found
