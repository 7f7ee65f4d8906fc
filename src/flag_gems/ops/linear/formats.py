"""How a linear layer's weight is stored and multiplied, and the gradients that follow from that."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.runtime.tracing import autocast


def as_rows(x: Tensor) -> Tensor:
    """Batched gradients have no rule for `flatten`, and -1 is ambiguous for an empty tensor."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


class Format:
    """The three matmuls of x @ weight^T + bias. In the backward pass, x and gradients are matrices.

    Layers on one input share one `prepare`, so they must be of one format.
    """

    has_second_derivative = True

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        """The layer by itself, under autograd."""
        raise NotImplementedError

    def autocast(self, x: Tensor) -> Tensor:
        """The input, as the layer casts it under autocast."""
        return autocast(x)[0]

    def autocast_parameters(self, parameters: Sequence[Any]) -> Sequence[Any]:
        """Likewise each layer's weight and bias."""
        return parameters if parameters[0] is None else autocast(*parameters)

    def prepare(self, x: Tensor) -> Any:
        """The input as `forward` takes it."""
        return x

    def to_save(self, x: Tensor, prepared: Any) -> Tensor:
        """What `prepare_for_grad_weight` will be given, if nothing else needs the input."""
        return x

    def forward(self, prepared: Any, weight: Any, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def forward_with_adapter(
        self, prepared: Any, weight: Any, bias: Tensor | None, hidden: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        """`forward`, plus scale * hidden @ up^T."""
        y = self.forward(prepared, weight, bias).contiguous()
        if (rows := as_rows(y)).dtype == up.dtype:
            torch.addmm(rows, hidden, up.T, alpha=scale, out=rows)
        else:
            rows.add_(hidden @ up.T, alpha=scale)
        return y

    def forward_with_residual(
        self, prepared: Any, weight: Any, residual: Tensor, adapter: tuple[Tensor, Tensor, float] | None
    ) -> Tensor:
        """Of a layer with no bias, plus a tensor of its result's shape and dtype.

        `adapter` holds the last three arguments of `forward_with_adapter`.
        """
        if adapter is None:
            return self.forward(prepared, weight, None).add_(residual)
        return self.forward_with_adapter(prepared, weight, None, *adapter).add_(residual)

    def grad_dtype(self, of_input: torch.dtype) -> torch.dtype:
        """What the backward pass multiplies in."""
        return of_input

    def dequantize(self, weight: Any, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def matmul(self, a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
        """How the backward pass multiplies floats. It adds to `total` in place."""
        return torch.mm(a, b) if total is None else torch.addmm(total, a, b, out=total)

    def prepare_grad(self, grad: Tensor) -> Any:
        """The result's gradient, as `grad_input` and `grad_weight` take it. It has a `dtype`."""
        return grad

    def grad_input(self, grad: Any, weight: Any, total: Tensor | None) -> Tensor:
        """It is added to `total`, if there is one, in place."""
        return self.matmul(grad, self.dequantize(weight, grad.dtype), total)

    def grad_input_with_adapter(self, grad: Any, weight: Any, grad_hidden: Tensor, downs: Tensor) -> Tensor:
        """`grad_input`, plus grad_hidden @ downs."""
        return self.grad_input(grad, weight, (grad_hidden @ downs).to(grad.dtype))

    def prepare_for_grad_weight(self, x: Tensor) -> Any:
        return x

    def grad_weight(self, grad: Any, prepared: Any, weight: Tensor) -> Tensor:
        return self.matmul(grad.t(), prepared)


def parameter_gradients(
    formats: Sequence[Format],
    grads: Sequence[Any],
    x: Any,
    parameters: Sequence[Any],
    needs: Sequence[bool],
    prepared_grads: Sequence[Any] = (),
) -> list[Tensor | None]:
    """Of each layer's weight and bias in turn. A layer whose result was not used has no `grad`."""
    found: list[Tensor | None] = [None] * len(parameters)
    prepared = None
    for layer, grad in enumerate(grads):
        if grad is not None and needs[2 * layer]:
            prepared = formats[0].prepare_for_grad_weight(as_rows(x)) if prepared is None else prepared
            operand = prepared_grads[layer] if prepared_grads else formats[layer].prepare_grad(grad)
            found[2 * layer] = formats[layer].grad_weight(operand, prepared, parameters[2 * layer])
        if grad is not None and needs[2 * layer + 1]:
            found[2 * layer + 1] = grad.sum(0)
    return found


def layer_gradients(
    format: Format, grad: Tensor, x: Tensor | None, weight: Tensor, needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Of the input, the weight and the bias of a layer by itself. `needs` are in that order too."""
    prepared = format.prepare_grad(grad)
    of_parameters = parameter_gradients([format], [grad], x, (weight, None), needs[1:], [prepared])
    return format.grad_input(prepared, weight, None) if needs[0] else None, *of_parameters
