"""A place in a graph where a pattern matched, and what runs there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from flag_gems.fusion.terms import Term


@dataclass(frozen=True)
class Match:
    description: str
    """The fusion's name in reports. Empty for a shortcut, whose refusal is no news and claims no node."""
    op: str
    """Its name in a selection."""
    inputs: Sequence[Term | None]
    outputs: Sequence[Term]
    run: Callable[..., Any]
    """From the inputs' tensors to the outputs', or to None if the original calls must compute them."""
    obstacle: str | None = None
    """Why it cannot be fused, though it is of this kind."""
    also: Sequence[tuple[str, Term]] = ()
    """Other fusions that it includes, each with a term of the layer that it is credited to."""
    writes: Sequence[fx.Node] = ()
    """In-place calls that it replaces."""
    saves: Sequence[Term | None] = ()
    """The inputs and outputs that `run` may save for the backward pass."""
    draws: Sequence[fx.Node] = ()
    """Random calls that `run` makes again, in its order."""
    recipe: Any = None
    """A `projections.Recipe`, if its first output is cheaper to compute again than to save."""


@dataclass(frozen=True)
class Pattern:
    find: Callable[["Graph", Term], Any]
    """Yields the matches that end in a term, best first."""
    hints: frozenset[str]
    """A layer is captured only if its code has one of these names."""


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


class Layout(NamedTuple):
    """What later code can see of a result besides its values."""

    dtype: torch.dtype
    order: list[int] | None
    """The memory order: empty if it is contiguous, and None if nothing depends on it."""
    requires_grad: bool


def call_at(
    site: Site, match: Match, original: Callable[..., Any], layouts: Sequence[Layout]
) -> Callable[..., Any]:
    """What the graph calls. It takes the match's inputs and then whatever else the original calls read."""
    run, count = match.run, len(match.inputs)

    def fused(*arguments: Any) -> Any:
        results = run(*arguments[:count])
        if results is None:
            site.reason = "its kernel declined the call"
            return original(*arguments)
        site.reason = None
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
