"""A layer of experts in FP8 under autograd, from unquantised tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.ops.fp8.expert_ops import fp8_experts_backward_op, fp8_experts_op
from flag_gems.ops.fp8.rows import Fp8Rows, in_fp8
from flag_gems.ops.fp8.transpose_ops import transposed
from flag_gems.ops.fp8.weights import Kept
from flag_gems.ops.linear.projections import NO_SECOND_DERIVATIVE, needs_autograd
from flag_gems.runtime.tracing import direct_apply, hidden_from_dynamo


class Options(NamedTuple):
    activation: str
    clamp: Sequence[float]
    interleaved: bool
    transposed: bool
    """Whether the weights are stored as (experts, inputs, outputs)."""
    trains: bool
    keeps_weights: bool


class GemsFp8Experts(torch.autograd.Function):
    """One pass multiplies the weights' rows as they are stored, and the other their transposes."""

    @staticmethod
    @hidden_from_dynamo
    def forward(
        ctx: Any, x: Tensor, w1: Tensor, w2: Tensor, bias: Any, weights: Tensor, ids: Tensor, options: Options
    ) -> Tensor:
        ctx.kept, ctx.options, ctx.dtype = [Kept(options.keeps_weights) for _ in range(2)], options, x.dtype
        first, second = (
            _turned(kept.forward(w), options.transposed) for kept, w in zip(ctx.kept, (w1, w2), strict=True)
        )
        rows = in_fp8(x)
        out, *saved = fp8_experts_op(
            *rows, *first, *second, weights, ids, bias, *options[:3], x.dtype, options.trains
        )
        ctx.save_for_backward(
            *(rows if ctx.needs_input_grad[1] else (None, None)), w1, w2, *saved, weights, ids
        )
        return out

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        if needs_autograd([grad]):
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        x, x_scales, w1, w2, *others = ctx.saved_tensors
        options, needs = ctx.options, ctx.needs_input_grad
        first = _turned(ctx.kept[0].backward(w1), not options.transposed) if needs[0] else (None, None)
        second = _turned(ctx.kept[1].backward(w2), not options.transposed)
        ctx.kept[0].release()
        of_x, of_w1, of_w2, of_bias, of_weights = fp8_experts_backward_op(
            *in_fp8(grad),
            x,
            x_scales,
            *first,
            *second,
            *others,
            *options[:4],
            ctx.dtype,
            w1.dtype,
            needs[2:4],
        )
        if of_bias is not None and options.interleaved:
            of_bias = torch.stack(of_bias.tensor_split(2, 1), 2).flatten(1)
        return of_x, of_w1, of_w2, of_bias, of_weights if needs[4] else None, None, None


def _turned(rows: Fp8Rows, turns: bool) -> Fp8Rows:
    return transposed(rows) if turns else rows


fp8_experts = direct_apply(GemsFp8Experts)
