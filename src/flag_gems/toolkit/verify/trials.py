"""Calls with their data, and with what the reference makes of them. All of it is on the CPU."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flag_gems.backends.files import UnknownNameError, not_among
from flag_gems.install.environment import RequestError
from flag_gems.runtime.baseline import Baseline, plain_baseline
from flag_gems.runtime.packs import loading
from flag_gems.runtime.packs.operator import Operator
from flag_gems.runtime.registry import Case, Op
from flag_gems.runtime.specs import TensorSpec, dense_strides
from flag_gems.runtime.torch_adapter import tree_leaves, tree_map_only
from flag_gems.toolkit.comparer import Rounding, allowed_error
from flag_gems.toolkit.packs.installing import open_project

# The ops that a name or a project's folder stands for.


@dataclass(frozen=True)
class Subject:
    op: Op
    baseline: Baseline
    matches_strides: bool = False
    """Whether its results must have the reference's strides, as those of an ATen op must."""


def subjects(name_or_folder: str) -> list[Subject]:
    """A pack's op is tried alone, so that no other provider answers for it."""
    if Path(name_or_folder).expanduser().is_dir() or not name_or_folder.isidentifier():
        declared = loading.declarations(open_project(Path(name_or_folder).expanduser()))
        if not declared:
            raise RequestError(f"the pack in {name_or_folder} has no ops")
        return list(map(_declared, declared))
    from flag_gems.ops.baselines import BASELINES  # It loads the packs, so a project must be opened before.
    from flag_gems.ops.catalog import OPS

    if declaration := loading.DECLARATIONS.get(name_or_folder):
        return list(map(_declared, declaration.with_backward()))
    if name_or_folder not in BASELINES:
        hint = not_among(name_or_folder, [*BASELINES, *loading.DECLARATIONS]).partition(" Accepted")[0]
        advice = hint if hint.endswith("?") else "`flaggems ops` lists the ops"
        raise UnknownNameError(f"{name_or_folder!r} is neither an op nor a folder; {advice}")
    return [Subject(OPS[name_or_folder], BASELINES[name_or_folder])]


def _declared(declaration: Operator) -> Subject:
    op = declaration.alone
    return Subject(op, plain_baseline(op), matches_strides=bool(op.aten))


# Awkward calls, made from an op's tiny case. Sizes that are equal in it are taken to belong together.

_AWKWARD_SIZES = (0, 1, 256, 2051)
"""Nothing; one; whole tiles; a little past whole tiles."""
_MOST_VARIED, _MOST_ELEMENTS = 4, 2**18

VALUES = ("large", "boundary", "non-finite")


@dataclass(frozen=True)
class Variation:
    case: Case
    layout: str = "declared"
    values: str = "ordinary"

    @property
    def tensors(self) -> list[TensorSpec]:
        return tensors_of(self.case)

    def __str__(self) -> str:
        shapes = " ".join(dict.fromkeys(str(list(x.shape)) for x in self.tensors))
        layout = [] if self.layout == "declared" else [self.layout]
        return ", ".join([shapes, *layout, *([] if self.values == "ordinary" else [f"{self.values} values"])])


def tensors_of(case: Case) -> list[TensorSpec]:
    return [x for x in tree_leaves((case.args, dict(case.kwargs))) if isinstance(x, TensorSpec)]


def with_tensors(case: Case, change: Callable[[TensorSpec], Any]) -> Case:
    return Case(case.label, *tree_map_only(TensorSpec, change, (case.args, dict(case.kwargs))))


def _strided(x: TensorSpec) -> TensorSpec:
    return replace(x, strides=tuple(2 * stride for stride in x.strides))


def _transposed(x: TensorSpec) -> TensorSpec:
    return replace(x, strides=dense_strides(x.shape, x.order[::-1]))


def _broadcast(x: TensorSpec) -> TensorSpec:
    return replace(x, strides=(0, *x.strides[1:])) if x.ndim > 1 and x.dtype.is_floating_point else x


def _unaligned(x: TensorSpec) -> TensorSpec:
    return replace(x, address=x.dtype.itemsize % 16)


LAYOUTS = {"strided": _strided, "transposed": _transposed, "broadcast": _broadcast, "unaligned": _unaligned}


def variations(tiny: Case, is_valid: Callable[[Variation], bool], writes: bool) -> Iterator[Variation]:
    """Some may not be valid calls. Layouts and values are varied at a size of several tiles, if that is."""
    sizes = list(dict.fromkeys(size for x in tensors_of(tiny) for size in x.shape if size > 1))
    roomy = _resized(tiny, {size: size + 64 for size in sizes})
    roomy = roomy if _is_small(roomy) and is_valid(Variation(roomy)) else tiny
    cases = [tiny, roomy, _resized(tiny, dict.fromkeys(sizes, 1))]
    cases += [_resized(tiny, {size: new}) for size in sizes[:_MOST_VARIED] for new in _AWKWARD_SIZES]
    distinct = {repr(case): case for case in cases if case is tiny or _is_small(case)}
    yield from map(Variation, distinct.values())
    for layout, change in LAYOUTS.items():
        if (changed := with_tensors(roomy, change)) != roomy and not (writes and layout == "broadcast"):
            yield Variation(changed, layout=layout)
    if any(x.dtype.is_floating_point for x in tensors_of(roomy)):
        yield from (Variation(roomy, values=values) for values in VALUES)


def _is_small(case: Case) -> bool:
    return all(x.numel <= _MOST_ELEMENTS for x in tensors_of(case))


def _resized(case: Case, sizes: Mapping[int, int]) -> Case:
    def change(value: Any, listed: bool = False) -> Any:
        if isinstance(value, TensorSpec):
            shape = tuple(sizes.get(size, size) for size in value.shape)
            return replace(value, shape=shape, strides=dense_strides(shape, value.order))
        if isinstance(value, list | tuple):
            return [change(item, listed=True) for item in value]
        return sizes.get(value, value) if listed and type(value) is int else value  # A list may be a shape.

    kwargs = {name: change(value) for name, value in case.kwargs.items()}
    return Case(case.label, tuple(map(change, case.args)), kwargs)


@dataclass(frozen=True)
class Expected:
    exact: Tensor
    """From the inputs in float64."""
    native: Tensor
    """From the inputs as they are. It has the dtype and the strides to match."""
    allowed: Tensor


@dataclass(frozen=True)
class Trial:
    dtype: str
    variation: Variation
    memory: list[Tensor]
    """For each tensor argument, every element from its first to its last."""
    expected: list[Expected | None]

    def __str__(self) -> str:
        return f"{self.dtype} {self.variation}"


@dataclass(frozen=True)
class Skipped:
    call: str
    reason: str


def call_on(variation: Variation, memory: Sequence[Tensor]) -> Case:
    remaining = iter(memory)
    return with_tensors(variation.case, lambda x: next(remaining).as_strided(x.shape, x.strides))


def outputs(subject: Subject, results: Any, call: Case) -> list[Tensor | None]:
    """What is compared: the results, then the arguments that the op writes."""
    listed = [results] if isinstance(results, Tensor) else list(results or ())
    return [*subject.baseline.comparable(listed, *call.args, **call.kwargs), *written(subject.op, call)]


def written(op: Op, call: Case) -> list[Tensor]:
    places = [*enumerate(call.args), *call.kwargs.items()]
    return [x for x in tree_leaves([x for place, x in places if place in op.writes]) if isinstance(x, Tensor)]


def trials(subject: Subject, dtype: str) -> Iterator[Trial | Skipped]:
    def is_valid(variation: Variation) -> bool:
        return isinstance(_trial(subject, dtype, variation), Trial)

    for tiny in subject.baseline.tiny(getattr(torch, dtype)):
        for variation in variations(tiny, is_valid, writes=bool(subject.op.writes)):
            yield _trial(subject, dtype, variation)


def _trial(subject: Subject, dtype: str, variation: Variation) -> Trial | Skipped:
    generator = torch.Generator().manual_seed(0)
    memory = [_memory(x, place, variation, dtype, generator) for place, x in enumerate(variation.tensors)]

    def reference(change: Callable[[Tensor], Tensor], wide: bool = True) -> list[Tensor | None]:
        call = call_on(variation, [change(x) if x.is_floating_point() else x.clone() for x in memory])
        args, kwargs = tree_map_only(torch.dtype, _widened if wide else lambda x: x, (call.args, call.kwargs))
        return outputs(subject, subject.op.reference(*args, **kwargs), call)

    def jittered(x: Tensor) -> Tensor:
        step = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
        return x.double() * (1 + step * (2 * torch.rand(x.shape, generator=generator).double() - 1))

    try:
        call = call_on(variation, memory)
        subject.baseline.make_valid(*call.args, **call.kwargs)
        if subject.baseline.is_random(*call.args, **call.kwargs):
            return Skipped(f"{dtype} {variation}", "it draws random numbers")
        natives = reference(Tensor.clone, wide=False)
        exacts = reference(lambda x: x.to(torch.float64, copy=True))
        nearby = [reference(jittered) for _ in range(3)]
    except Exception as error:  # A variation need not be a valid call, and a reference may raise anything.
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        return Skipped(f"{dtype} {variation}", f"the reference raised {cause}")
    dtypes = [x.dtype for x in variation.tensors]
    expected = [
        None
        if native is None or exact is None
        else Expected(exact, native, _allowed(exact, native, near, dtypes))
        for native, exact, *near in zip(natives, exacts, *nearby, strict=True)
    ]
    return Trial(dtype, variation, memory, expected)


def _allowed(exact: Tensor, native: Tensor, nearby: Sequence[Any], inputs: Sequence[torch.dtype]) -> Tensor:
    """`nearby` are exact results of inputs that were moved by one rounding of an accumulator."""
    if not native.is_floating_point():
        return torch.zeros(exact.shape, dtype=torch.float64)
    results = torch.stack([x.double() for x in (exact, *nearby) if x.shape == exact.shape])
    moved = (results - results[0]).abs().nan_to_num(nan=0, posinf=0).amax(0)
    return allowed_error(exact, Rounding.of(native.dtype, *inputs), native, moved)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else dtype


def _memory(
    x: TensorSpec, place: int, variation: Variation, dtype: str, generator: torch.Generator
) -> Tensor:
    """The gaps between a strided tensor's elements hold values too, so that a wrong stride shows."""
    if x.dtype == torch.bool:
        return torch.rand(x.span, generator=generator) < 0.7
    if not x.dtype.is_floating_point:
        # Beside other dtypes an integer is likely an index, and these are in range for any dimension.
        least = min((size for other in variation.tensors for size in other.shape if size), default=1)
        low, high = (-9 * x.dtype.is_signed, 10) if x.dtype == getattr(torch, dtype) else (0, min(least, 127))
        return torch.randint(low, high, (x.span,), generator=generator).to(x.dtype)
    values = torch.randn(x.span, generator=generator, dtype=torch.float64)
    limits = torch.finfo(x.dtype)
    planted = {
        "boundary": [0.0, -0.0, 1.0, -1.0, limits.tiny, -limits.tiny, *([limits.max] if place == 0 else [])],
        "non-finite": [torch.nan, torch.inf, -torch.inf],
    }.get(variation.values, [])
    spots = torch.randperm(x.span, generator=generator)[: len(planted)]
    values[spots] = torch.tensor(planted[: len(spots)], dtype=torch.float64)
    return (values * 64 if variation.values == "large" else values).to(x.dtype)
