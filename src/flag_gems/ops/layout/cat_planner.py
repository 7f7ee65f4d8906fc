"""`cat`, and so `stack`. A large input is one copy; small ones share a launch."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from flag_gems.ops.layout import cases
from flag_gems.ops.layout.formats import suggested_order
from flag_gems.ops.mapping.operands import Addresses, As, Inside, Operand, Position
from flag_gems.ops.mapping.planner import copy, map_elements
from flag_gems.ops.tile.dims import wrap_dim
from flag_gems.ops.tile.sizes import ALL_DTYPES, power_of_two
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec, dense_strides
from flag_gems.runtime.triton_adapter.generated import kernel_from_source

_MOST_PARTS = 32
_MOST_SHARED_WORK = 2**20
"""Every lane of a shared launch tries every part, so this bounds elements times parts."""


@declare("cat", aten=("cat", "cat.out"), heavy=False, cases=cases.cat)
def cat(
    ctx: Context, tensors: Sequence[TensorSpec], dim: int = 0, *, out: TensorSpec | None = None
) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, *tensors)
    require(tensors and all(x.ndim for x in tensors), "there is nothing to join, or a tensor is 0-dim")
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    # A tensor of shape (0,) goes with any others: transformers starts its cache with one.
    parts = [x for x in tensors if x.shape != (0,)]
    shape = [0]
    if parts:
        dim = wrap_dim(dim, parts[0].ndim)
        others = {(x.ndim, x.shape[:dim], x.shape[dim + 1 :]) for x in parts}
        require(len(others) == 1, "shapes differ in another dimension")
        shape = [*parts[0].shape[:dim], sum(x.shape[dim] for x in parts), *parts[0].shape[dim + 1 :]]
    orders = set(map(suggested_order, tensors))
    out = ctx.output(out, shape, dtype, dense_strides(shape, orders.pop() if len(orders) == 1 else None))
    ctx.require_writable(out, *tensors)

    start = 0
    for group in _groups([x for x in parts if x.numel]):
        length = sum(x.shape[dim] for x in group)
        if len(group) == 1:
            copy(ctx, group[0], out.narrow(dim, start, length))
        else:
            _join(ctx, group, dim, out.narrow(dim, start, length))
        start += length
    return out


def _groups(parts: Sequence[TensorSpec]) -> Iterator[list[TensorSpec]]:
    group: list[TensorSpec] = []
    for x in parts:
        work = (x.numel + sum(part.numel for part in group)) * (len(group) + 1)
        if group and (len(group) == _MOST_PARTS or work > _MOST_SHARED_WORK or x.dtype != group[0].dtype):
            yield group
            group = []
        group.append(x)
    if group:
        yield group


def _join(ctx: Context, parts: Sequence[TensorSpec], dim: int, out: TensorSpec) -> None:
    arity = power_of_two(len(parts))  # Few arities, so few compilations.
    operands: list[Operand] = []
    start = 0
    for x in parts:
        steps = x.expand(x.shape).strides
        operands += [Addresses(x, steps, -start * steps[dim]), As(start := start + x.shape[dim], torch.int64)]
    operands += operands[-2:] * (arity - len(parts))
    position = Position.along(dim, out.ndim)
    map_elements(ctx, _joined(arity), [out], position, Inside(), *operands, cost=min(arity, 8))


@functools.cache
def _joined(arity: int) -> Any:
    parameters = ", ".join(f"part{i}, end{i}" for i in range(arity))
    lines = [
        f"def joined(position, inside, {parameters}):",
        "value = tl.load(part0, inside & (position < end0))",
    ]
    for i in range(1, arity):
        lines.append(f"own = inside & (position >= end{i - 1}) & (position < end{i})")
        lines.append(f"value = tl.where(own, tl.load(part{i}, own), value)")
    return kernel_from_source("\n    ".join([*lines, "return value\n"]))
