"""Awkward calls, made from an op's tiny case. Sizes that are equal in it are taken to belong together."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.utils._pytree import tree_leaves, tree_map_only

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec, dense_strides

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
