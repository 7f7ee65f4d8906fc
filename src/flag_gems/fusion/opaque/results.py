"""What an opaque child returns, learned from one call. A graph is traced on that, and checks it at each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.runtime.tracing import REAL_TYPES, example


class _Sizes(NamedTuple):
    """The product of these dimensions of the call's input."""

    start: int
    stop: int


@dataclass(frozen=True)
class _Tensor:
    sizes: tuple[int | _Sizes, ...]
    dtype: torch.dtype
    device: torch.device
    order: Sequence[int]
    is_contiguous: bool
    requires_grad: bool | None
    """None if it does whenever an input or a parameter does."""

    def shape_for(self, x: Tensor) -> tuple[Any, ...]:
        return tuple(n if isinstance(n, int) else math.prod(x.shape[n.start : n.stop]) for n in self.sizes)

    def needs_grad(self, is_differentiated: bool) -> bool:
        return is_differentiated if self.requires_grad is None else self.requires_grad


Expected = _Tensor | tuple[Any, ...] | None


class Unusable(Exception):
    """With the reason, which follows the child's name."""


def learned(result: Any, x: Tensor, is_differentiated: bool) -> Expected:
    """x is the call's input, whose sizes but the last may change."""
    if result is None or type(result) is tuple:
        return result and tuple(learned(each, x, is_differentiated) for each in result)
    if type(result) not in REAL_TYPES or result.layout != torch.strided or result.is_nested:
        raise Unusable(f"returns a {type(result).__name__}")
    follows = result.requires_grad == is_differentiated and result.is_floating_point()
    return _Tensor(
        tuple(_size(result, dim, x) for dim in range(result.ndim)),
        result.dtype,
        result.device,
        range(result.ndim) if result.is_contiguous() else example(result).order,
        result.is_contiguous(),
        None if follows else result.requires_grad,
    )


def _size(result: Tensor, dim: int, x: Tensor) -> int | _Sizes:
    size, leading = result.shape[dim], x.shape[:-1]
    if dim == result.ndim - 1 and result.ndim <= x.ndim:  # A width.
        return size
    if dim < len(leading) and leading[dim] == size and result.ndim >= x.ndim:
        return _Sizes(dim, dim + 1)
    if size > 1 and dim == 0 and math.prod(leading) == size:
        return _Sizes(0, len(leading))
    last = len(leading) - 1  # The length, as in attention's scores.
    return _Sizes(last, last + 1) if size > 1 and last >= 0 and leading[last] == size else size


def fakes(expected: Expected, x: Tensor, is_differentiated: bool) -> list[Tensor]:
    """Its tensors, under the fake mode of a trace."""
    if not isinstance(expected, _Tensor):
        return [y for each in expected or () for y in fakes(each, x, is_differentiated)]
    options: Any = {"dtype": expected.dtype, "device": expected.device}
    empty = torch.empty_permuted(expected.shape_for(x), tuple(expected.order), **options)
    return [empty.requires_grad_(expected.needs_grad(is_differentiated)).clone()]


def tensors_in(result: Any, expected: Expected, x: Tensor, is_differentiated: bool) -> list[Tensor]:
    """Raises Unusable if the result is not what the graph was traced on."""
    if isinstance(expected, _Tensor):
        if (
            type(result) in REAL_TYPES
            and (result.dtype, result.device) == (expected.dtype, expected.device)
            and result.shape == expected.shape_for(x)
            and result.is_contiguous() == expected.is_contiguous
            and result.requires_grad == expected.needs_grad(is_differentiated)
        ):
            return [result]
    elif expected is None:
        if result is None:
            return []
    elif type(result) is tuple and len(result) == len(expected):
        pairs = zip(result, expected, strict=True)
        return [y for each, own in pairs for y in tensors_in(each, own, x, is_differentiated)]
    raise Unusable("returned something else than before")
