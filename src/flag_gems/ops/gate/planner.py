from collections.abc import Sequence
from typing import Any

from flag_gems.ops.gate import cases, kernels, reference
from flag_gems.ops.mapping.operands import As, Constant
from flag_gems.ops.mapping.planner import map_elements
from flag_gems.ops.tile.dtypes import math_dtype
from flag_gems.ops.tile.sizes import ALL_FLOATS
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec


@declare(
    "gated",
    aliases=("silu_and_mul", "gelu_and_mul", "swiglu", "geglu"),
    reference=reference.gated,
    cases=cases.gated,
)
def gated(ctx: Context, gate: TensorSpec, up: TensorSpec, activation: str) -> TensorSpec:
    return _map(ctx, kernels.gated, 1, activation, gate, up)[0]


@declare("gated_backward", reference=reference.gated_backward, cases=cases.gated_backward)
def gated_backward(
    ctx: Context, grad: TensorSpec, gate: TensorSpec, up: TensorSpec, activation: str
) -> tuple[TensorSpec, ...]:
    return _map(ctx, kernels.gated_backward, 2, activation, grad, gate, up)


@declare("clamped_gated", reference=reference.clamped_gated, cases=cases.clamped_gated)
def clamped_gated(
    ctx: Context,
    gate: TensorSpec,
    up: TensorSpec,
    activation: str,
    slope: float,
    gate_max: float,
    up_min: float,
    up_max: float,
    shift: float,
) -> TensorSpec:
    """activation(slope * gate) / slope * (up + shift), of the gate and `up` once they are clamped."""
    numbers = _numbers(gate, slope, gate_max, up_min, up_max, shift)
    return _map(ctx, kernels.clamped_gated, 1, activation, gate, up, numbers=numbers)[0]


@declare(
    "clamped_gated_backward", reference=reference.clamped_gated_backward, cases=cases.clamped_gated_backward
)
def clamped_gated_backward(
    ctx: Context,
    grad: TensorSpec,
    gate: TensorSpec,
    up: TensorSpec,
    activation: str,
    slope: float,
    gate_max: float,
    up_min: float,
    up_max: float,
    shift: float,
) -> tuple[TensorSpec, ...]:
    numbers = _numbers(gate, slope, gate_max, up_min, up_max, shift)
    return _map(ctx, kernels.clamped_gated_backward, 2, activation, grad, gate, up, numbers=numbers)


def _numbers(
    x: TensorSpec, slope: float, gate_max: float, up_min: float, up_max: float, shift: float
) -> list[As]:
    require(slope != 0 and up_min <= up_max, "the slope is zero or the range is empty")
    return [As(number, math_dtype(x.dtype)) for number in (slope, 1 / slope, gate_max, up_min, up_max, shift)]


def _map(
    ctx: Context,
    function: Any,
    results: int,
    activation: str,
    *inputs: TensorSpec,
    numbers: Sequence[As] = (),
) -> tuple[TensorSpec, ...]:
    shape, dtype = inputs[0].shape, inputs[0].dtype
    ctx.require_dtypes(ALL_FLOATS, *inputs)
    require(all((x.shape, x.dtype) == (shape, dtype) for x in inputs), "shapes or dtypes differ")
    require(activation in reference.ACTIVATIONS, "no such activation")
    outputs = [ctx.empty(shape, dtype) for _ in range(results)]
    map_elements(
        ctx,
        function,
        outputs,
        *(As(x, math_dtype(dtype)) for x in inputs),
        *numbers,
        Constant(activation),
        cost=results,
    )
    return tuple(outputs)
