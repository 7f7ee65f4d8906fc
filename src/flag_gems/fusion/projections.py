"""Linear layers on one input, with their LoRA adapters, as one autograd function.

Sums happen inside the products: an adapter's in its base's, and the input's gradients in one another's. The
products themselves go through ATen, where the policy decides whose kernel runs them.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from flag_gems.fusion import checkpoints
from flag_gems.runtime.tracing import (
    are_ordinary,
    autocast,
    hidden_from_dynamo,
    is_autocasting,
    is_batched,
    needs_grad,
    obstacle,
)

_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


class Linear(NamedTuple):
    """x @ weight^T + bias + scale * dropped @ down^T @ up^T. With no `dropped`, the adapter reads x."""

    weight: Any
    bias: Any = None
    down: Any = None
    up: Any = None
    dropped: Any = None


@dataclass(frozen=True)
class Recipe:
    """Makes the input again from tensors that are saved anyway, so that it need not be."""

    compute: Callable[..., Tensor]
    backward: Callable[..., Sequence[Tensor]] | None = None
    """From the input's gradient and those tensors, to their gradients and then the input, in one pass.
    It may overwrite that gradient."""


@dataclass(frozen=True)
class _Layout:
    scales: Sequence[float]
    recipe: Recipe | None
    origins: int
    adapter_dtype: torch.dtype | None

    def split(self, values: Sequence[Any]) -> tuple[Sequence[Any], list[Linear]]:
        fields = [iter(values[self.origins :])] * len(Linear._fields)
        return values[: self.origins], list(map(Linear, *fields))


def saves_activations() -> bool:
    """Under checkpointing or offloading, what is saved soon leaves, so recomputing would gain nothing."""
    # torch 2.7 cannot say, but a checkpoint's two passes must agree.
    is_hooked = _top_hooks(False) is not None if _top_hooks else bool(checkpoints.thread.open)
    is_hooked |= checkpoints.thread.repeating is not None
    return not is_hooked and torch._C._current_graph_task_id() == -1


def project(
    x: Any,
    linears: Sequence[Linear],
    scales: Sequence[float],
    recipe: Recipe | None = None,
    origins: Any = (),
) -> Sequence[Tensor]:
    """x may be None if the recipe has a `backward`."""
    first = origins[0] if x is None else x
    adapted = [each for each in linears if each.down is not None]
    adapter_dtype = adapted[0].down.dtype if adapted else None
    if is_autocasting(first):
        adapter_dtype = adapter_dtype and torch.get_autocast_dtype(first.device.type)
        x = x if x is None else autocast(x)[0]
        linears = [_cast_for_autocast(each) for each in linears]
    flat = list(itertools.chain(*linears))
    is_worthwhile = adapted or (needs_grad((x, *flat, *origins)) and (recipe or len(linears) > 1))
    is_uniform = all(each.weight.dtype == (first if x is None else x).dtype for each in linears)
    if not (is_worthwhile and is_uniform) or obstacle((x, *flat, *origins)) or _caches_products():
        return _separately(recipe.compute(*origins) if recipe and x is None else x, linears, scales)
    return _apply(_Layout(scales, recipe, len(origins), adapter_dtype), x, *origins, *flat)


def _cast_for_autocast(linear: Linear) -> Linear:
    weight, bias, dropped = autocast(linear.weight, linear.bias, linear.dropped)
    return Linear(weight, bias, linear.down, linear.up, dropped)


def _caches_products() -> bool:
    """Selective checkpointing keeps the results of `mm`, which must then be new tensors."""
    modes = _get_current_dispatch_mode_stack() if torch._C._len_torch_dispatch_stack() else ()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def add_adapter(base: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """For a base layer that keeps its own product, as a quantised one does."""
    hidden = F.linear(x if is_autocasting(x) else x.to(down.dtype), down)
    if hidden.dtype != base.dtype or obstacle((base, hidden, up)):
        return torch.add(base, F.linear(hidden, up), alpha=scale).to(base.dtype)
    return torch.addmm(as_rows(base), as_rows(hidden), up.T, alpha=scale).view(base.shape)


def _separately(x: Tensor, linears: Sequence[Linear], scales: Sequence[float]) -> list[Tensor]:
    results = []
    for each, scale in zip(linears, scales, strict=True):
        y = F.linear(x, each.weight, each.bias)
        if each.down is not None:
            y = add_adapter(y, x if each.dropped is None else each.dropped, each.down, each.up, scale)
        results.append(y)
    return results


def as_rows(x: Tensor) -> Tensor:
    """Batched gradients have no rule for `flatten`."""
    return x.reshape(-1, x.shape[-1]) if x.shape[-1] else x.flatten(0, -2)


def _columns(linears: Sequence[Linear]) -> list[slice]:
    """Where each adapter lies among them all."""
    ends = list(itertools.accumulate(0 if each.down is None else each.down.shape[0] for each in linears))
    return list(map(slice, [0, *ends], ends))


def _cast_adapters(linears: Sequence[Linear], dtype: Any) -> tuple[Tensor, list[Any]]:
    """The down weights stacked, and each up weight, from one launch."""
    adapted = [each for each in linears if each.down is not None]
    ranks, first = [each.down.shape[0] for each in adapted], adapted[0].down
    ups = [
        each.up if each.up is None or each.up.dtype == dtype else torch.empty_like(each.up, dtype=dtype)
        for each in linears
    ]
    copies = [(up, each.up) for up, each in zip(ups, linears, strict=True) if up is not each.up]
    downs = first
    if len(adapted) > 1 or first.dtype != dtype:
        downs = first.new_empty((sum(ranks), first.shape[1]), dtype=dtype)
        copies += zip(downs.split_with_sizes(ranks), (each.down for each in adapted), strict=True)
    if copies:
        torch._foreach_copy_([to for to, _ in copies], [source for _, source in copies])
    return downs, ups


def _forward(layout: _Layout, x: Tensor, linears: Sequence[Linear]) -> tuple[list[Tensor], list[Any]]:
    """The results; and the adapters' hidden values, and their weights as they were multiplied."""
    rows, results = as_rows(x), []
    hidden: Any = None
    downs, ups, columns = None, [None] * len(linears), [slice(0)] * len(linears)
    if layout.adapter_dtype:
        (downs, ups), columns = _cast_adapters(linears, layout.adapter_dtype), _columns(linears)
        if all(each.dropped is None for each in linears):
            hidden = rows.to(downs.dtype) @ downs.T
        else:
            hidden = downs.new_empty((rows.shape[0], downs.shape[0]))
            for each, own in zip(linears, columns, strict=True):
                if each.dropped is not None:
                    torch.mm(as_rows(each.dropped), downs[own].T, out=hidden[:, own])
    for each, up, own, scale in zip(linears, ups, columns, layout.scales, strict=True):
        # Allocated in its final shape: a view that a function returns cannot be changed in place.
        results.append(x.new_empty((*x.shape[:-1], each.weight.shape[0])))
        y, bias = as_rows(results[-1]), each.bias
        if up is not None and up.dtype == y.dtype:
            # The small product writes, and the large one adds: its arithmetic hides that read.
            start, beta = (y, 0) if bias is None else (bias, 1)
            bias = torch.addmm(start, hidden[:, own], up.T, beta=beta, alpha=scale, out=y)
        if bias is None:
            torch.mm(rows, each.weight.T, out=y)
        else:
            torch.addmm(bias, rows, each.weight.T, out=y)
        if up is not None and up.dtype != y.dtype:
            y.add_(hidden[:, own] @ up.T, alpha=scale)
    return results, [hidden, downs, *ups]


class _Backward:
    """One pass, in the order in which its values become known."""

    def __init__(self, ctx: Any, grads: Sequence[Any]) -> None:
        self.layout: _Layout = ctx.layout
        count = len(grads)
        self.x, *saved = ctx.saved_tensors
        self.hidden, self.downs, *self.ups = saved[-count - 2 :]
        self.origins, self.linears = self.layout.split(saved[: -count - 2])
        _, self.needs_x, *needs = ctx.needs_input_grad
        self.origins_need, self.needs = self.layout.split(needs)
        self.grads: list[Any] = [None if grad is None else as_rows(grad) for grad in grads]
        self.used = [place for place, grad in enumerate(grads) if grad is not None]
        self.found: list[dict[str, Tensor]] = [{} for _ in grads]
        self.shape, self.dtype = ctx.shape, ctx.dtype
        self.is_dropped = any(each.dropped is not None for each in self.linears)

    def run(self) -> tuple[Any, ...]:
        recipe, x = self.layout.recipe, self.x
        grad_hidden = None if self.hidden is None else self._through_ups()
        of_origins: Sequence[Any] = [None] * len(self.origins)
        grad_x = self._of_input(grad_hidden) if self.needs_x or (recipe and recipe.backward) else None
        if recipe and recipe.backward:
            (*of_origins, x), grad_x = recipe.backward(grad_x, *self.origins), None
        elif recipe:
            x = recipe.compute(*self.origins).to(self.dtype)
        for place in self.used:
            if self.needs[place].weight:
                self.found[place]["weight"] = self.grads[place].T @ as_rows(x)
            if self.needs[place].bias:
                self.found[place]["bias"] = self.grads[place].sum(0)
        if grad_hidden is not None:
            self._through_downs(grad_hidden, x)
        return grad_x, *of_origins, *(each.get(name) for each in self.found for name in Linear._fields)

    def _through_ups(self) -> Tensor:
        hidden, self.columns = self.hidden, _columns(self.linears)
        grad_hidden = (torch.empty_like if len(self.used) == len(self.grads) else torch.zeros_like)(hidden)
        for place in self.used:
            if (up := self.ups[place]) is not None:
                grad, own, scale = (
                    self.grads[place].to(up.dtype),
                    self.columns[place],
                    self.layout.scales[place],
                )
                torch.addmm(part := grad_hidden[:, own], grad, up, beta=0, alpha=scale, out=part)
                if self.needs[place].up:
                    self.found[place]["up"] = torch.addmm(up, grad.T, hidden[:, own], beta=0, alpha=scale)
        return grad_hidden

    def _of_input(self, grad_hidden: Tensor | None) -> Tensor:
        total: Any = (
            None if grad_hidden is None or self.is_dropped else (grad_hidden @ self.downs).to(self.dtype)
        )
        for place in self.used:
            grad, weight = self.grads[place], self.linears[place].weight
            total = grad @ weight if total is None else torch.addmm(total, grad, weight, out=total)
        return total.view(self.shape)

    def _through_downs(self, grad_hidden: Tensor, x: Tensor) -> None:
        wanted = [place for place in self.used if self.needs[place].down]
        if wanted and not self.is_dropped:
            stacked = (grad_hidden.T @ as_rows(x).to(grad_hidden.dtype)).to(
                self.linears[wanted[0]].down.dtype
            )
            for place in wanted:
                self.found[place]["down"] = stacked[self.columns[place]]
        for place in self.used if self.is_dropped else ():
            dropped, own = self.linears[place].dropped, self.columns[place]
            if self.needs[place].down:
                self.found[place]["down"] = grad_hidden[:, own].T @ as_rows(dropped)
            if self.needs[place].dropped:
                self.found[place]["dropped"] = (grad_hidden[:, own] @ self.downs[own]).view(dropped.shape)

    def differentiably(self, grads: Sequence[Any], creates_graph: bool) -> tuple[Any, ...]:
        """For a second derivative. Views keep apart the inputs that were computed from one another."""
        recipe, dtype = self.layout.recipe, self.layout.adapter_dtype
        x = self.x if recipe is None else recipe.compute(*self.origins).to(self.dtype)
        if x is None:  # No weight learns, and the input's gradient does not depend on it.
            x = self.linears[0].weight.new_zeros(self.shape).requires_grad_()
        inputs: list[Any] = [
            each if each is None else each.view_as(each)
            for each in (x, *self.origins, *itertools.chain(*self.linears))
        ]
        origins, linears = self.layout.split(inputs[1:])
        x = recipe.compute(*origins) if recipe and recipe.backward else inputs[0]
        linears = [
            y if y.down is None else y._replace(down=y.down.to(dtype), up=y.up.to(dtype)) for y in linears
        ]
        results = _separately(x, linears, self.layout.scales)
        of_origins = self.origins_need if recipe and recipe.backward else [False] * len(origins)
        needs = [self.needs_x, *of_origins, *itertools.chain(*self.needs)]
        used = [place for place in self.used if results[place].requires_grad]
        found = iter(
            torch.autograd.grad(
                [results[place] for place in used],
                list(itertools.compress(inputs, needs)),
                [grads[place] for place in used],
                create_graph=creates_graph,
                allow_unused=True,
            )
        )
        return tuple(next(found) if needed else None for needed in needs)


class GemsProjections(torch.autograd.Function):
    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, layout: _Layout, x: Any, *tensors: Any) -> tuple[Tensor, ...]:
        origins, linears = layout.split(tensors)
        with torch._C._DisableAutocast():
            x = layout.recipe.compute(*origins) if layout.recipe and x is None else x
            results, adapters = _forward(layout, x, linears)
        learns = any(y.weight.requires_grad or (y.down is not None and y.dropped is None) for y in linears)
        ctx.save_for_backward(x if learns and not layout.recipe else None, *tensors, *adapters)
        ctx.layout, ctx.shape, ctx.dtype = layout, x.shape, x.dtype
        ctx.set_materialize_grads(False)
        if not any(ctx.needs_input_grad[1 : 2 + layout.origins]):
            frozen = (
                y
                for y, each in zip(results, linears, strict=True)
                if not any(t is not None and t.requires_grad for t in each)
            )
            ctx.mark_non_differentiable(*frozen)
        return tuple(results)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        backward = _Backward(ctx, grads)
        if not backward.used:
            return (None,) * len(ctx.needs_input_grad)
        with torch._C._DisableAutocast():
            if not needs_autograd(grads):
                return None, *backward.run()
            creates_graph = torch.is_grad_enabled()
            with torch.enable_grad():
                return None, *backward.differentiably(grads, creates_graph)


def needs_autograd(grads: Sequence[Any]) -> bool:
    """Whether a backward pass is differentiated or batched, and so cannot write through `out=`."""
    if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active() or not are_ordinary(grads):
        return True
    return any(map(is_batched, grads)) or forward_ad._current_level >= 0


# `Function.apply` adds only what `torch.func` needs, and that is turned away earlier.
_apply = super(torch.autograd.Function, GemsProjections).apply  # type: ignore[attr-defined]
