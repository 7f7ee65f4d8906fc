"""RMSNorm and LayerNorm along the last dimension, with the residual add before them."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.fusion.fp8 import norms as fp8
from flag_gems.fusion.sites import Graph, Match, Pattern
from flag_gems.fusion.terms import Term, either_way, factorings, is_number, narrowest, plus_number, same_shape
from flag_gems.ops.linear.projections import Producer
from flag_gems.ops.norm.ops import default_eps, rms_norm_op, skip_layer_norm_op

_RESIDUAL = "residual add with its norm"


@dataclass(frozen=True)
class Norm:
    x: Term
    eps: float
    centred: bool
    weight: Term | None = None
    bias: Term | None = None
    rounded_to: torch.dtype | None = None
    """What the normalised row is rounded to before it meets the weight, as in Llama. OLMo rounds after."""
    is_one_call: bool = False
    """Whether PyTorch has it in one call already."""


def _centred(x: Any) -> Term | None:
    match narrowest(x):
        case Term("sub", (row, Term("mean", (same,)))) if narrowest(row) == narrowest(same):
            return narrowest(row)
    return None


def _unit(x: Any, scale: Any) -> Norm | None:
    """If x * scale has a mean square of one."""
    if not (isinstance(scale, Term) and scale.op == "rsqrt" and isinstance(x, Term)):
        return None
    spread, eps = plus_number(scale.args[0])
    row = _centred(x)
    match spread:
        case Term("mean", (Term("square", (same,)),)) if narrowest(same) == x:
            return Norm(row or x, eps, row is not None)
        case Term("variance", (same,)) if row and narrowest(same) == row:
            return Norm(row, eps, centred=True)
    return None


def _is_row(parameter: Any, x: Term) -> bool:
    return isinstance(parameter, Term) and same_shape(parameter.shape, x.shape[-1:])


def _norm(term: Any) -> Norm | None:
    match term := narrowest(term):
        case Term("rms_norm", (x, weight, eps)) if eps is None or is_number(eps):
            eps = default_eps(eps, x.value)
            return Norm(narrowest(x), eps, False, narrowest(weight), is_one_call=narrowest(x) is x)
        case Term("layer_norm", (x, weight, bias, eps)) if is_number(eps):
            parameters = narrowest(weight), narrowest(bias)
            return Norm(narrowest(x), eps, True, *parameters, is_one_call=narrowest(x) is x)
    for rest, bias in either_way(term, "add"):
        if _is_row(bias, term) and (norm := _norm(rest)) and norm.centred and not norm.bias:
            return replace(norm, bias=narrowest(bias))
    products = (parts for number, parts in factorings(term) if number == 1 and len(parts) in (2, 3))
    for first, second, *weight in itertools.chain.from_iterable(map(itertools.permutations, products)):
        if (norm := _unit(first, second)) and all(_is_row(x, norm.x) for x in weight):
            return replace(norm, weight=weight[0] if weight else None)
        if not weight and isinstance(first, Term) and _is_row(second, first):
            norm = _norm(first.args[0] if first.op == "round" else first)
            if norm and not (norm.weight or norm.bias) and first.dtype.itemsize >= norm.x.dtype.itemsize:
                return replace(
                    norm, weight=second, rounded_to=first.dtype, is_one_call=norm.centred and norm.is_one_call
                )
    return None


def norm_in(term: Term) -> Norm | None:
    """The norm that this is the result of."""
    norm = None if term.op == "widen" else _norm(term.args[0] if term.op == "round" else term)
    return norm if norm and norm.x.dtype.is_floating_point and same_shape(term.shape, norm.x.shape) else None


def _find(graph: Graph, term: Term) -> Iterator[Match]:
    if (norm := norm_in(term)) is None:
        return
    x, parameters = norm.x, (norm.weight, norm.bias)
    run: Callable[..., Any]
    if norm.centred:
        name, op, fused_op = "LayerNorm", "native_layer_norm", "skip_layer_norm"
        run = functools.partial(_layer_norm, float(norm.eps), term.dtype != x.dtype)
        again = None if term.dtype != x.dtype else functools.partial(_layer_norm_again, float(norm.eps))
    else:
        name, op, fused_op = "RMSNorm", "rms_norm", "rms_norm"
        rounds_first = norm.rounded_to == x.dtype
        promoted = (
            torch.promote_types(x.dtype, norm.weight.dtype) if rounds_first and norm.weight else x.dtype
        )
        # The kernel gives that dtype. A wider result must not pass through it.
        widened = term.dtype if term.dtype.itemsize > promoted.itemsize else None
        run = functools.partial(_rms_norm, float(norm.eps), rounds_first, widened)
        again = None if widened else functools.partial(_rms_norm_again, float(norm.eps), rounds_first)
    if quantizing := fp8.norm_at(graph, term, x, float(norm.eps), norm.centred, norm.rounded_to == x.dtype):
        run, again = quantizing.in_place_of(run, again)
    producer, saves = again and Producer(again), (x, *parameters)
    match x:
        case Term("add", (Term() as a, Term() as b)) if same_shape(a.shape, b.shape):
            if norm.centred or (a.dtype == b.dtype and not widened):
                inputs, also = (a, b, *parameters), [(_RESIDUAL, x)]
                yield Match(name, fused_op, inputs, (term, x), run, also=also, saves=saves, producer=producer)
    if quantizing or not norm.is_one_call:
        yield Match(name, op, (x, None, *parameters), (term,), run, saves=saves, producer=producer)


def _rms_norm(
    eps: float,
    rounds_first: bool,
    widened: torch.dtype | None,
    x: Tensor,
    residual: Any,
    weight: Any,
    _: None,
) -> Any:
    return rms_norm_op.attempt(x.to(widened) if widened else x, residual, weight, 1, eps, rounds_first)


def _rms_norm_again(eps: float, rounds_first: bool, x: Tensor, weight: Any, _: None) -> Tensor:
    return rms_norm_op(x, None, weight, 1, eps, rounds_first)[0]


def _layer_norm_again(eps: float, x: Tensor, weight: Any, bias: Any) -> Tensor:
    return _layer_norm(eps, False, x, None, weight, bias)[0].to(x.dtype)


def _layer_norm(eps: float, widen: bool, x: Tensor, residual: Any, weight: Any, bias: Any) -> Any:
    if residual is not None:
        return skip_layer_norm_op.attempt(x, residual, weight, bias, 1, eps, widen, True)
    if widen or any(each is not None and each.dtype != x.dtype for each in (weight, bias)):
        wide = torch.promote_types(x.dtype, torch.float32)
        x = x.to(wide)
        weight, bias = (each if each is None else each.to(wide) for each in (weight, bias))
    return [F.layer_norm(x, x.shape[-1:], weight, bias, eps)]


NORM = Pattern(_find, frozenset(["rsqrt", "sqrt", "mean", "rms_norm", "layer_norm"]))
