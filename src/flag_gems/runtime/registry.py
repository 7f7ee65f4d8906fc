"""Op declarations. Registration, selection, the docs' table and the tools' op lists all derive from them."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from flag_gems.runtime.stats import Counter, counter

Planner = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    """A call at a real model's shape, with a TensorSpec for each tensor."""

    label: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def dtypes(self) -> set[str]:
        """Those of its tensors and those that it asks for, named as in `Target.dtypes`."""
        found = (getattr(x, "dtype", x) for x in tree_leaves((self.args, dict(self.kwargs))))
        return {str(dtype).removeprefix("torch.") for dtype in found if isinstance(dtype, torch.dtype)}


@dataclass(frozen=True)
class Provider:
    name: str
    planner: Planner
    from_pack: bool = False
    overloads: tuple[str, ...] = ()
    """The ATen overloads that it takes, if not all of its op's."""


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
    is_decoding: Callable[..., bool] | None = None
    """From a call's arguments to whether its shapes will have grown by the next token."""
    is_random: Callable[..., bool] | None = None
    """From a call's arguments to whether PyTorch would draw random numbers for it."""
    backward_arguments: Callable[..., tuple[Any, ...]] | None = None
    """From a call's results and arguments, as specs, to the arguments of the op `<name>_backward`."""
    may_do_less: bool = False
    """Whether its planner ever sets `does_less`."""

    @property
    def planner(self) -> Planner:
        """The one that it was declared with, which is asked last."""
        return self.providers[-1].planner


OPS: dict[str, Op] = {}


def aten_overload(overload: str) -> Any:
    name, _, variant = overload.partition(".")
    return getattr(getattr(torch.ops.aten, name), variant or "default")


def _in_aten(aten: Sequence[str]) -> Callable[..., Any]:
    """The first overload, or the sibling that takes these arguments, as for a number in a tensor's place."""

    def reference(*args: Any, **kwargs: Any) -> Any:
        first = aten_overload(aten[0])
        try:
            return first(*args, **kwargs)
        except RuntimeError as error:
            if "Declaration: aten::" not in str(error):
                raise
        return first.overloadpacket(*args, **kwargs)

    return reference


def declare(
    name: str,
    *,
    reference: Callable[..., Any] | None = None,
    aten: Sequence[str] = (),
    aliases: Sequence[str] = (),
    heavy: bool = True,
    runtime_scalars: Sequence[str | int] = (),
    writes: Sequence[str] = (),
    cases: Callable[..., Iterable[Case]] = lambda dtype, tiny=False: (),
    is_decoding: Callable[..., bool] | None = None,
    is_random: Callable[..., bool] | None = None,
    backward_arguments: Callable[..., tuple[Any, ...]] | None = None,
    may_do_less: bool = False,
) -> Callable[[Planner], Op]:
    """Turns a planner, `planner(ctx, *the op's arguments)`, into a registered op.

    The reference defaults to the first ATen overload, whose arguments the planner takes.
    """

    def register(planner: Planner) -> Op:
        parameters = list(inspect.signature(planner).parameters)[1:]

        def locate(names: Sequence[str | int]) -> frozenset[int | str]:
            return frozenset([*names, *(parameters.index(name) for name in names if name in parameters)])

        OPS[name] = Op(
            name=name,
            providers=[Provider("flag_gems", planner)],
            aten=tuple(aten),
            aliases=tuple(aliases),
            reference=reference or _in_aten(aten),
            heavy=heavy,
            runtime_scalars=locate(runtime_scalars),
            writes=locate(writes),
            cases=cases,
            counter=counter(name),
            is_decoding=is_decoding,
            is_random=is_random,
            backward_arguments=backward_arguments,
            may_do_less=may_do_less,
        )
        return OPS[name]

    return register
