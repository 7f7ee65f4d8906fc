from typing import Any

from flag_gems.ops.optim import adam_kernels, cases
from flag_gems.ops.optim.rows import Row, launch_rows, require_lists
from flag_gems.ops.optim.tiles import choose_variant
from flag_gems.ops.tile.dtypes import math_dtype, triton_dtype
from flag_gems.ops.tile.sizes import ALL_FLOATS
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Op, declare
from flag_gems.runtime.scalars import DoubleBits, Scalar, within
from flag_gems.runtime.specs import TensorSpec, equals


def _declare(name: str, decay: str) -> Op:
    @declare(
        name,
        aten=(f"_{name}", f"_{name}.tensor_lr"),
        runtime_scalars=("lr", "beta1", "beta2", "weight_decay", "eps"),
        writes=("params", "grads", "means", "squares", "peaks"),
        cases=cases.adam,
    )
    def planner(
        ctx: Context,
        params: list[TensorSpec],
        grads: list[TensorSpec],
        means: list[TensorSpec],
        squares: list[TensorSpec],
        peaks: list[TensorSpec],
        steps: list[TensorSpec],
        *,
        lr: Scalar | TensorSpec,
        beta1: Scalar,
        beta2: Scalar,
        weight_decay: Scalar,
        eps: Scalar,
        amsgrad: bool,
        maximize: bool,
        grad_scale: TensorSpec | None = None,
        found_inf: TensorSpec | None = None,
    ) -> None:
        lists = {"param": params, "grad": grads, "mean": means, "square": squares}
        lists |= {"peak": peaks} if amsgrad else {}
        require_lists(*lists.values(), steps)
        require(amsgrad or not peaks, "max_exp_avg_sqs is given without amsgrad")
        require(within(beta1, 0, 1) and within(beta2, 0, 1), "a beta is outside [0, 1]")
        lr_tensor = lr if isinstance(lr, TensorSpec) and not lr.on_host else None
        singles = [x for x in (*steps, lr_tensor, grad_scale, found_inf) if x]
        require(all(x.numel == 1 for x in singles), "a step, rate, scale or flag is not one number")
        ctx.require_dtypes(ALL_FLOATS, *params, *singles)

        options: dict[str, Any] = {
            "lr_tensor": lr_tensor,
            "beta1_bits": ctx.scalar(beta1, DoubleBits),
            "beta2_bits": ctx.scalar(beta2, DoubleBits),
            "grad_scale": grad_scale,
            "found_inf": found_inf,
            "MAXIMIZE": maximize,
            "DECAY": "none" if equals(weight_decay, 0) else decay,
        }
        numbers = {"beta1": beta1, "beta2": beta2, "weight_decay": weight_decay, "eps": eps}
        shared = {
            dtype: options
            | {role: ctx.number(value, dtype) for role, value in numbers.items()}
            | {"lr": None if lr_tensor else ctx.number(lr, dtype), "MATH": triton_dtype(dtype)}
            for dtype in {math_dtype(x.dtype) for x in params}
        }
        rows = []
        for place, (param, step) in enumerate(zip(params, steps, strict=True)):
            updated = {role: tensors[place] for role, tensors in lists.items()}
            alike = all((x.shape, x.dtype) == (param.shape, param.dtype) for x in updated.values())
            require(alike, "a gradient or a moment differs from its parameter in shape or dtype")
            read = {} if grad_scale else {"grad": updated.pop("grad")}
            rows.append(Row(updated, read=read, own={"step": step}, shared=shared[math_dtype(param.dtype)]))
        launch_rows(ctx, "adam", adam_kernels.adam, rows, choose_variant(ctx, params, vectors=1))

    return planner


fused_adam_ = _declare("fused_adam_", decay="l2")
fused_adamw_ = _declare("fused_adamw_", decay="decoupled")
