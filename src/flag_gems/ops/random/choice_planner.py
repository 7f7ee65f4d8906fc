"""`multinomial` and `randperm`."""

import torch

from flag_gems.ops.mapping.operands import Addresses, As, Inside
from flag_gems.ops.mapping.planner import copy, map_elements
from flag_gems.ops.random import cases
from flag_gems.ops.random import choice_kernels as kernels
from flag_gems.ops.random.distribution_kernels import exponentials
from flag_gems.ops.random.sampling import Distribution, sample
from flag_gems.ops.reduce import reductions
from flag_gems.ops.reduce.template import reduce_into
from flag_gems.ops.scan.planner import running_sum
from flag_gems.ops.sort.planner import sort_rows, topk
from flag_gems.ops.tile.dtypes import math_dtype
from flag_gems.ops.tile.sizes import ALL_FLOATS, NUMERIC
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import GeneratorSpec, TensorSpec

_MOST_CATEGORIES = 2**24
"""PyTorch's limit."""


@declare("multinomial", aten=("multinomial", "multinomial.out"), heavy=False, cases=cases.multinomial)
def multinomial(
    ctx: Context,
    weights: TensorSpec,
    samples: int,
    replacement: bool = False,
    *,
    generator: GeneratorSpec | None = None,
) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, weights)
    require(weights.ndim in (1, 2), "the weights are not a vector or a matrix")
    categories = weights.shape[-1]
    require(0 < categories <= _MOST_CATEGORIES, "there are no categories, or too many")
    require(samples > 0 and (replacement or samples <= categories), "there are no samples, or too many")
    out = ctx.empty((*weights.shape[:-1], samples), torch.int64)
    if out.numel:
        draw = _lottery if replacement and samples > 1 else _race
        rows, drawn = (x if x.ndim == 2 else x.unsqueeze(0) for x in (weights, out))
        draw(ctx, rows, drawn, generator)
    return out


def _race(ctx: Context, weights: TensorSpec, out: TensorSpec, generator: GeneratorSpec | None) -> None:
    """Each category waits an exponential time at the rate of its weight, and the quickest are drawn."""
    rows, samples = out.shape
    speeds = ctx.empty(weights.shape, math_dtype(weights.dtype))
    sample(ctx, Distribution(kernels.speed, exponentials, kernels.check_weight), generator, speeds, weights)
    if samples == 1:
        best, order = ctx.empty((rows, 1), speeds.dtype), ctx.empty((rows, 1), torch.int64)
        reduce_into(ctx, reductions.ARGMAX, speeds, (1,), best, order)
    else:
        best, order = topk.planner(ctx, speeds, samples)
    map_elements(ctx, kernels.winner, [out], order, best.narrow(1, 0, 1), Inside(), checks_indices=True)


def _lottery(ctx: Context, weights: TensorSpec, out: TensorSpec, generator: GeneratorSpec | None) -> None:
    """Each category holds tickets in proportion to its weight, and each sample draws one."""
    (rows, categories), math = weights.shape, math_dtype(weights.dtype)
    heaviest, tickets = ctx.empty((rows, 1), weights.dtype), ctx.empty(weights.shape, torch.int64)
    reduce_into(ctx, reductions.MAX, weights, (1,), heaviest)
    operands = As(weights, math), As(heaviest, math), Inside()
    map_elements(ctx, kernels.tickets, [tickets], *operands, checks_indices=True)
    sums = running_sum(ctx, tickets, 1, torch.int64)
    bits, total = _random_bits(ctx, out.shape, generator), sums.narrow(1, categories - 1, 1)
    search = Addresses(sums, (categories, 0)), Inside(), categories, categories.bit_length()
    map_elements(ctx, kernels.holder, [out], bits, total, *search, cost=4)


@declare("randperm", aten=("randperm.generator_out",), heavy=False, writes=("out",), cases=cases.randperm)
def randperm(ctx: Context, count: int, *, generator: GeneratorSpec | None, out: TensorSpec) -> TensorSpec:
    """The order of random keys. With 62 bits, ties are too rare to bias it."""
    ctx.require_dtypes(NUMERIC, out)
    dtype = out.dtype
    largest = 2 / torch.finfo(dtype).eps if dtype.is_floating_point else torch.iinfo(dtype).max
    require(0 <= count <= largest + 1, "n is negative, or too large for the dtype")
    out = ctx.output(out, (count,), dtype)
    ctx.require_writable(out)
    return copy(ctx, sort_rows(ctx, _random_bits(ctx, out.shape, generator))[1], out) if count else out


def _random_bits(ctx: Context, shape: tuple[int, ...], generator: GeneratorSpec | None) -> TensorSpec:
    return sample(ctx, Distribution(), generator, ctx.empty(shape, torch.int64), math=torch.int64)
