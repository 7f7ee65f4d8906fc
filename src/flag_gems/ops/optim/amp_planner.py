import torch

from flag_gems.ops.optim import amp_kernels, cases
from flag_gems.ops.optim.rows import Row, launch_rows
from flag_gems.ops.optim.tiles import choose_variant
from flag_gems.ops.tile.dtypes import math_dtype, triton_dtype
from flag_gems.ops.tile.sizes import ALL_FLOATS
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.scalars import Scalar
from flag_gems.runtime.specs import TensorSpec


@declare(
    "amp_foreach_non_finite_check_and_unscale_",
    aten=("_amp_foreach_non_finite_check_and_unscale_",),
    writes=("grads", "found_inf"),
    cases=cases.unscale,
)
def unscale(ctx: Context, grads: list[TensorSpec], found_inf: TensorSpec, inv_scale: TensorSpec) -> None:
    if not grads:
        return
    ctx.require_dtypes(ALL_FLOATS, *grads)
    _require_single(torch.float32, found_inf, inv_scale)
    ctx.require_writable(found_inf, inv_scale)
    shared = {"found_inf": found_inf, "inv_scale": inv_scale}
    rows = [Row({"x": x}, shared=shared | {"MATH": triton_dtype(math_dtype(x.dtype))}) for x in grads]
    launch_rows(ctx, "unscale", amp_kernels.unscale, rows, choose_variant(ctx, grads))


@declare(
    "amp_update_scale_",
    aten=("_amp_update_scale_",),
    heavy=False,
    runtime_scalars=("growth", "backoff"),
    writes=("scale", "streak"),
    cases=cases.update_scale,
)
def update_scale(
    ctx: Context,
    scale: TensorSpec,
    streak: TensorSpec,
    found_inf: TensorSpec,
    growth: Scalar,
    backoff: Scalar,
    interval: int,
) -> TensorSpec:
    _require_single(torch.float32, scale, found_inf)
    _require_single(torch.int32, streak)
    ctx.require_writable(scale, streak)
    ctx.launch(
        amp_kernels.update_scale,
        1,
        warps=1,
        scale=scale,
        streak=streak,
        found_inf=found_inf,
        growth=ctx.scalar(growth),
        backoff=ctx.scalar(backoff),
        interval=interval,
    )
    return scale


def _require_single(dtype: torch.dtype, *tensors: TensorSpec) -> None:
    suits = all((x.numel, x.dtype) == (1, dtype) for x in tensors)
    require(suits, f"a scale, flag or counter is not one {str(dtype).removeprefix('torch.')}")
