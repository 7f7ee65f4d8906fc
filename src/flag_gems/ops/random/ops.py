"""Random fills, dropout, `multinomial` and `randperm`."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch

from flag_gems.backends import Target
from flag_gems.ops.random import kernels, workloads
from flag_gems.ops.reduce.scan_ops import running_sum
from flag_gems.ops.sorting.ops import sort_rows, topk
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import (
    DoubleBits,
    GeneratorSpec,
    Scalar,
    TensorSpec,
    equals,
    same_elements,
    within,
)
from flag_gems.runtime.triton_adapter.source import bind_hooks
from flag_gems.templates import reduction
from flag_gems.templates.conventions import elementwise_strides, preserved_strides, suggested_order
from flag_gems.templates.elementwise import broadcast_shape
from flag_gems.templates.mapping import Addresses, As, Inside, copy, fill, map_elements
from flag_gems.templates.reduction import reduce_into
from flag_gems.templates.sizes import (
    ALL_DTYPES,
    ALL_FLOATS,
    NUMERIC,
    ceil_div,
    math_dtype,
    power_of_two,
    triton_dtype,
)

# Launches `kernels.sample` for tensors of any layout.


@dataclass(frozen=True)
class Distribution:
    """The hooks of `kernels.sample`."""

    function: Any = field(default_factory=lambda: kernels.function)
    variates: Any = field(default_factory=lambda: kernels.variates)
    check: Any = None
    """Asserts on the operands that are tensors, whose values no planner sees."""


def sample(
    ctx: Context,
    distribution: Distribution,
    generator: GeneratorSpec | None,
    out: TensorSpec,
    x: TensorSpec | Scalar = 0,
    y: TensorSpec | Scalar = 0,
    *,
    math: torch.dtype | None = None,
    kept: TensorSpec | None = None,
) -> TensorSpec:
    """Values are dealt in memory order. Tensors with gaps or with another layout go through a copy."""
    tensors = [operand for operand in (x, y) if isinstance(operand, TensorSpec)]
    ctx.require_writable(out, *(operand for operand in tensors if not same_elements(operand, out)))
    if not out.numel:
        return out
    math = math or (
        torch.float64 if any(t.dtype == torch.float64 for t in (out, *tensors)) else torch.float32
    )
    array = out if out.packed else ctx.empty_strided(out.shape, preserved_strides(out), out.dtype)
    operands: dict[str, Any] = {"y_bits": ctx.scalar(y, DoubleBits) if kept else None}
    for role, operand in (("x", x), ("y", y)):
        if isinstance(operand, TensorSpec):
            operands |= {role: _laid_out(ctx, operand, array), f"{role}_value": None}
        else:
            operands |= {role: None, f"{role}_value": ctx.number(operand, math)}

    checked = distribution.check is not None and (operands["y"] or operands["x"]) is not None
    hooks = {"function": distribution.function, "variates": distribution.variates}
    hooks |= {"check": distribution.check} if checked else {}
    run = kernels.RUN.value
    groups, rest = divmod(out.numel, 4 * run)
    counters = groups * run + min(rest, run)
    block = _block(ctx.target, counters, math)
    ctx.launch(
        bind_hooks(kernels.sample, **hooks),
        ceil_div(counters, block),
        checks_indices=checked,
        seed=ctx.seed(generator),
        out=_flat(array),
        kept=kept and _flat(kept),
        **operands,
        count=out.numel,
        BLOCK=block,
        # Triton widens a masked access only if the bound is a multiple of 16.
        PEELED=bool(out.numel % 16) and ctx.target.has_threads,
        MATH=triton_dtype(math),
        INDEX=ctx.index_type(_flat(array)),
    )
    return out if array is out else copy(ctx, array, out)


def _flat(x: TensorSpec) -> TensorSpec:
    return x.view((x.numel,), (1,))


def _laid_out(ctx: Context, x: TensorSpec, model: TensorSpec) -> TensorSpec:
    if x.on_host or x.expand(model.shape).strides != model.expand(model.shape).strides:
        x = copy(ctx, x, ctx.empty_strided(model.shape, model.strides, x.dtype))
    return _flat(x)


def _block(target: Target, counters: int, math: torch.dtype) -> int:
    if target.sizes_tiles_per_call:
        return power_of_two(counters, most=target.max_block)
    # With four warps a thread has eight counters: 16 bytes of a half type in each run.
    return min(kernels.RUN.value, target.max_block // 4) * 4 // math.itemsize


@declare(
    "uniform_",
    aten=("uniform_",),
    heavy=False,
    writes=("x",),
    cases=functools.partial(workloads.matrices, ["tensor", -0.1, 0.1]),
)
def uniform_(
    ctx: Context,
    x: TensorSpec,
    low: float = 0.0,
    high: float = 1.0,
    *,
    generator: GeneratorSpec | None = None,
) -> TensorSpec:
    """The bounds are part of the key, since only their values tell whether they are in order."""
    ctx.require_dtypes(ALL_FLOATS, x)
    largest = torch.finfo(x.dtype).max
    require(-largest <= low <= high <= largest and high - low <= largest, "the bounds do not suit the dtype")
    return sample(ctx, Distribution(kernels.uniform), generator, x, low, high)


@declare(
    "normal_",
    aten=("normal_",),
    heavy=False,
    runtime_scalars=("mean", "std"),
    writes=("x",),
    cases=functools.partial(workloads.matrices, ["tensor", 0.0, 0.02]),
)
def normal_(
    ctx: Context,
    x: TensorSpec,
    mean: Scalar = 0.0,
    std: Scalar = 1.0,
    *,
    generator: GeneratorSpec | None = None,
) -> TensorSpec:
    return _normal(ctx, x, mean, std, generator)


@declare(
    "normal",
    aten=[
        f"normal.{operands}{form}"
        for operands in ("Tensor_float", "float_Tensor", "Tensor_Tensor")
        for form in ("", "_out")
    ],
    heavy=False,
    runtime_scalars=("mean", "std"),
    reference=torch.normal,
    cases=functools.partial(workloads.matrices, ["tensor", "tensor"]),
)
def normal(
    ctx: Context,
    mean: TensorSpec | Scalar,
    std: TensorSpec | Scalar = 1.0,
    *,
    generator: GeneratorSpec | None = None,
    out: TensorSpec | None = None,
) -> TensorSpec:
    tensors = [x for x in (mean, std) if isinstance(x, TensorSpec)]
    ctx.require_dtypes(ALL_DTYPES, *tensors)
    # PyTorch broadcasts the means with `out=` itself, where std is a number.
    shape = broadcast_shape([*tensors, out] if out and not isinstance(std, TensorSpec) else tensors)
    return _normal(ctx, ctx.output(out, shape, (out or tensors[0]).dtype), mean, std, generator)


def _normal(
    ctx: Context,
    x: TensorSpec,
    mean: TensorSpec | Scalar,
    std: TensorSpec | Scalar,
    generator: GeneratorSpec | None,
) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, x)
    require(isinstance(std, TensorSpec) or within(std, 0), "std is negative")
    check = kernels.check_std if isinstance(std, TensorSpec) else None
    return sample(ctx, Distribution(kernels.normal, kernels.gaussians, check), generator, x, mean, std)


@declare(
    "exponential_",
    aten=("exponential_",),
    heavy=False,
    runtime_scalars=("rate",),
    writes=("x",),
    cases=functools.partial(workloads.matrices, ["tensor"]),
)
def exponential_(
    ctx: Context, x: TensorSpec, rate: Scalar = 1.0, *, generator: GeneratorSpec | None = None
) -> TensorSpec:
    ctx.require_dtypes(ALL_FLOATS, x)
    require(within(rate, 0) and not equals(rate, 0), "the rate is not positive")
    return sample(ctx, Distribution(kernels.exponential, kernels.exponentials), generator, x, rate)


@declare(
    "bernoulli_",
    aten=("bernoulli_.float", "bernoulli_.Tensor"),
    heavy=False,
    runtime_scalars=("p",),
    writes=("x",),
    cases=functools.partial(workloads.matrices, ["tensor", 0.9]),
)
def bernoulli_(
    ctx: Context, x: TensorSpec, p: TensorSpec | Scalar = 0.5, *, generator: GeneratorSpec | None = None
) -> TensorSpec:
    return _bernoulli(ctx, x, p, generator)


@declare(
    "bernoulli",
    aten=("bernoulli", "bernoulli.out"),
    heavy=False,
    cases=functools.partial(workloads.matrices, ["tensor"]),
)
def bernoulli(
    ctx: Context, p: TensorSpec, *, generator: GeneratorSpec | None = None, out: TensorSpec | None = None
) -> TensorSpec:
    return _bernoulli(ctx, ctx.output(out, p.shape, (out or p).dtype), p, generator)


def _bernoulli(
    ctx: Context, out: TensorSpec, p: TensorSpec | Scalar, generator: GeneratorSpec | None
) -> TensorSpec:
    ctx.require_dtypes(ALL_DTYPES, out)
    if isinstance(p, TensorSpec):
        ctx.require_dtypes(ALL_FLOATS, p)
        require(p.broadcasts_to(out.shape), "p does not broadcast to self")
    else:
        require(within(p, 0, 1), "p is not a probability")
    return sample(ctx, Distribution(kernels.bernoulli, check=kernels.check_probability), generator, out, p)


@declare(
    "native_dropout",
    aten=("native_dropout",),
    heavy=False,
    runtime_scalars=("p",),
    cases=functools.partial(workloads.matrices, ["tensor", 0.1, True]),
)
def native_dropout(
    ctx: Context, x: TensorSpec, p: Scalar, train: bool | None
) -> tuple[TensorSpec, TensorSpec]:
    on_cpu, strides = ctx.conditions.on_cpu, preserved_strides(x)
    unchanged = train is False or not x.numel
    ctx.require_dtypes(ALL_DTYPES if unchanged else ALL_FLOATS, x)
    out = ctx.empty_strided(x.shape, strides, x.dtype)
    kept = ctx.empty_strided(x.shape, strides, x.dtype if on_cpu and not x.numel else torch.bool)
    if unchanged:
        return copy(ctx, x, out), fill(ctx, kept, True)
    require(within(p, 0, 1), "p is not a probability")
    if equals(p, 1) and not on_cpu:
        return fill(ctx, out, 0), fill(ctx, kept, False)
    return sample(ctx, Distribution(), None, out, x, p, kept=kept), kept


@declare(
    "native_dropout_backward",
    aten=("native_dropout_backward",),
    heavy=False,
    runtime_scalars=("scale",),
    cases=functools.partial(workloads.matrices, ["tensor", "mask", 1.25]),
)
def native_dropout_backward(ctx: Context, grad: TensorSpec, kept: TensorSpec, scale: Scalar) -> TensorSpec:
    require(kept.broadcasts_to(grad.shape), "the mask does not broadcast to the gradient")
    if ctx.conditions.on_cpu:
        ctx.require_dtypes(ALL_DTYPES, grad, kept)
        require(kept.dtype in (torch.bool, grad.dtype), "the mask has another dtype")
        dtype = grad.dtype if grad.dtype.is_floating_point else ctx.conditions.default_dtype
        out = ctx.empty_strided(grad.shape, elementwise_strides(grad.shape, [grad, kept]), dtype)
    else:
        ctx.require_dtypes(ALL_FLOATS, grad)
        require(kept.dtype == torch.bool, "the mask is not bool")
        out = ctx.empty(grad.shape, grad.dtype, suggested_order(grad))
    operands = (As(operand, math_dtype(out.dtype)) for operand in (grad, kept, scale))
    map_elements(ctx, kernels.dropout_backward, [out], *operands)
    return out


# `multinomial` and `randperm`.

_MOST_CATEGORIES = 2**24
"""PyTorch's limit."""


@declare("multinomial", aten=("multinomial", "multinomial.out"), heavy=False, cases=workloads.multinomial)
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
    sample(
        ctx,
        Distribution(kernels.speed, kernels.exponentials, kernels.check_weight),
        generator,
        speeds,
        weights,
    )
    if samples == 1:
        best, order = ctx.empty((rows, 1), speeds.dtype), ctx.empty((rows, 1), torch.int64)
        reduce_into(ctx, reduction.ARGMAX, speeds, (1,), best, order)
    else:
        best, order = topk.planner(ctx, speeds, samples)
    map_elements(ctx, kernels.winner, [out], order, best.narrow(1, 0, 1), Inside(), checks_indices=True)


def _lottery(ctx: Context, weights: TensorSpec, out: TensorSpec, generator: GeneratorSpec | None) -> None:
    """Each category holds tickets in proportion to its weight, and each sample draws one."""
    (rows, categories), math = weights.shape, math_dtype(weights.dtype)
    heaviest, tickets = ctx.empty((rows, 1), weights.dtype), ctx.empty(weights.shape, torch.int64)
    reduce_into(ctx, reduction.MAX, weights, (1,), heaviest)
    operands = As(weights, math), As(heaviest, math), Inside()
    map_elements(ctx, kernels.tickets, [tickets], *operands, checks_indices=True)
    sums = running_sum(ctx, tickets, 1, torch.int64)
    bits, total = _random_bits(ctx, out.shape, generator), sums.narrow(1, categories - 1, 1)
    search = Addresses(sums, (categories, 0)), Inside(), categories, categories.bit_length()
    map_elements(ctx, kernels.holder, [out], bits, total, *search, cost=4)


@declare("randperm", aten=("randperm.generator_out",), heavy=False, writes=("out",), cases=workloads.randperm)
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
