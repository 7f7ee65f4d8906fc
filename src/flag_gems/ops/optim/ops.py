"""Fused Adam, loss scaling, and the norms that gradient clipping takes."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.optim import kernels, workloads
from flag_gems.ops.optim.lists import Row, choose_variant, launch_rows, require_lists
from flag_gems.runtime.context import Context
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import Op
from flag_gems.runtime.specs import DoubleBits, Scalar, TensorSpec, equals, overlap, within
from flag_gems.templates.jobs import Job, launch_jobs
from flag_gems.templates.mapping import contiguous_copy
from flag_gems.templates.sizes import ALL_FLOATS, math_dtype, triton_dtype


def _declare(name: str, decay: str) -> Op:
    @declare(
        name,
        aten=(f"_{name}", f"_{name}.tensor_lr"),
        runtime_scalars=("lr", "beta1", "beta2", "weight_decay", "eps"),
        writes=("params", "grads", "means", "squares", "peaks"),
        cases=workloads.adam,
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
            _require_alike(*updated.values())
            read = {} if grad_scale else {"grad": updated.pop("grad")}
            rows.append(Row(updated, read=read, own={"step": step}, shared=shared[math_dtype(param.dtype)]))
        launch_rows(ctx, "adam", kernels.adam, rows, choose_variant(ctx, params, vectors=1))

    return planner


fused_adam_ = _declare("fused_adam_", decay="l2")
fused_adamw_ = _declare("fused_adamw_", decay="decoupled")

_FACTORS = ("shrink", "l2", "gain1", "beta2", "gain2", "unbias", "eps", "step_size")


def _adam_step_reference(
    params: list[Tensor], grads: list[Tensor], means: list[Tensor], squares: list[Tensor], *options: Any
) -> None:
    shrink, l2, gain1, beta2, gain2, unbias, eps, step_size, maximize = options
    signed: Any = torch._foreach_neg(grads) if maximize else grads
    signed = torch._foreach_add(signed, params, alpha=l2) if l2 else signed
    torch._foreach_mul_(params, shrink)
    torch._foreach_lerp_(means, signed, gain1)
    torch._foreach_mul_(squares, beta2)
    torch._foreach_addcmul_(squares, signed, signed, gain2)
    roots = torch._foreach_sqrt(squares)
    torch._foreach_div_(roots, unbias)
    torch._foreach_add_(roots, eps)
    torch._foreach_addcdiv_(params, means, roots, step_size)


@declare(
    "adam_step",
    reference=_adam_step_reference,
    runtime_scalars=_FACTORS,
    writes=("params", "means", "squares"),
    cases=functools.partial(
        workloads.lists, [*["tensors"] * 4, 0.9999, 0.0, 0.1, 0.999, 0.001, 0.1, 1e-8, -1e-3, False]
    ),
)
def adam_step(
    ctx: Context,
    params: list[TensorSpec],
    grads: list[TensorSpec],
    means: list[TensorSpec],
    squares: list[TensorSpec],
    shrink: Scalar,
    l2: Scalar,
    gain1: Scalar,
    beta2: Scalar,
    gain2: Scalar,
    unbias: Scalar,
    eps: Scalar,
    step_size: Scalar,
    maximize: bool,
) -> None:
    """What torch.optim's default Adam and AdamW compute, from the factors that they work out on the host."""
    require_lists(params, grads, means, squares)
    ctx.require_dtypes(ALL_FLOATS, *params)
    factors = dict(zip(_FACTORS, (shrink, l2, gain1, beta2, gain2, unbias, eps, step_size), strict=True))
    shared = {
        dtype: {role: ctx.number(value, dtype) for role, value in factors.items()}
        | {"MAXIMIZE": maximize, "L2": not equals(l2, 0), "MATH": triton_dtype(dtype)}
        for dtype in {math_dtype(x.dtype) for x in params}
    }
    rows = []
    for param, grad, mean, square in zip(params, grads, means, squares, strict=True):
        _require_alike(param, grad, mean, square)
        # PyTorch's later passes would read the gradient as its earlier ones had changed it.
        require(
            not any(overlap(grad, x) for x in (param, mean, square)), "a gradient overlaps what it updates"
        )
        updated = {"param": param, "mean": mean, "square": square}
        rows.append(Row(updated, read={"grad": grad}, shared=shared[math_dtype(param.dtype)]))
    launch_rows(ctx, "adam_step", kernels.adam_by_steps, rows, choose_variant(ctx, params, vectors=1))


def _require_alike(param: TensorSpec, *others: TensorSpec) -> None:
    alike = all((x.shape, x.dtype) == (param.shape, param.dtype) for x in others)
    require(alike, "a gradient or a moment differs from its parameter in shape or dtype")


@declare(
    "amp_foreach_non_finite_check_and_unscale_",
    aten=("_amp_foreach_non_finite_check_and_unscale_",),
    writes=("grads", "found_inf"),
    cases=workloads.unscale,
)
def unscale(ctx: Context, grads: list[TensorSpec], found_inf: TensorSpec, inv_scale: TensorSpec) -> None:
    if not grads:
        return
    ctx.require_dtypes(ALL_FLOATS, *grads)
    _require_single(torch.float32, found_inf, inv_scale)
    ctx.require_writable(found_inf, inv_scale)
    shared = {"found_inf": found_inf, "inv_scale": inv_scale}
    rows = [Row({"x": x}, shared=shared | {"MATH": triton_dtype(math_dtype(x.dtype))}) for x in grads]
    launch_rows(ctx, "unscale", kernels.unscale, rows, choose_variant(ctx, grads))


@declare(
    "amp_update_scale_",
    aten=("_amp_update_scale_",),
    heavy=False,
    runtime_scalars=("growth", "backoff"),
    writes=("scale", "streak"),
    cases=workloads.update_scale,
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
        kernels.update_scale,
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


_ORDERS = {0: "0", 1: "1", 2: "2", math.inf: "inf", -math.inf: "-inf"}
_PARTIALS_AT_ONCE = 1024


@declare(
    "foreach_norm", aten=("_foreach_norm.Scalar",), cases=functools.partial(workloads.lists, ["tensors", 2])
)
def foreach_norm(
    ctx: Context, tensors: list[TensorSpec], ord: int | float = 2, dtype: torch.dtype | None = None
) -> tuple[TensorSpec, ...]:
    """Partial results are combined in a fixed order, so a norm repeats exactly."""
    require_lists(tensors)
    ctx.require_dtypes(ALL_FLOATS, *tensors, dtype)
    require(not isinstance(ord, bool), "the order is a bool")
    require(all(torch.promote_types(x.dtype, dtype) == dtype for x in tensors if dtype), "dtype= narrows")
    require(0 <= ord < math.inf or all(x.numel for x in tensors), "an empty tensor has no norm of this order")
    outs = [ctx.empty((), dtype or x.dtype) for x in tensors]
    variant = choose_variant(ctx, tensors, vectors=2 if ord in _ORDERS else 1)
    counts = [sum(variant.programs(size) for _, size in variant.pieces(x.numel)) for x in tensors]
    buffers = {
        kind: ctx.empty((sum(counts),), kind) for kind in dict.fromkeys(math_dtype(out.dtype) for out in outs)
    }

    chunks, totals, place = [], [], 0
    for x, out, count in zip(tensors, outs, counts, strict=True):
        partials = buffers[math_dtype(out.dtype)]
        shared = {"partials": partials, "ORDER": _ORDERS.get(ord, "p"), "EXTREME": math.isinf(ord)}
        last = {"root": ctx.number(1 / (ord or 1), partials.dtype), "BLOCK": _PARTIALS_AT_ONCE}
        totals.append(Job(1, {"out": out, "place": place, "count": count}, shared | last))
        shared |= {"p": ctx.number(ord, partials.dtype), **variant.arguments}
        array = x if x.packed else contiguous_copy(ctx, x)
        for start, size in variant.pieces(x.numel):
            own = {"x": array.view((size,), (1,), start), "size": size, "place": place}
            chunks.append(Job(variant.programs(size), own, shared))
            place += variant.programs(size)
    launch_jobs(ctx, "partial_norms", kernels.partial_norms, chunks, variant.warps)
    launch_jobs(ctx, "norms", kernels.norms, totals)
    return tuple(outs)
