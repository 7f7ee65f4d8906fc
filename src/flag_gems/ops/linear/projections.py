"""Linear layers on one input, with their adapters and whatever made that input, as one autograd function.

Sums happen inside the matmuls: an adapter and a residual in their layer's, and the input's gradients in one
another's. `weights` are each layer's weight and bias in turn, then each adapter's down and up weight.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flag_gems.ops.linear import adapters as lora
from flag_gems.ops.linear.adapters import Adapter, add_adapter
from flag_gems.ops.linear.dense import DENSE
from flag_gems.ops.linear.dropout import dropout
from flag_gems.ops.linear.formats import Format, as_rows, parameter_gradients
from flag_gems.runtime.torch_adapter import (
    disable_autocast,
    dispatch_mode_count,
    dispatch_modes,
    is_transformed,
)
from flag_gems.runtime.tracing import (
    are_ordinary,
    direct_apply,
    hidden_from_dynamo,
    is_autocasting,
    is_batched,
    obstacle,
)

NO_SECOND_DERIVATIVE = 'create_graph=True and batched gradients do not work under precision="fp8"'


@dataclass(frozen=True)
class Producer:
    """Makes the input again from its origins, which are saved anyway, so that it need not be."""

    compute: Callable[..., Tensor]
    backward: Callable[..., Sequence[Tensor]] | None = None
    """From the input's gradient and the origins, to their gradients and then the input, in one pass.
    It may overwrite that gradient."""
    forward: Callable[..., tuple[Tensor, Sequence[Any]]] | None = None
    """In place of `compute`, gives the input and as many tensors to save as there are origins. `backward`
    then gets those."""


class Layers(NamedTuple):
    """All of a call that is not a tensor."""

    formats: Sequence[Format]
    adapters: Sequence[Adapter] = ()
    """They are of one dtype, and all have dropout or none has."""
    producer: Producer | None = None


def project(
    layers: Layers,
    x: Any,
    weights: Sequence[Any],
    origins: Sequence[Any] = (),
    residual: Tensor | None = None,
) -> tuple[Sequence[Tensor], str | None]:
    """Each layer's result, and why they ran one by one if they did.

    x is None if the producer has a `backward`, and then its dtype is that of the first origin.
    A `residual` is added to the result of a single layer that has no bias.
    """
    first, count = origins[0] if x is None else x, 2 * len(layers.formats)
    adapter_dtype = weights[count].dtype if layers.adapters else None
    tensors = (x, residual, *weights, *origins)
    reason = None if are_ordinary(tensors) else obstacle(tensors)
    if layers.adapters and _caches_matmuls():
        reason = "selective checkpointing keeps each matmul's result"
    if not reason and is_autocasting(first):
        dtype = torch.get_autocast_dtype(first.device.type)
        adapter_dtype = dtype if adapter_dtype not in (None, torch.float64) else adapter_dtype
        x = x if x is None else layers.formats[0].autocast(x)
        first = origins[0] if x is None else x
        weights = (*layers.formats[0].autocast_parameters(weights[:count]), *weights[count:])
    if not reason and layers.formats[0] is DENSE and any(w.dtype != first.dtype for w in weights[:count:2]):
        reason = "its input is not of its weights' dtype"
    if reason:
        return one_by_one(layers, x, weights, origins, residual), reason
    return _apply((layers, adapter_dtype), residual, x, *weights, *origins), None


def _caches_matmuls() -> bool:
    """Then each must give a new tensor, and none may write through `out=`."""
    modes = dispatch_modes() if dispatch_mode_count() else ()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def one_by_one(
    layers: Layers,
    x: Any,
    weights: Sequence[Any],
    origins: Sequence[Any] = (),
    residual: Tensor | None = None,
    masks: Sequence[Tensor] = (),
) -> list[Tensor]:
    """What `project` computes, left to autograd. Given `masks`, dropout draws none."""
    x = layers.producer.compute(*origins) if layers.producer and x is None else x
    results = [each.linear(x, *weights[2 * i : 2 * i + 2]) for i, each in enumerate(layers.formats)]
    for place, adapter in enumerate(layers.adapters):
        down, up = weights[2 * (len(results) + place) :][:2]
        if masks:
            read, scale = x * masks[place].view(x.shape), adapter.factor
        else:
            read, scale = (
                dropout(x.to(down.dtype), adapter.dropout) if adapter.dropout else x,
                adapter.scale,
            )
        results[adapter.layer] = add_adapter(results[adapter.layer], read, down, up, scale)
    return results if residual is None else [residual + results[0]]


class GemsProjections(torch.autograd.Function):
    """`call` is the layers and their adapters' dtype. `tensors` are the weights and the origins."""

    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, call: Any, residual: Any, x: Any, *tensors: Any) -> tuple[Tensor, ...]:
        layers, adapter_dtype = call
        formats, adapters, producer = layers
        count = 2 * len(formats)
        end = count + 2 * len(adapters)
        origins: Sequence[Any] = tensors[end:]
        if producer and x is None:
            x, origins = (
                producer.forward(*origins) if producer.forward else (producer.compute(*origins), origins)
            )
        saved: list[Tensor] = []
        addends = {}
        if adapters:
            downs, ups = lora.cast_weights(tensors[count:end], adapter_dtype)
            hidden, masks = lora.hidden_values(adapters, x, downs, tensors[count].dtype)
            saved = [hidden, downs, *ups, *masks]
            addends = {
                each.layer: (hidden[:, each.columns], up, scale)
                for each, up, scale in zip(
                    adapters, ups, lora.up_scales(adapters, adapter_dtype), strict=True
                )
            }
        prepared, results = formats[0].prepare(x), []
        for layer, each in enumerate(formats):
            weight, bias = tensors[2 * layer], tensors[2 * layer + 1]
            if residual is not None:
                y = each.forward_with_residual(prepared, weight, residual, addends.get(layer))
            elif layer in addends:
                y = each.forward_with_adapter(prepared, weight, bias, *addends[layer])
            else:
                y = each.forward(prepared, weight, bias)
            # A view that a function returns cannot be changed in place.
            results.append(y.detach())
        is_read = not producer and (adapters or any(ctx.needs_input_grad[3 : 3 + count : 2]))
        kept = (x if adapters else formats[0].to_save(x, prepared)) if is_read else None
        # `saved` has the adapters' values. Where those are casts, the weights may change, as under autocast.
        ctx.adapter_weights = tensors[count:end]
        ctx.save_for_backward(kept, *tensors[:count], *origins, *saved)
        ctx.layers, ctx.shape, ctx.dtype = layers, x.shape, x.dtype
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        with disable_autocast():
            found = (_by_autograd if needs_autograd(grads) else _gradients)(ctx, grads)
        return None, grads[0] if ctx.needs_input_grad[1] else None, *found


def _saved(ctx: Any) -> tuple[Any, Sequence[Any], Sequence[Any], Sequence[Any]]:
    """x, the weights, the origins, and what the adapters saved."""
    x, *saved = ctx.saved_tensors
    count, given = 2 * len(ctx.layers.formats), len(ctx.needs_input_grad) - 3 - len(ctx.adapter_weights)
    return x, [*saved[:count], *ctx.adapter_weights], saved[count:given], saved[given:]


def _gradients(ctx: Any, grads: Sequence[Any]) -> Sequence[Any]:
    (formats, adapters, producer), (x, weights, origins, of_adapters) = ctx.layers, _saved(ctx)
    needs_x, *needs = ctx.needs_input_grad[2 : 3 + len(weights)]
    count, dtype = 2 * len(formats), formats[0].grad_dtype(ctx.dtype)
    given = [None if grad is None else as_rows(grad) for grad in grads]
    rows = [grad if grad is None or grad.dtype == dtype else grad.to(dtype) for grad in given]
    adapted = lora.Backward(adapters, of_adapters, needs[count:], weights[count].dtype) if adapters else None
    if adapted:
        adapted.through_ups(rows if of_adapters[0].dtype == dtype else given)

    grad_x: Any = None
    of_origins: Sequence[Any] = [None] * len(origins)
    passes_on = needs_x or (producer and producer.backward)
    operands = [
        formats[layer].prepare_grad(grad) if grad is not None and (passes_on or needs[2 * layer]) else None
        for layer, grad in enumerate(rows)
    ]
    if passes_on:
        for layer, grad in enumerate(operands):
            if grad is not None and adapted and grad_x is None:
                grad_x = adapted.grad_input(formats[layer], grad, weights[2 * layer])
            elif grad is not None:
                grad_x = formats[layer].grad_input(grad, weights[2 * layer], grad_x)
        grad_x = (grad_x if dtype == ctx.dtype else grad_x.to(ctx.dtype)).view(ctx.shape)
    if producer and producer.backward:
        (*of_origins, x), grad_x = producer.backward(grad_x, *origins), None
    elif producer:
        x = producer.compute(*origins).to(ctx.dtype)

    found = parameter_gradients(formats, rows, x, weights[:count], needs, operands)
    if adapted:
        adapted.through_downs(x, may_overwrite=producer is not None)
        found += adapted.found
    return grad_x, *found, *of_origins


def _by_autograd(ctx: Any, grads: Sequence[Any]) -> Sequence[Any]:
    """Runs the layers again, one by one. Views keep apart the inputs that were computed from one another."""
    if not ctx.layers.formats[0].has_second_derivative:
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    layers, (x, weights, origins, of_adapters) = ctx.layers, _saved(ctx)
    producer, count, creates_graph = layers.producer, 2 * len(layers.formats), torch.is_grad_enabled()
    is_inside, needs = producer and producer.backward, list(ctx.needs_input_grad[2:])
    if not is_inside:  # Their gradients flow through x.
        needs[1 + len(weights) :] = [False] * len(origins)
    with torch.enable_grad():
        if producer and not is_inside:
            x = producer.compute(*origins).to(ctx.dtype)
        elif x is None and not is_inside:  # No weight learns, and x's gradient does not depend on x.
            device = next(grad.device for grad in grads if grad is not None)
            x = torch.zeros(ctx.shape, dtype=ctx.dtype, device=device, requires_grad=True)
        inputs: list[Any] = [each if each is None else each.view_as(each) for each in (x, *weights, *origins)]
        x, weights, origins = inputs[0], inputs[1 : 1 + len(weights)], inputs[1 + len(weights) :]
        for place, adapter in enumerate(layers.adapters):
            for i, value in enumerate(
                (of_adapters[1][adapter.columns], of_adapters[2 + place]), count + 2 * place
            ):
                weights[i] = value.detach() + (weights[i] - weights[i].detach()).to(value.dtype)
        results = one_by_one(layers, x, weights, origins, masks=of_adapters[2 + len(layers.adapters) :])
        used = [place for place, y in enumerate(results) if y.requires_grad and grads[place] is not None]
        found = iter(
            torch.autograd.grad(
                [results[place] for place in used],
                list(itertools.compress(inputs, needs)),
                [grads[place] for place in used],
                create_graph=creates_graph,
                allow_unused=True,
            )
        )
    return [next(found) if needed else None for needed in needs]


def needs_autograd(grads: Sequence[Any]) -> bool:
    """Whether a backward pass is differentiated or batched, and so cannot write through `out=`."""
    is_unusual = not are_ordinary(grads) and obstacle(grads) is not None
    return torch.is_grad_enabled() or is_transformed() or is_unusual or any(map(is_batched, grads))


_apply = direct_apply(GemsProjections)
