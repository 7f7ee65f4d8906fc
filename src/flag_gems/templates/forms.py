"""One planner serves an ATen op's plain, in-place and `out=` overloads. This adapts it to each.

A planner with an `out` parameter is handed what the overload writes: a tensor, or a tuple of them. Any other
planner writes there in place of the buffer that it asked for, or, where the layout differs, through a copy.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Op, Planner, Provider, aten_overload
from flag_gems.runtime.specs import TensorSpec, overlap, same_elements
from flag_gems.runtime.torch_adapter import schema_of
from flag_gems.templates.mapping import copy


def is_in_place(overload: str) -> bool:
    return overload.partition(".")[0].endswith("_")


@functools.cache
def form(op: Op, overload: str) -> Op:
    """`op` as it is called with this overload's arguments. The two share a name and a count."""
    arguments = schema_of(aten_overload(overload)).arguments
    outs = tuple(argument.name for argument in arguments if argument.is_out)
    in_place = is_in_place(overload) and not is_in_place(op.aten[0])
    written = (
        argument.name if argument.kwarg_only else position
        for position, argument in enumerate(arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    providers: Any = _AdaptedProviders(op.providers, outs, in_place)
    seeded = torch.Tag.nondeterministic_seeded in aten_overload(overload).tags
    return replace(
        op,
        providers=providers,
        aten=(overload,),
        writes=op.writes.union(written),
        is_random=(lambda *args: True) if seeded else None,
    )


@dataclass(frozen=True)
class _AdaptedProviders(Sequence[Provider]):
    """A view, so that a provider who joins the op later serves its overloads too."""

    providers: list[Provider]
    out_names: Sequence[str]
    in_place: bool

    def __len__(self) -> int:
        return len(self.providers)

    def __getitem__(self, index: Any) -> Any:
        own = self.providers[index]
        return replace(own, planner=_adapted(own.planner, self.out_names, self.in_place))


def _adapted(planner: Planner, out_names: Sequence[str], in_place: bool) -> Planner:
    @functools.wraps(planner)
    def plan(ctx: Context, *args: Any, **kwargs: Any) -> Any:
        outs = args[:1] if in_place else tuple(kwargs.pop(name) for name in out_names)
        require(not any(isinstance(x, complex) for x in _leaves(args, kwargs)), "a scalar is complex")
        _require_tensors(planner, args)
        if not outs:
            return planner(ctx, *args, **kwargs)
        if "out" in inspect.signature(planner).parameters:
            results = planner(ctx, *args, **kwargs, out=outs if len(outs) > 1 else outs[0])
        else:
            results = _redirected(ctx, planner, args, kwargs, outs, in_place)
        require(not in_place or results.shape == args[0].shape, "the result has another shape than self")
        return results

    return plan


def _require_tensors(planner: Planner, args: Sequence[Any]) -> None:
    """ATen's own kernels wrap numbers for other overloads, and those reach Python as numbers again."""
    _, *parameters = inspect.signature(planner).parameters.values()
    for parameter, value in zip(parameters, args, strict=False):
        is_number = isinstance(value, bool | int | float)
        require(not (is_number and parameter.annotation is TensorSpec), "a number stands for a tensor")


def _leaves(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    for value in (*args, *kwargs.values()):
        yield from value if isinstance(value, list | tuple) else (value,)


def _as_tuple(results: Any) -> tuple[TensorSpec, ...]:
    return results if isinstance(results, tuple) else (results,)


def _redirected(
    ctx: Context,
    planner: Planner,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    outs: Sequence[TensorSpec],
    in_place: bool,
) -> Any:
    inputs = [x for x in _leaves(args, kwargs) if isinstance(x, TensorSpec)]
    dry_run = ctx.dry_run()
    targets: list[TensorSpec] = []
    for given, result in zip(outs, _as_tuple(planner(dry_run, *args, **kwargs)), strict=True):
        out = ctx.output(given, result.shape, result.dtype, result.strides)
        others = [x for x in inputs if not (in_place and (x.slot == out.slot or same_elements(x, out)))]
        ctx.require_writable(out, *others, *targets)
        targets.append(out)
        same_layout = out.expand(out.shape).strides == result.expand(out.shape).strides
        is_read = in_place or any(overlap(out, x) for x in inputs)
        if same_layout and out.aligned and not is_read and result in dry_run.requested:
            ctx.redirected[dry_run.requested.index(result)] = out.view(result.shape, result.strides)
    for out, result in zip(targets, _as_tuple(planner(ctx, *args, **kwargs)), strict=True):
        if result.slot != out.slot:
            copy(ctx, result, out)
    return tuple(targets) if len(targets) > 1 else targets[0]
