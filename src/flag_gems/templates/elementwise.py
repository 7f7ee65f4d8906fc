"""Plans one elementwise call as ATen's TensorIterator would run it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import Scalar, ScalarSpec, TensorSpec, fits, same_elements
from flag_gems.templates.conventions import Input, Rule, elementwise_strides, preserved_strides
from flag_gems.templates.mapping import As, Operand, copy, map_elements
from flag_gems.templates.sizes import ALL_DTYPES

_NUMBER = TensorSpec((), (), torch.float64)


def common_dtype(ctx: Context, rule: Rule, inputs: Sequence[Input]) -> torch.dtype:
    ctx.require_dtypes(ALL_DTYPES, *(x for x in inputs if isinstance(x, TensorSpec)))
    common = rule.common_dtype(inputs, ctx.conditions.default_dtype)
    ctx.require_dtypes(rule.dtypes, common)
    return common


def broadcast_shape(tensors: Sequence[TensorSpec]) -> tuple[int, ...]:
    columns = itertools.zip_longest(*(reversed(x.shape) for x in tensors), fillvalue=1)
    sizes = [set(column) - {1} or {1} for column in columns]
    require(all(len(size) == 1 for size in sizes), "shapes do not broadcast")
    return tuple(size.pop() for size in reversed(sizes))


def require_elementwise_writable(ctx: Context, out: TensorSpec, *inputs: TensorSpec) -> None:
    """Each element is read by the lane that then writes it, so `out` may be one of the inputs."""
    ctx.require_writable(out, *(x for x in inputs if not same_elements(x, out)))


def apply(
    ctx: Context,
    function: Any,
    rule: Rule,
    inputs: Sequence[Input],
    parameters: Sequence[Scalar | Operand] = (),
    *,
    out: TensorSpec | None = None,
    condition: TensorSpec | None = None,
    results: int = 1,
    cost: int = 1,
    checks: bool = False,
) -> Any:
    """`function(condition, *inputs, *parameters)`. Only the inputs decide the dtype; numbers among the
    parameters are converted to it. Returns one tensor, or a tuple of `results`.
    """
    common = common_dtype(ctx, rule, inputs)
    compute = rule.compute_dtype(common)
    leading = [] if condition is None else [condition]
    tensors = [*leading, *(x if isinstance(x, TensorSpec) else _NUMBER for x in inputs)]
    shape = broadcast_shape(tensors)
    layouts = tensors
    if ctx.conditions.on_cpu or condition:  # There ATen converts its inputs first, which packs them.
        layouts = [
            x if x is condition or x.dtype == common else x.view(x.shape, preserved_strides(x))
            for x in tensors
        ]
    strides = elementwise_strides(shape, layouts[::-1] if rule.swapped else layouts)

    dtype = torch.bool if rule.result == "bool" else common
    if out is not None and out.dtype != dtype:
        # A half result would have to be rounded twice, as ATen does.
        exact = dtype == torch.bool or dtype == compute
        require(rule.casts_out and exact and torch.can_cast(dtype, out.dtype), "out= has another dtype")
        ctx.require_dtypes(ALL_DTYPES, out)
        dtype = out.dtype
    outputs = [ctx.output(out, shape, dtype, strides) for _ in range(results)]
    if out is not None:
        require_elementwise_writable(ctx, outputs[0], *tensors)

    operands = [
        *leading,
        *(_input(ctx, x, rule, common, compute) for x in inputs),
        *(_parameter(x, compute) for x in parameters),
    ]
    map_elements(ctx, function, outputs, *operands, cost=cost, checks_indices=checks)
    return outputs[0] if results == 1 else tuple(outputs)


def _input(ctx: Context, x: Input, rule: Rule, common: torch.dtype, compute: torch.dtype) -> As:
    if isinstance(x, TensorSpec):
        is_number = x.on_host or (not x.ndim and ctx.conditions.on_cpu)
    else:
        is_number = True
        require(common.is_floating_point or fits(x, common), "a number overflows the dtype")
    keeps_precision = is_number and common.is_floating_point and not rule.rounds_scalars
    return As(x, compute, None if keeps_precision else common)


def _parameter(value: Any, compute: torch.dtype) -> Operand:
    if not isinstance(value, ScalarSpec | int | float):
        return value
    require(fits(value, compute), "a number overflows the dtype")
    return As(value, compute)


# Brings tensors into the layout that a simple kernel assumes, copying only those that lack it.


def elementwise_operands(ctx: Context, *inputs: TensorSpec) -> tuple[TensorSpec, ...]:
    """A result with the first input's dtype and the strides that ATen would give it, then the inputs.

    They are broadcast and laid out alike with no gaps, so one offset finds the same element in each.
    """
    shape = broadcast_shape(inputs)
    out = ctx.empty_strided(shape, elementwise_strides(shape, inputs), inputs[0].dtype)

    def like_out(x: TensorSpec) -> TensorSpec:
        if x.expand(shape).strides == out.expand(shape).strides:
            return x
        return copy(ctx, x, ctx.empty_strided(shape, out.strides, x.dtype))

    return out, *map(like_out, inputs)
