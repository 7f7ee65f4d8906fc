"""`cat`, and so `stack`. A large input is one copy; small ones share a launch."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton.language as tl

from flag_gems.backends import Target
from flag_gems.ops.layout import kernels, workloads
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec, dense_strides
from flag_gems.runtime.triton_adapter.source import kernel_from_source
from flag_gems.templates.conventions import suggested_order, wrap_dim
from flag_gems.templates.jobs import Job, launch_jobs
from flag_gems.templates.mapping import Addresses, As, Inside, Operand, Position, copy, map_elements
from flag_gems.templates.sizes import ALL_DTYPES, ceil_div, gather_cost, power_of_two

_MOST_PARTS = 32
_MOST_SHARED_WORK = 2**20
"""Every lane of a shared launch tries every part, so this bounds elements times parts."""
_FEW_PARTS = 4
_LARGEST_JOB = 2**20
"""Elements. Copying more takes about as long as a launch of its own."""


@declare("cat", aten=("cat", "cat.out"), heavy=False, cases=workloads.cat)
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

    parts = [x for x in parts if x.numel]
    is_packed = len(parts) > _FEW_PARTS and all(x.permute(*out.order).contiguous for x in (*parts, out))
    if is_packed and ctx.index_type(out) == tl.int32:
        _copy_packed(ctx, parts, dim, out)
        return out
    start = 0
    for group in _groups(parts):
        length = sum(x.shape[dim] for x in group)
        if len(group) == 1:
            copy(ctx, group[0], out.narrow(dim, start, length))
        else:
            _join(ctx, group, dim, out.narrow(dim, start, length))
        start += length
    return out


def _copy_packed(ctx: Context, parts: Sequence[TensorSpec], dim: int, out: TensorSpec) -> None:
    """For parts that are laid out as `out` is. Each is then some columns of it, seen as a matrix."""
    rows = math.prod(out.shape[other] for other in out.order[: out.order.index(dim)])
    widths = [x.numel // rows for x in parts]
    is_vectorised = out.aligned and all(width % 16 == 0 for width in widths)
    unit = 16 if is_vectorised else 1
    block = _job_block(is_vectorised, ctx.target)
    shared = {"out": out, "rows": rows, "out_row": sum(widths) // unit, "UNIT": unit, "BLOCK": block}
    # The parts of a `stack` share their width, which leaves room for more of them.
    shared |= {"width": widths[0] // unit} if len(set(widths)) == 1 else {}
    jobs = []
    for x, width, column in zip(parts, widths, itertools.accumulate(widths, initial=0), strict=False):
        if x.numel > _LARGEST_JOB:
            copy(ctx, x, out.view(x.shape, out.strides, column))
            continue
        own = {"x": x, "column": column // unit} | ({} if "width" in shared else {"width": width // unit})
        jobs.append(Job(ceil_div(x.numel, block), own, shared))
    # Few arities, so few compilations.
    most = next((arity for arity in (16, 64) if len(jobs) <= arity), 256)
    launch_jobs(ctx, "part", kernels.copy_part, jobs, most=most)


def _job_block(is_vectorised: bool, target: Target) -> int:
    if target.has_threads:
        return 4 * target.warp_size * (32 if is_vectorised else 8)
    return min(target.max_block // 4 // gather_cost(target), 4096)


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
