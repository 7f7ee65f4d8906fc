"""A place in a graph where a pattern matched, and what runs there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from flag_gems.fusion.terms import Term
from flag_gems.runtime import calls


@dataclass(frozen=True)
class Match:
    description: str
    """The fusion's name in reports. Empty for a shortcut, whose refusal is no news and claims no node."""
    op: str
    """Its name in a selection."""
    inputs: Sequence[Term | None]
    outputs: Sequence[Term]
    run: Callable[..., Any]
    """From the inputs' tensors to the outputs', or to `Unfused`, or to None if its kernel declines."""
    obstacle: str | None = None
    """Why it cannot be fused, though it is of this kind."""
    also: Sequence[tuple[str, Term]] = ()
    """Other fusions that it includes, each with a term of the layer that it is credited to."""
    follows: Sequence[tuple[str, Term]] = ()
    """Likewise, those that it runs first, and that are fused even where it is `Unfused`."""
    writes: Sequence[fx.Node] = ()
    """In-place calls that it replaces."""
    saves: Sequence[Term | None] = ()
    """The inputs and outputs that `run` may save for the backward pass."""
    draws: Sequence[fx.Node] = ()
    """Random calls that `run` makes again, in its order."""
    producer: Any = None
    """A linear layer's `Producer`, if its first output is cheaper to compute again than to save."""
    fp8_producer: Callable[..., Any] | None = None
    """Makes the `Producer` for a layer in FP8, if that is another."""
    fp8_site: "Site | None" = None
    """Says whether its matmuls ran in FP8. `run` keeps it up to date."""


class Unfused(NamedTuple):
    """What a match's `run` gives where it has computed its outputs call by call."""

    reason: str
    results: Sequence[Tensor]


@dataclass(frozen=True)
class Pattern:
    find: Callable[["Graph", Term], Any]
    """Yields the matches that end in a term, best first."""
    hints: frozenset[str]
    """A layer is traced only if its code calls a function with one of some pattern's names."""
    may_be_in: Callable[[nn.Module], bool] = lambda module: False
    """Or if this holds, for a computation that shows in a module's parameters."""


@dataclass(frozen=True)
class Graph:
    """What a pattern may ask beyond the term that it is given."""

    terms: dict[fx.Node, Term]
    ops: frozenset[str]
    """Those that are selected."""


@dataclass(eq=False)
class Site:
    credits: Sequence[tuple[str, str]]
    """Each fusion's description, and the path to its module from the captured one."""
    reason: str | None = None
    """Why the original calls ran, the last time."""
    shares_a_call: bool = False
    """With the site before it."""
    calls: str | None = None
    """In place of a fusion, the path to an opaque child, which accounts for itself."""


class Layout(NamedTuple):
    """What later code can see of a result besides its values."""

    dtype: torch.dtype
    order: list[int] | None
    """The memory order: empty if it is contiguous, and None if nothing depends on it."""
    requires_grad: bool


def call_at(
    sites: Sequence[Site],
    match: Match,
    original: Callable[..., Any],
    layouts: Sequence[Layout],
    packs: Mapping[str, str],
) -> Callable[..., Any]:
    """What the graph calls. It takes the match's inputs and then whatever else the original calls read.

    `sites` are the match's own and that of what it `follows`. `packs` provide ops among the original calls.
    """
    run, count, site, earlier = match.run, len(match.inputs), sites[0], sites[-1]

    def fused(*arguments: Any) -> Any:
        taken = next((op for op in packs if op in calls.settings.patched), None) if packs else None
        if (results := None if taken else run(*arguments[:count])) is None:
            site.reason = earlier.reason = (
                f"the pack {packs[taken]} provides its {taken}; exclude that op to fuse"
                if taken
                else "its kernel declined the call"
            )
            return original(*arguments)
        site.reason = earlier.reason = None
        if type(results) is Unfused:
            site.reason, results = results
        return [_conformed(x, *layout) for x, layout in zip(results, layouts, strict=False)]

    return fused


def _conformed(x: Tensor, dtype: torch.dtype, order: list[int] | None, requires_grad: bool) -> Tensor:
    if not requires_grad and x.requires_grad:  # An autograd function ties each result to every input.
        x = x.detach()
    if x.dtype != dtype:
        x = x.to(dtype)
    if order is None:
        return x
    if not order:
        return x.contiguous()
    laid_out = x.permute(order)
    return (
        x if laid_out.is_contiguous() else laid_out.contiguous().permute([*map(order.index, range(x.ndim))])
    )
