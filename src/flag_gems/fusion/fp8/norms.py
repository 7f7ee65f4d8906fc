"""A norm beside FP8 matmuls quantises for them: its result, or its input's gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flag_gems.fusion.fp8.precision import why_too_small
from flag_gems.fusion.fp8.rules import is_made_in_fp8, readers_of
from flag_gems.fusion.sites import Graph
from flag_gems.fusion.terms import Term
from flag_gems.ops.fp8.norm_ops import fp8_norm_op
from flag_gems.ops.fp8.rows import attach
from flag_gems.runtime.tracing import example
from flag_gems.templates.sizes import FLOATS


@dataclass(frozen=True)
class QuantizingNorm:
    options: tuple[float, bool, bool, torch.dtype]
    """As `fp8_norm_op` takes them."""
    outputs: int
    """Of the layers that read it in FP8."""
    learns: bool
    """Whether their weights' gradients read it again."""
    quantizes_grad: bool

    def in_place_of(self, run: Callable[..., Any], again: Any) -> tuple[Callable[..., Any], Any]:
        """The norm's `Match.run` and `Producer.compute`. The given ones serve calls that are too small."""

        def first(x: Tensor, residual: Any, weight: Any, bias: Any) -> Any:
            return self._attempt(x, residual, weight, bias) or run(x, residual, weight, bias)

        def later(x: Tensor, weight: Any, bias: Any) -> Tensor:
            results = self._attempt(x, None, weight, bias)
            return results[0] if results else again(x, weight, bias)

        return first, later if again and self.learns else again

    def _attempt(self, x: Tensor, *others: Any) -> list[Any] | None:
        if why_too_small(x, self.outputs or x.shape[-1]):
            return None
        results = fp8_norm_op.attempt(x, *others, *self.options, self.outputs > 0, self.quantizes_grad)
        return results and [attach(results[0], *results[-2:]), results[1]]


def norm_at(
    graph: Graph, result: Term, x: Term, eps: float, centred: bool, rounds_first: bool
) -> QuantizingNorm | None:
    weights = list(readers_of(graph, result.node))
    addends = x.args if x.op == "add" else (x,)
    quantizes_grad = x.value.requires_grad and any(is_made_in_fp8(graph, each) for each in addends)
    if not ((weights or quantizes_grad) and x.dtype in FLOATS and result.dtype in FLOATS and result.width):
        return None
    outputs = sum(example(each.shape[-2]) * example(each.shape[-1]) for each in weights) // result.width
    learns = any(each.value.requires_grad for each in weights)
    return QuantizingNorm(
        (eps, centred, rounds_first and not centred, result.dtype), outputs, learns, quantizes_grad
    )
