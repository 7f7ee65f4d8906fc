"""Launches `kernels.sample` for tensors of any layout."""

from dataclasses import dataclass
from typing import Any

import torch

from flag_gems.backends import Target
from flag_gems.ops.layout.formats import preserved_strides
from flag_gems.ops.mapping.planner import copy
from flag_gems.ops.random import kernels
from flag_gems.ops.tile.dtypes import triton_dtype
from flag_gems.ops.tile.sizes import ceil_div, power_of_two
from flag_gems.runtime.context import Context
from flag_gems.runtime.overlap import same_elements
from flag_gems.runtime.scalars import DoubleBits, Scalar
from flag_gems.runtime.specs import GeneratorSpec, TensorSpec
from flag_gems.runtime.triton_adapter.hooks import bind_hooks

_RUN = kernels.RUN.value


@dataclass(frozen=True)
class Distribution:
    """The hooks of `kernels.sample`."""

    function: Any = kernels.function
    variates: Any = kernels.variates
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
    groups, rest = divmod(out.numel, 4 * _RUN)
    counters = groups * _RUN + min(rest, _RUN)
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
        PEELED=bool(out.numel % 16) and ctx.target.tiles not in ("interpreter", "cube"),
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
    if target.tiles == "interpreter":
        return power_of_two(counters, most=target.max_block)
    # With four warps a thread has eight counters: 16 bytes of a half type in each run.
    return min(_RUN, target.max_block // 4) * 4 // math.itemsize
