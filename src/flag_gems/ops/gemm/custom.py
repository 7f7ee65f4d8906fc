"""Makes an op of the GEMM template and a user's epilogue."""

from dataclasses import replace
from typing import Any

import torch

from flag_gems.ops.gemm import fused_planner
from flag_gems.ops.gemm.config import from_text
from flag_gems.ops.gemm.template import HOOK_ARGUMENTS, Variation
from flag_gems.runtime.context import Context
from flag_gems.runtime.registry import Op, Provider
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.triton_adapter.generated import kernel_from_source

# Indices wrap round where a tile overhangs, so that an epilogue's loads need no mask. Clamping them would do
# too, but Triton would no longer see that they are contiguous.
_FINISH = """\
def finish_with_function(acc, _twin, row, col, m, n, {slots}, INDEX: tl.constexpr):
    rows = ((row + tl.arange(0, acc.shape[0])) % m).to(INDEX)[:, None]
    cols = ((col + tl.arange(0, acc.shape[1])) % n).to(INDEX)[None, :]
    tile = function(acc, rows, cols, {passed})
    tl.static_assert(tile.numel == acc.numel, "an epilogue must return a tile of acc's shape")
    tl.static_assert(tile.shape[0] == acc.shape[0], "an epilogue must return a tile of acc's shape")
    return tile
"""
_FIRST_VALUE = 5

_ops: dict[Any, Op] = {}


def custom_gemm(function: Any, values: tuple[Any, ...]) -> Op:
    """Takes (a, b, bias, out_dtype, config, *values), and is counted as `gemm`.

    Floats are read at each call. Integers are part of the plan, so that Triton sees what divides a stride.
    """
    floats = tuple(isinstance(value, float) for value in values)
    if (key := (function.fn, floats)) not in _ops:
        _ops[key] = _declared(function, floats)
    return _ops[key]


def _declared(function: Any, floats: tuple[bool, ...]) -> Op:
    source = _FINISH.format(slots=", ".join(HOOK_ARGUMENTS), passed=", ".join(HOOK_ARGUMENTS[: len(floats)]))
    finish = kernel_from_source(source, function=function)

    def plan(
        ctx: Context,
        a: TensorSpec,
        b: TensorSpec,
        bias: TensorSpec | None,
        out_dtype: torch.dtype,
        config: str | None,
        *values: Any,
    ) -> TensorSpec:
        out = ctx.empty(fused_planner.require_product(ctx, a, b, bias, out_dtype), out_dtype)
        tensors = [value for value in values if isinstance(value, TensorSpec)]
        variation = Variation(
            name="custom",
            hooks={"finish": finish},
            values=values,
            moves_tile=any(tensor.numel >= out.numel for tensor in tensors),
            config=from_text(config) or {},  # A tuning table cannot name a function.
        )
        fused_planner.multiply_matrices(ctx, a, b, bias, out, variation)
        return out

    scalars = frozenset(_FIRST_VALUE + place for place, is_float in enumerate(floats) if is_float)
    return replace(fused_planner.gemm, providers=[Provider("flag_gems", plan)], runtime_scalars=scalars)
