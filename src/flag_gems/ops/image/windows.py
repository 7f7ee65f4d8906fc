"""Where the windows of a pooling lie, and how a function is mapped over the planes of an image."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Planner
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.conventions import per_axis
from flag_gems.templates.mapping import Addresses, Inside, Operand, Position, map_elements
from flag_gems.templates.sizes import ceil_div


@dataclass(frozen=True)
class Windows:
    """`count` windows along an axis of `size` elements."""

    size: int = 1
    count: int = 1
    taps: int = 1
    """The most elements in one window."""
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    overlap: int = 1
    """The most windows that span one element."""


def sliding_windows(
    sizes: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Windows, ...]:
    lists = (per_axis(values, len(sizes)) for values in (kernel_size, stride, padding, dilation))
    return tuple(_sliding(*axis, ceil_mode=ceil_mode) for axis in zip(sizes, *lists, strict=True))


def _sliding(size: int, taps: int, stride: int, padding: int, dilation: int, *, ceil_mode: bool) -> Windows:
    require(min(taps, stride, dilation) > 0 <= padding, "a parameter is out of range")
    extent = (taps - 1) * dilation + 1
    require(size + 2 * padding + extent + stride < INT32_LIMIT, "an axis is too long")
    count = (size + 2 * padding - extent + (stride - 1) * ceil_mode) // stride + 1
    if ceil_mode and (count - 1) * stride >= size + padding:
        count -= 1
    require(count > 0, "the output would be empty")
    return Windows(size, count, taps, stride, padding, dilation, min(ceil_div(extent, stride), count))


def adaptive_windows(size: int, count: int) -> Windows:
    """Window j runs from floor(j * size / count) to ceil((j + 1) * size / count)."""
    common = math.gcd(size, count)
    taps, overlap = ceil_div(size + count - common, count or 1), ceil_div(size + count - common, size)
    return Windows(size, count, taps, overlap=overlap)


def each_axis(axes: Sequence[object], *fields: str) -> Iterator[Any]:
    """The first field of every axis, then the second: the order in which the kernels take them."""
    return (getattr(axis, field) for field in fields for axis in axes)


def planes(x: TensorSpec, rank: int, out_rank: int | None = None) -> tuple[Operand, ...]:
    """The plane of x (its last `rank` axes) that each element of the result reads, then its strides."""
    strides = x.expand(x.shape).strides
    return Addresses(x, (*strides[:-rank], *[0] * (out_rank or rank))), *strides[-rank:]


def map_planes(
    ctx: Context, function: Any, outputs: Sequence[TensorSpec], rank: int, *operands: Operand
) -> None:
    """Maps `function(inside, *the element's coordinates in the last rank axes, *operands)`."""
    out = outputs[0]
    coordinates = (Position.along(dim, out.ndim) for dim in range(out.ndim - rank, out.ndim))
    # With channels last, a thread's elements share their coordinates, and so need fewer registers.
    cost = 2 if out.strides[-rank - 1] == 1 else 4
    map_elements(ctx, function, outputs, Inside(), *coordinates, *operands, cost=cost)


def declare_table(rows: Mapping[str, tuple[Planner, Callable[..., Any]]]) -> None:
    """Light ops, by ATen overload. A row such as `col2im.out` stands for the plain overload too."""
    for overload, (planner, cases) in rows.items():
        plain = overload.partition(".")[0]
        aliases = [plain.replace("_with_indices", "")] if "_with_indices" in plain else []
        aten = list(dict.fromkeys([plain, overload]))
        declare(plain.lstrip("_"), aten=aten, aliases=aliases, heavy=False, cases=cases)(planner)
