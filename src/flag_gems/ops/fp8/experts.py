"""A layer of experts in FP8 under autograd, from unquantised tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.ops.fp8.expert_ops import fp8_experts_backward_op, fp8_experts_op
from flag_gems.ops.fp8.rows import in_fp8
from flag_gems.ops.fp8.weights import Weight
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

    @property
    def gate(self) -> tuple[str, Sequence[float], bool]:
        return self.activation, self.clamp, self.interleaved


class GemsFp8Experts(torch.autograd.Function):
    @staticmethod
    @hidden_from_dynamo
    def forward(
        ctx: Any, x: Tensor, w1: Tensor, w2: Tensor, bias: Any, weights: Tensor, ids: Tensor, options: Options
    ) -> Tensor:
        ctx.first, ctx.second = (Weight(options.keeps_weights, options.transposed) for _ in range(2))
        ctx.options, ctx.dtype, rows = options, x.dtype, in_fp8(x)
        operands = *rows, *ctx.first.forward(w1), *ctx.second.forward(w2)
        out, *saved = fp8_experts_op(*operands, weights, ids, bias, *options.gate, x.dtype, options.trains)
        kept = rows if ctx.needs_input_grad[1] else (None, None)
        ctx.save_for_backward(w1, w2, *kept, *saved, weights, ids)
        return out

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        if needs_autograd([grad]):
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        (w1, w2, x, x_scales, *saved), options, needs = ctx.saved_tensors, ctx.options, ctx.needs_input_grad
        first = ctx.first.backward(w1) if needs[0] else (None, None)
        ctx.first.release()
        operands = *in_fp8(grad), x, x_scales, *first, *ctx.second.backward(w2)
        of_x, of_w1, of_w2, of_bias, of_weights = fp8_experts_backward_op(
            *operands, *saved, *options.gate, options.transposed, ctx.dtype, w1.dtype, needs[2:4]
        )
        if of_bias is not None and options.interleaved:
            of_bias = torch.stack(of_bias.tensor_split(2, 1), 2).flatten(1)
        return of_x, of_w1, of_w2, of_bias, of_weights if needs[4] else None, None, None


fp8_experts = direct_apply(GemsFp8Experts)
