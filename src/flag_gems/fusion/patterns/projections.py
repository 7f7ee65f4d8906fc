"""Linear layers that share an input, their LoRA adapters, and the norm or the gate that makes that input."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from flag_gems.fusion import choices
from flag_gems.fusion.patterns import gate, norm
from flag_gems.fusion.projections import Linear, Recipe, add_adapter, project, saves_activations
from flag_gems.fusion.shared_input import project_shared
from flag_gems.fusion.sites import Graph, Match, Pattern
from flag_gems.fusion.terms import Term, either_way, fixed, is_number, same_shape, scaled
from flag_gems.runtime.tracing import are_ordinary, example

OP = "gemm"
"""The name that selects this."""
_LORA, _SHARED = "LoRA adapter", "projections of one input"
_LEAST_ROUTED_WORK = 2**35
"""Multiply-adds. Smaller products would not hide what an autograd function in Python costs the host."""


@dataclass(frozen=True)
class _Adapter:
    x: Term
    down: Term
    up: Term
    scale: float
    dropout: Term | None
    hidden: Term


@dataclass(frozen=True)
class _Projection:
    result: Term
    base: Term
    adapter: _Adapter | None = None

    @property
    def x(self) -> Term | None:
        """None unless the base is a plain linear layer, on the adapter's input."""
        match self.base:
            case Term("linear", (x, Term() as weight, bias)) if weight.ndim == 2 and x.ndim > 1:
                is_plain = weight.dtype.is_floating_point and (bias is None or bias.ndim == 1)
                return x if is_plain and (self.adapter is None or self.adapter.x == x) else None
        return None


def _adapter(term: Any) -> _Adapter | None:
    match scaled(term) if isinstance(term, Term) else None:
        case scale, Term("linear", (Term("linear", (x, down, None)) as hidden, up, None)):
            dropout, x = (x, x.args[0]) if x.op == "dropout" else (None, x)
            is_cast = x.op == "widen" or (x.op == "round" and x.dtype == hidden.dtype and not dropout)
            is_low_rank = (
                down.ndim == up.ndim == 2 and x.ndim > 1 and fixed(down.shape[0]) and down.dtype == up.dtype
            )
            if is_low_rank and (not dropout or (is_number(dropout.args[1]) and x.dtype == down.dtype)):
                # PEFT casts the input to the adapter's dtype. Any other cast is the script's own.
                x = x.args[0] if is_cast and x.dtype == down.dtype else x
                return _Adapter(x, down, up, float(scale), dropout, hidden)
    return None


def _projection(term: Term) -> _Projection | None:
    if term.op == "linear":
        return _Projection(term, term)
    for base, addend in either_way(term.args[0] if term.op == "round" else term, "add"):
        if isinstance(base, Term) and base.dtype == term.dtype and (adapter := _adapter(addend)):
            shape = (*adapter.x.shape[:-1], adapter.up.shape[0])
            if same_shape(base.shape, shape):
                return _Projection(term, base, adapter)
    return None


def _siblings(graph: Graph, x: Term) -> list[_Projection]:
    """In the order in which they run."""
    found = [each for node, term in graph.terms.items() if term.node is node and (each := _projection(term))]
    parts = {each.adapter.hidden.node for each in found if each.adapter}
    parts |= {each.base.node for each in found if each.adapter and each.x is not None}
    return [each for each in found if each.x == x and each.result.node not in parts]


def _can_join(members: Sequence[_Projection]) -> bool:
    adapters = [each.adapter for each in members if each.adapter]
    return len({(each.down.dtype, each.dropout is None) for each in adapters}) <= 1


def _sources(graph: Graph, x: Term) -> Iterator[Match]:
    """The fusions that give x and can give it again."""
    if x.value.requires_grad:
        for match in (*norm.NORM.find(graph, x), *gate.GATE.find(graph, x)):
            # An adapter's sum is no residual.
            if match.recipe and match.op in graph.ops and not any(map(_projection, match.outputs[1:])):
                yield match


def _find(graph: Graph, term: Term) -> Iterator[Match]:
    if (own := _projection(term)) is None:
        return
    if own.x is not None:
        siblings = _siblings(graph, own.x)
        if len(siblings) > 1 and own in siblings and _can_join(siblings):
            yield from _matches(graph, own.x, siblings)
        if own in siblings:
            yield from _matches(graph, own.x, [own])
    if (adapter := own.adapter) and (own.x is None or adapter.dropout):
        inputs = (own.base, adapter.dropout or adapter.x, adapter.down, adapter.up)
        yield Match(
            _LORA,
            OP,
            inputs,
            (term,),
            lambda base, x, down, up: [add_adapter(base, x, down, up, adapter.scale)],
            saves=inputs[1:],
        )


def _matches(graph: Graph, x: Term, members: Sequence[_Projection]) -> Iterator[Match]:
    adapters, results = [each.adapter for each in members], [each.result for each in members]
    if not any(adapters) and not any(result.value.requires_grad for result in results):
        return
    weights: list[Any] = [term for each in members for term in each.base.args[1:]]
    scales = [adapter.scale if adapter else 0.0 for adapter in adapters]
    drops = [each.dropout.args[1] if each and each.dropout else 0 for each in adapters]
    draws = [each.dropout.node for each in adapters if each and each.dropout]
    is_plain = not any(adapters) and x.value.requires_grad and _have_dtype(x.dtype, *weights, *results)
    if is_plain:
        apply = _project_plain
    else:
        apply = functools.partial(_project, scales, drops)
        weights = [
            term
            for each, adapter in zip(members, adapters, strict=True)
            for term in (*each.base.args[1:], adapter and adapter.down, adapter and adapter.up)
        ]
    description = _SHARED if len(members) > 1 else ""
    credits = [(_LORA, each.result) for each in members if each.adapter]
    keeps_x = any(
        y.base.args[1].value.requires_grad or (y.adapter and not y.adapter.dropout) for y in members
    )
    # A mask is drawn in its input's memory order, which a source need not keep.
    for source in _sources(graph, x) if keeps_x and (not draws or example(x.value).contiguous) else ():
        is_inside = source.recipe.backward is not None
        if not (is_inside and (any(drops) or (is_plain and not _have_dtype(x.dtype, *source.inputs)))):
            run = functools.partial(_run_after, apply, source, x.dtype)
            outputs = (*results, *(() if is_inside else source.outputs))
            also = [*credits, (source.description, x), *source.also]
            inputs, saves = (*source.inputs, *weights), (*source.saves, x)
            yield Match(description, OP, inputs, outputs, run, also=also, saves=saves, draws=draws)
    if len(members) > 1 or any(adapters):
        run, also = functools.partial(_run, apply), credits if description else []
        saves = (x,) if keeps_x else ()
        yield Match(
            description or _LORA, OP, (x, *weights), results, run, also=also, saves=saves, draws=draws
        )


def _have_dtype(dtype: Any, *terms: Term | None) -> bool:
    return all(term is None or term.dtype == dtype for term in terms)


def _linears(x: Any, drops: Sequence[float], weights: Sequence[Any]) -> list[Linear]:
    linears = list(map(Linear, *[iter(weights)] * 4))
    if any(drops):
        # In the adapter's dtype, on which PyTorch's mask depends.
        x = x.to(next(each.down.dtype for each in linears if each.down is not None))
        return [
            each._replace(dropped=F.dropout(x, p)) if p else each
            for each, p in zip(linears, drops, strict=True)
        ]
    return linears


def _project(
    scales: Sequence[float], drops: Sequence[float], x: Any, weights: Any, recipe: Any, origins: Any
) -> Any:
    return project(x, _linears(x, drops, weights), scales, recipe, origins)


def _project_plain(x: Any, weights: Any, recipe: Recipe | None, origins: Any) -> Any:
    first = origins[0] if x is None else x
    work = first.numel() * sum([weight.shape[0] for weight in weights[::2]])
    if (work < _LEAST_ROUTED_WORK and choices.is_routed()) or not are_ordinary((x, *weights, *origins)):
        x = recipe.compute(*origins) if recipe and x is None else x
        return list(map(F.linear, itertools.repeat(x), weights[::2], weights[1::2]))
    return project_shared(recipe, len(weights), x, *weights, *origins)


def _run(apply: Callable[..., Any], x: Tensor, *weights: Any) -> Any:
    return apply(x, weights, None, ())


def _run_after(apply: Callable[..., Any], source: Match, dtype: Any, *tensors: Any) -> Any:
    count, recipe = len(source.inputs), source.recipe if saves_activations() else None
    inputs, weights = tensors[:count], tensors[count:]
    if recipe and recipe.backward:
        return apply(None, weights, recipe, inputs)
    if (made := source.run(*inputs)) is None:
        return None
    x = made[0] if made[0].dtype == dtype else made[0].to(dtype)
    origins: Any = ()
    if recipe:
        row, residual, *parameters = inputs
        origins = (row if residual is None else made[1], *parameters)
    results = apply(x, weights, recipe, origins)
    return results and [*results, *made]


PROJECTIONS = Pattern(_find, frozenset(["lora_A"]))
