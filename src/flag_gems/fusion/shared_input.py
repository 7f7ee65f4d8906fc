"""Linear layers on one input, with no adapter and nothing to cast.

`projections.py` computes the same. Every dense layer comes here three times a step, so this spares the host.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.fusion.projections import Recipe, as_rows, needs_autograd
from flag_gems.runtime.tracing import hidden_from_dynamo


class GemsSharedInput(torch.autograd.Function):
    """Its tensors are each layer's weight and bias in turn, and then the recipe's."""

    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, recipe: Recipe | None, count: int, x: Any, *tensors: Any) -> tuple[Tensor, ...]:
        ctx.recipe, ctx.count = recipe, count
        ctx.save_for_backward(None if recipe or not any(ctx.needs_input_grad[3::2]) else x, *tensors)
        ctx.set_materialize_grads(False)
        if recipe and x is None:
            x = recipe.compute(*tensors[count:])
        results = [F.linear(x, tensors[place], tensors[place + 1]) for place in range(0, count, 2)]
        # A view that a function returns cannot be changed in place.
        return tuple([y.detach() if y._is_view() else y for y in results])

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        recipe, count, needs = ctx.recipe, ctx.count, ctx.needs_input_grad
        x, *tensors = ctx.saved_tensors
        is_differentiated = needs_autograd(grads)
        found: list[Any] = [None] * len(needs)
        used, total = [], None
        with torch._C._DisableAutocast():
            for place, grad in zip(range(0, count, 2), grads, strict=True):
                if grad is not None:
                    shape, rows, weight = grad.shape, as_rows(grad), tensors[place]
                    used.append((place + 3, rows))
                    if total is None:
                        total = torch.mm(rows, weight)
                    else:
                        total = torch.addmm(total, rows, weight, out=None if is_differentiated else total)
            if total is None:
                return tuple(found)
            found[2] = total.view(*shape[:-1], total.shape[1])
            if recipe and recipe.backward:
                origins = tensors[count:]
                *found[count + 3 :], x = (
                    _through(recipe, found[2], origins)
                    if is_differentiated
                    else recipe.backward(found[2], *origins)
                )
                found[2] = None
            elif recipe:
                x = recipe.compute(*tensors[count:]).to(total.dtype)
            inputs: Any = x if x is None else x.flatten(0, -2)
            for place, rows in used:
                if needs[place]:
                    found[place] = torch.mm(rows.t(), inputs)
                if needs[place + 1]:
                    found[place + 1] = rows.sum(0)
        return tuple(found)


def _through(recipe: Recipe, grad: Tensor, origins: Sequence[Tensor]) -> list[Any]:
    """What `recipe.backward` gives, by autograd."""
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in origins]
        x = recipe.compute(*inputs)
    return [
        *torch.autograd.grad(x, inputs, grad, create_graph=creates_graph),
        x if creates_graph else x.detach(),
    ]


# `Function.apply` adds only what `torch.func` needs, and no layer is captured under that.
project_shared = super(torch.autograd.Function, GemsSharedInput).apply  # type: ignore[attr-defined]
