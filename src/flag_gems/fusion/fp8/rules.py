"""Which of a graph's linear layers may be multiplied in FP8, whatever the number of tokens."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import fx, nn

from flag_gems.fusion import choices
from flag_gems.fusion.opaque.nodes import opaque_of
from flag_gems.fusion.sites import Graph
from flag_gems.fusion.terms import Term, name_of
from flag_gems.fusion.transformers.experts import stock_experts
from flag_gems.runtime.specs import ALIGNMENT
from flag_gems.runtime.tracing import example
from flag_gems.templates.sizes import FLOATS

_MATMULS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention")
_RANKINGS = ("topk", "argmax", "sort", "argsort")


class Linear(NamedTuple):
    x: Term
    weight: Term
    bias: Term | None
    is_transposed: bool = False
    """Whether the weight is stored as (inputs, outputs)."""


def linear_in(term: Any) -> Linear | None:
    """A call of `F.linear`, or a matmul with a parameter."""
    match term:
        case Term("linear", (Term() as x, Term() as weight, bias)):
            return Linear(x, weight, bias) if x.ndim > 1 and weight.ndim == 2 else None
        case Term("matmul", (Term() as x, Term() as matrix)):
            bias = None
        case Term("addmm", (Term() as bias, Term() as x, Term() as matrix)) if bias.shape == matrix.shape[1:]:
            pass
        case _:
            return None
    weight = matrix.args[0] if matrix.op == "transpose" else matrix
    is_layer = isinstance(weight.value, nn.Parameter) and weight.ndim == 2 and x.ndim > 1
    return Linear(x, weight, bias, weight is matrix) if is_layer else None


def why_not_weight(weight: Term) -> str | None:
    if weight.dtype not in FLOATS:
        return f"its weight is of {weight.dtype}"
    is_aligned = all(x and x % ALIGNMENT == 0 for x in example(weight.value).shape[-2:])
    return None if is_aligned else f"its widths are no multiples of {ALIGNMENT}"


def why_not(graph: Graph, term: Any) -> str | None:
    """Adapters, routers and output layers are known by their place in the graph."""
    if choices.FP8 not in graph.ops or (layer := linear_in(term)) is None:
        return "it is no dense layer under this precision"
    inputs, outputs = example(layer.x.shape[-1]), example(term.shape[-1])
    readers = (linear_in(graph.terms.get(user)) for user in term.node.users)
    if (inputs < outputs and linear_in(layer.x)) or (outputs < inputs and any(readers)):
        return "it is half of a low-rank pair, as an adapter's layers are"
    later = list(_up_to_matmuls(term.node))
    if any(name_of(node) in _RANKINGS for node in later):
        return "it is a router"
    if outputs > inputs and not any(map(_multiplies, later)):
        return "it widens the layer's result, as an output layer does"
    return why_not_weight(layer.weight)


def is_made_in_fp8(graph: Graph, term: Any) -> bool:
    """Whether it is the result of such a layer, perhaps with its adapter's added."""
    if isinstance(term, Term) and term.op in ("round", "reshape") and term.width == term.args[0].width:
        term = term.args[0]
    addends = term.args if isinstance(term, Term) and term.op == "add" else ()
    return any(why_not(graph, each) is None for each in (term, *addends))


def readers_of(graph: Graph, node: fx.Node) -> Iterator[Term]:
    """The weights that multiply a value in FP8: those of linear layers, and the first of experts."""
    x = graph.terms[node]
    for user in node.users if choices.FP8 in graph.ops else ():
        if (term := graph.terms.get(user)) is None:
            continue
        if term is x or (term.op == "reshape" and term.width == x.width):
            yield from readers_of(graph, user)
        elif (layer := linear_in(term)) and layer.x == x and why_not(graph, term) is None:
            yield layer.weight
        elif user.target is stock_experts and user.args[0] is node:
            yield graph.terms[user.args[3]]  # type: ignore[index]


def _multiplies(node: fx.Node) -> bool:
    return name_of(node) in _MATMULS or node.target is stock_experts or bool(opaque_of(node))


def _up_to_matmuls(start: fx.Node) -> Iterator[fx.Node]:
    """What is computed from a value, as far as the next matmuls and with them."""
    seen, pending = set(), list(start.users)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += () if _multiplies(node) else node.users
