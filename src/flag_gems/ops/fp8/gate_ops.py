"""The gate between FP8 matmuls. It writes their operands, and keeps its inputs for backward in FP8.

`clamp` is empty, or holds `clamped_gated`'s five numbers.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.ops.fp8 import gate_kernels, workloads
from flag_gems.ops.fp8.rows import attach, empty_rows, only_in_fp8, require_rows, rows_reference
from flag_gems.ops.gate import ops as gates
from flag_gems.ops.linear.projections import Producer
from flag_gems.ops.quantized.scalings import dequantize
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.mapping import as_matrix, contiguous
from flag_gems.templates.rows import RowProblem, RowVariant, candidates, default_variant
from flag_gems.templates.sizes import FLOATS, ceil_div

Maybe = TensorSpec | None


def _product(gate: Tensor, up: Tensor, activation: str, clamp: Sequence[float]) -> Tensor:
    if clamp:
        return gates.clamped_gated_reference(gate, up, activation, *clamp)
    return gates.gated_reference(gate, up, activation)


def _reference(
    gate: Tensor, up: Tensor, activation: str, clamp: Sequence[float], unquantized: bool, saves: bool
) -> tuple[Any, ...]:
    product = _product(gate.float(), up.float(), activation, clamp).to(gate.dtype)
    saved = rows_reference(torch.cat([gate, up], -1), saves)
    return product if unquantized else None, *rows_reference(product), *saved


def from_saved(
    grad: Tensor, saved: Tensor, scales: Tensor, activation: str, clamp: Sequence[float]
) -> tuple[Tensor, Tensor, Tensor]:
    """The product and the two gradients, in float32."""
    gate, up = (x.reshape(grad.shape) for x in dequantize(saved, scales).tensor_split(2, -1))
    backward = gates.clamped_gated_backward_reference if clamp else gates.gated_backward_reference
    return _product(gate, up, activation, clamp), *backward(grad.float(), gate, up, activation, *clamp)


def _backward_reference(
    grad: Tensor,
    saved: Tensor,
    scales: Tensor,
    activation: str,
    clamp: Sequence[float],
    wanted: Sequence[bool],
) -> tuple[Any, ...]:
    product, *grads = (x.to(grad.dtype) for x in from_saved(grad, saved, scales, activation, clamp))
    in_fp8 = rows_reference(torch.cat(grads, -1), wanted[0])
    return *grads, *in_fp8, product if wanted[1] else None, *rows_reference(product, wanted[2])


@declare("fp8_gated", reference=_reference, cases=workloads.fp8_gated, custom_op=True)
def fp8_gated_op(
    ctx: Context,
    gate: TensorSpec,
    up: TensorSpec,
    activation: str,
    clamp: Sequence[float],
    unquantized: bool,
    saves: bool,
) -> tuple[Maybe, TensorSpec, TensorSpec, Maybe, Maybe]:
    """The product if it is wanted `unquantized`, its FP8 rows and scales, and those that backward takes."""
    require(gate.ndim and (gate.shape, gate.dtype) == (up.shape, up.dtype), "shapes or dtypes differ")
    product = ctx.empty(gate.shape, gate.dtype) if unquantized else None
    gate, up = (as_matrix(ctx, x, x.ndim - 1) for x in (gate, up))
    rows, width = gate.shape
    fp8, saved = empty_rows(ctx, rows, width), empty_rows(ctx, rows, 2 * width, saves)
    ctx.launch(
        gate_kernels.fp8_gated,
        **launch_arguments(ctx, activation, clamp, gate, up),
        **strided("gate", gate, "row", "col"),
        **strided("up", up, "row", "col"),
        product=product,
        fp8=fp8[0],
        fp8_scales=fp8[1],
        saved=saved[0],
        saved_scales=saved[1],
    )
    return product, *fp8, *saved


@declare(
    "fp8_gated_backward", reference=_backward_reference, cases=workloads.fp8_gated_backward, custom_op=True
)
def fp8_gated_backward_op(
    ctx: Context,
    grad: TensorSpec,
    saved: TensorSpec,
    scales: TensorSpec,
    activation: str,
    clamp: Sequence[float],
    wanted: Sequence[bool],
) -> tuple[TensorSpec, TensorSpec, Maybe, Maybe, Maybe, Maybe, Maybe]:
    """The two gradients. Then what is `wanted` of: those in FP8, the product, and the product in FP8."""
    require(grad.ndim, "the gradient has no dimensions")
    halves = ctx.empty(grad.shape, grad.dtype), ctx.empty(grad.shape, grad.dtype)
    product = ctx.empty(grad.shape, grad.dtype) if wanted[1] else None
    grad = as_matrix(ctx, contiguous(ctx, grad), grad.ndim - 1)
    rows, width = grad.shape
    grads, fp8 = empty_rows(ctx, rows, 2 * width, wanted[0]), empty_rows(ctx, rows, width, wanted[2])
    ctx.launch(
        gate_kernels.fp8_gated_backward,
        **backward_arguments(ctx, grad, (saved, scales), grads, fp8, activation, clamp),
        places=None,
        weights=None,
        grad_weights=None,
        grad_gate=halves[0],
        grad_up=halves[1],
        halves_row=width,
        product=product,
        INTERLEAVED=False,
    )
    return *halves, *grads, product, *fp8


def backward_arguments(
    ctx: Context,
    grad: TensorSpec,
    saved: Sequence[TensorSpec],
    grads: Sequence[Maybe],
    fp8: Sequence[Maybe],
    activation: str,
    clamp: Sequence[float],
) -> dict[str, Any]:
    """`saved`, `grads` and `fp8` are each rows and their scales."""
    require_rows(ctx, *saved)
    fits = saved[0].shape == (grad.shape[0], 2 * grad.shape[1]) and saved[0].contiguous
    require(fits, "the saved rows are not the forward pass's")
    arguments = launch_arguments(ctx, activation, clamp, grad, saved[0])
    for name, (values, scales) in {"saved": saved, "grads": grads, "fp8": fp8}.items():
        arguments |= {name: values, f"{name}_scales": scales}
    return arguments | {"grad": grad, "PASSES_AT_BOUND": gates.PASSES_AT_BOUND}


def launch_arguments(
    ctx: Context, activation: str, clamp: Sequence[float], *inputs: TensorSpec
) -> dict[str, Any]:
    first = inputs[0]
    ctx.require_dtypes(FLOATS, first)
    require(activation in gates.ACTIVATIONS, "no such activation")
    require(not clamp or (len(clamp) == 5 and clamp[0] != 0), "a clamp is five numbers, and its slope not 0")
    require(first.numel and max(first.shape) < INT32_LIMIT // 2, "it is empty, or a dimension is too long")
    (rows, width), gathered = first.shape, any(x.strides[1] != 1 for x in inputs)
    vectorised = (
        width % 16 == 0 and not gathered and all(x.aligned and x.strides[0] % 16 == 0 for x in inputs)
    )
    held = first.dtype.itemsize // 2  # Half types stay packed in their registers.
    problem = RowProblem(rows, width, first.dtype.itemsize, vectorised, gathered, held, shrink=4 // held)
    variant = _choose(ctx, problem, is_forward=inputs[-1].dtype == first.dtype)
    return {
        "programs": ceil_div(rows, variant.rows),
        "warps": variant.warps,
        "clamp": gate_kernels.Clamp(*map(float, clamp)),
        "rows": rows,
        "width": width,
        "ROWS": variant.rows,
        "BLOCK": variant.block,
        "LOOPED": width > variant.block,
        "ACTIVATION": activation,
        "INDEX": ctx.index_type(*inputs, TensorSpec.dense((rows, 2 * width), first.dtype)),
    }


def _choose(ctx: Context, problem: RowProblem, is_forward: bool) -> RowVariant:
    whole, target = default_variant(problem, ctx.target), ctx.target
    if is_forward and problem.held == 1 and problem.vectorised and whole.block == target.max_block // 2:
        # Half the threads leave registers for a second program, which loads while this one computes.
        whole = replace(whole, warps=ceil_div(whole.warps, 2))
    looped = default_variant(replace(problem, held=2, shrink=2), target)
    return ctx.choose(
        problem.shape_class, whole, lambda: dict.fromkeys([whole, looped, *candidates(problem, target)])
    )


def gate_producer(
    activation: str,
    clamp: Sequence[float],
    *,
    saves: bool,
    has_adapters: bool,
    learns: bool,
    quantizes_grads: bool,
) -> Producer:
    """For the FP8 layer after the gate. Its adapters read the product unquantised, and its weight's gradient
    reads it in FP8. With `quantizes_grads`, the layers before the gate are in FP8 too.
    """

    def forward(gate: Tensor, up: Tensor) -> tuple[Tensor, Sequence[Any]]:
        product, values, scales, *saved = fp8_gated_op(gate, up, activation, clamp, has_adapters, saves)
        return _with_rows(product, gate, values, scales), saved

    def backward(grad: Tensor, saved: Tensor, scales: Tensor) -> Sequence[Tensor]:
        wanted = [quantizes_grads, has_adapters, learns]
        of_gate, of_up, grads, scales, product, *rows = fp8_gated_backward_op(
            grad, saved, scales, activation, clamp, wanted
        )
        if quantizes_grads:
            for half, values in zip((of_gate, of_up), grads.tensor_split(2, 1), strict=True):
                attach(half, values, scales)
        return of_gate, of_up, _with_rows(product, grad, *rows)

    return Producer(lambda gate, up: _product(gate, up, activation, clamp), backward, forward)


def _with_rows(product: Tensor | None, like: Tensor, *rows: Any) -> Tensor:
    return only_in_fp8(like.shape, like.dtype, *rows) if product is None else attach(product, *rows)
