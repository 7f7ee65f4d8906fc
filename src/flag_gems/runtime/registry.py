"""What is known of each op. Registration, selection, the docs' table and the tools all read it here."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from flag_gems.runtime.stats import Counter
from flag_gems.runtime.torch_adapter import has_kernel, tree_leaves

Planner = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    """A call at a real model's shape, with a TensorSpec for each tensor."""

    label: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    result_dtype: torch.dtype | None = field(default=None, compare=False)
    """One that a chip may lack, if no argument shows it."""

    @property
    def dtypes(self) -> set[str]:
        """Those of its tensors and those that it asks for, named as in `Target.dtypes`."""
        found = (
            getattr(x, "dtype", x) for x in tree_leaves((self.args, dict(self.kwargs), self.result_dtype))
        )
        return {str(dtype).removeprefix("torch.") for dtype in found if isinstance(dtype, torch.dtype)}


@dataclass(frozen=True)
class Provider:
    name: str
    planner: Planner
    from_pack: bool = False
    overloads: tuple[str, ...] = ()
    """The ATen overloads that it takes, if not all of its op's."""


@dataclass(frozen=True)
class Adapter:
    """Serves ATen overloads whose arguments are not the planner's."""

    attempts: Mapping[str, Callable[..., Any]]
    """By overload. Each takes its arguments and `weighs_speed`, and returns None to fall back."""
    layout: str = ""
    """How the dispatch key of a sparse layout begins. With none they are composites: PyTorch makes them of
    other ops, so each is replaced together with its gradient."""

    def keys(self, backend_key: str) -> list[str]:
        return [self.layout + backend_key] if self.layout else [f"Autograd{backend_key}", backend_key]


@dataclass(frozen=True)
class Growth:
    """Calls that differ only in their `sizes` share a plan, whose planner finds those in `ctx.sizes`."""

    constant: tuple[Any, ...]
    """Arguments that say all else about the call."""
    sizes: tuple[int, ...]
    """The length comes first."""


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    providers: list[Provider]
    """Asked in order; one that declines passes the call down."""
    aten: tuple[str, ...]
    """The ATen overloads that it serves."""
    aliases: tuple[str, ...]
    """Shell-style patterns for other names by which a selection means this op."""
    reference: Callable[..., Any]
    """The same computation in PyTorch, with the planner's arguments and results."""
    heavy: bool
    """Light ops cost less than a Python call, so `policy="auto"` may leave them unregistered."""
    runtime_scalars: frozenset[int | str]
    """Positions and names of the arguments that reach the planner as ScalarSpec."""
    writes: frozenset[int | str]
    """Positions and names of the arguments that it may write."""
    cases: Callable[..., Iterable[Case]]
    """From a dtype to calls at real models' shapes; with `tiny=True`, to calls for the interpreter."""
    counter: Counter
    growth: Callable[..., Growth | None] | None = None
    """From the arguments of a call whose shapes will have grown by the next token."""
    is_random: Callable[..., bool] | None = None
    """From a call's arguments to whether PyTorch would draw random numbers for it."""
    backward_arguments: Callable[..., tuple[Any, ...]] | None = None
    """From a call and its results, as specs, to the arguments of the op `<name>_backward`."""
    adapter: Adapter | None = None
    may_do_less: bool = False
    """Whether its planner ever sets `does_less`."""

    @property
    def planner(self) -> Planner:
        """The one that it was declared with, which is asked last."""
        return self.providers[-1].planner

    @property
    def overloads(self) -> tuple[str, ...]:
        """All that it can replace: `aten`, or its adapter's."""
        return tuple(self.adapter.attempts) if self.adapter else self.aten

    @property
    def is_composite(self) -> bool:
        return self.adapter is not None and not self.adapter.layout

    def keys(self, backend_key: str) -> list[str]:
        """The dispatch keys on which it replaces them."""
        return self.adapter.keys(backend_key) if self.adapter else [backend_key]


OPS: dict[str, Op] = {}


def has_overload(overload: str) -> bool:
    """An older torch lacks some of those that our ops declare."""
    return has_kernel(f"aten::{overload}")


def aten_overload(overload: str) -> Any:
    name, _, variant = overload.partition(".")
    return getattr(getattr(torch.ops.aten, name), variant or "default")
