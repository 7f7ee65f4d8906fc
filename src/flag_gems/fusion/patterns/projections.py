"""Linear layers that share an input, their LoRA adapters, and the norm or the gate that makes that input."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from flag_gems.fusion import checkpoints, choices, payoff
from flag_gems.fusion.fp8.precision import of_linear_layers
from flag_gems.fusion.fp8.rules import is_made_in_fp8
from flag_gems.fusion.fp8.rules import why_not as why_not_fp8
from flag_gems.fusion.patterns import gate, norm
from flag_gems.fusion.sites import Graph, Match, Pattern, Unfused
from flag_gems.fusion.terms import Term, either_way, fixed, is_number, same_shape, scaled
from flag_gems.ops.fp8.linear import Fp8Layer
from flag_gems.ops.linear.adapters import Adapter, add_adapter
from flag_gems.ops.linear.dense import DENSE
from flag_gems.ops.linear.formats import Format
from flag_gems.ops.linear.projections import Layers, Producer, one_by_one, project
from flag_gems.runtime.tracing import example

OP = "gemm"
"""The name that selects this."""
_LORA, _SHARED = "LoRA adapter", "projections of one input"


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
        """None unless the base is a linear layer of a format that we know, on the adapter's input."""
        match self.base:
            case Term("linear", (x, Term() as weight, bias)):
                is_known = weight.ndim == 2 and weight.dtype.is_floating_point
            case Term("quantized_linear", (x, _, bias, *_)):
                is_known = True
            case _:
                return None
        if not (is_known and x.ndim > 1 and (bias is None or bias.ndim == 1)):
            return None
        # A mask is drawn in its input's memory order.
        if self.adapter and (
            self.adapter.x != x or (self.adapter.dropout and not example(x.value).contiguous)
        ):
            return None
        return x

    @property
    def format(self) -> Sequence[Any]:
        """What makes its weight's format, and that function's arguments. Empty if it is dense."""
        return self.base.args[3:]


def _adapter(term: Any) -> _Adapter | None:
    match scaled(term) if isinstance(term, Term) else None:
        case scale, Term("linear", (Term("linear", (x, down, None)) as hidden, up, None)):
            dropout, x = (x, x.args[0]) if x.op == "dropout" else (None, x)
            is_cast = x.op == "widen" or (x.op == "round" and x.dtype == hidden.dtype and not dropout)
            is_low_rank = (
                down.ndim == up.ndim == 2 and x.ndim > 1 and fixed(down.shape[0]) and down.dtype == up.dtype
            )
            p = dropout.args[1] if dropout else 0
            if is_low_rank and (not dropout or (is_number(p) and p < 1 and x.dtype == down.dtype)):
                # PEFT casts the input to the adapter's dtype. Any other cast is the script's own.
                x = x.args[0] if is_cast and x.dtype == down.dtype else x
                return _Adapter(x, down, up, float(scale), dropout, hidden)
    return None


def _projection(term: Term) -> _Projection | None:
    if term.op in ("linear", "quantized_linear"):
        return _Projection(term, term)
    for base, addend in either_way(term.args[0] if term.op == "round" else term, "add"):
        if not isinstance(base, Term) or base.dtype != term.dtype:
            continue
        # On a quantised layer, PEFT copies the base's result and rounds the adapter's before it adds them.
        is_rounded = isinstance(addend, Term) and addend.op == "round" and addend.dtype == base.dtype
        if adapter := _adapter(addend.args[0] if is_rounded else addend):
            shape = (*adapter.x.shape[:-1], adapter.up.shape[0])
            if same_shape(base.shape, shape):
                return _Projection(term, base.args[0] if base.op == "clone" else base, adapter)
    return None


def _siblings(graph: Graph, x: Term) -> list[_Projection]:
    """In the order in which they run."""
    found = [each for node, term in graph.terms.items() if term.node is node and (each := _projection(term))]
    parts = {each.adapter.hidden.node for each in found if each.adapter}
    parts |= {each.base.node for each in found if each.adapter and each.x is not None}
    return [each for each in found if each.x == x and each.result.node not in parts]


def _can_join(members: Sequence[_Projection]) -> bool:
    adapters = {(y.adapter.down.dtype, y.adapter.dropout is None) for y in members if y.adapter}
    formats = {(*y.format[:1], *(x for x in y.format if isinstance(x, str | bool | type))) for y in members}
    return len(adapters) <= 1 and len(formats) == 1


def _sources(graph: Graph, x: Term, saves_memory: bool = True, in_fp8: bool = False) -> Iterator[Match]:
    """The fusions that give x and can give it again, or that can give it in FP8."""
    saves_memory = saves_memory and x.value.requires_grad
    for match in (*norm.NORM.find(graph, x), *gate.GATE.find(graph, x)) if saves_memory or in_fp8 else ():
        is_of_use = (saves_memory and match.producer) or (in_fp8 and match.fp8_producer)
        # An adapter's sum is no residual.
        if is_of_use and match.op in graph.ops and not any(map(_projection, match.outputs[1:])):
            yield match


def _find(graph: Graph, term: Term) -> Iterator[Match]:
    if (own := _projection(term)) is None:
        yield from _with_residual(graph, term)
        return
    if own.x is not None:
        refusal = why_not_fp8(graph, own.base)
        siblings = [x for x in _siblings(graph, own.x) if why_not_fp8(graph, x.base) == refusal]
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


def _with_residual(graph: Graph, total: Term) -> Iterator[Match]:
    """The sum that ends a layer. One within it is better left to the norm that follows."""
    for residual, result in (
        either_way(total, "add") if all(x.op == "output" for x in total.node.users) else ()
    ):
        own = _projection(result) if isinstance(residual, Term) and isinstance(result, Term) else None
        if own is None or own.x is None or own.base.args[2] or _siblings(graph, own.x) != [own]:
            continue
        is_alike = residual.dtype == result.dtype and same_shape(residual.shape, result.shape)
        is_made_with_x = any(residual in source.outputs for source in _sources(graph, own.x))
        if is_alike and not is_made_with_x and result.value.requires_grad == total.value.requires_grad:
            yield from _matches(graph, own.x, [own], residual, total)


def _matches(
    graph: Graph,
    x: Term,
    members: Sequence[_Projection],
    residual: Term | None = None,
    total: Term | None = None,
) -> Iterator[Match]:
    """`total` is the sum of a single member's result and the `residual`."""
    adapters = [each.adapter for each in members if each.adapter]
    results = [total or each.result for each in members]
    group = _Group(graph, members, residual)
    if not (adapters or members[0].format or group.trains or group.precision):
        return
    description = _SHARED if len(members) > 1 else ""
    credits, keeps_x = (
        [(_LORA, each.result) for each in members if each.adapter],
        bool(adapters) or group.learns,
    )
    match = functools.partial(
        Match,
        op=choices.FP8 if group.precision else OP,
        draws=[each.dropout.node for each in adapters if each.dropout],
        fp8_site=group.precision.site if group.precision else None,
    )
    for source in _sources(graph, x, keeps_x, group.fp8 is not None):
        is_inside = source.fp8_producer is not None  # A gate, whose gradient the layer's function gives too.
        if not is_inside or all(each is None or each.dtype == x.dtype for each in source.inputs):
            yield match(
                description,
                inputs=(*source.inputs, *group.inputs),
                outputs=(*results, *(() if is_inside else source.outputs)),
                run=group.after(graph, source, x.dtype),
                also=credits,
                follows=[(source.description, x), *source.also],
                saves=(*source.saves, x),
            )
    if len(members) > 1 or adapters or group.precision:
        # Where the sum cannot be taken, the adapter still may be, and is reported then.
        description = description or ("" if residual or not adapters else _LORA)
        yield match(
            description,
            inputs=(x, *group.inputs),
            outputs=results,
            run=group.on_its_input(),
            also=[] if description == _LORA else credits,
            saves=(x,) if keeps_x else (),
        )


class _Group:
    """Layers on one input. All that every call has in common is worked out here, once."""

    def __init__(self, graph: Graph, members: Sequence[_Projection], residual: Term | None) -> None:
        bases = [each.base for each in members]
        self.trains = any(each.result.value.requires_grad for each in members)
        self.learns = any(base.args[1] and base.args[1].value.requires_grad for base in bases)
        self.precision = None if members[0].format else of_linear_layers(graph, bases)
        self.fp8 = self.precision if self.precision and not self.precision.refusal else None
        adapted = [(layer, each.adapter) for layer, each in enumerate(members) if each.adapter]
        weights = [term for each in members for term in each.base.args[1:3]]
        weights += [term for _, each in adapted for term in (each.down, each.up)]
        self.inputs = [
            *weights,
            *(x for each in members for x in each.format if isinstance(x, Term)),
            residual,
        ]
        self._weights, self._dtype = len(weights), members[0].base.dtype
        # Terms stay out of what runs: their fake tensors would keep the whole trace alive.
        self._formats: list[Any] = [
            [... if isinstance(x, Term) else x for x in each.format] for each in members
        ]
        self._dense = () if members[0].format else (DENSE,) * len(members)
        ends = list(itertools.accumulate(fixed(each.down.shape[0]) for _, each in adapted))
        self._adapters = [
            Adapter(layer, slice(start, end), each.scale, each.dropout.args[1] if each.dropout else 0.0)
            for (layer, each), start, end in zip(adapted, [0, *ends], ends, strict=False)
        ]
        # With a cast or an adapter, the shared work repays the host at any size.
        dtypes = {x.dtype for each in members for x in (each.result, *each.base.args[:3]) if x}
        is_plain = self._dense and not adapted and len(dtypes) == 1
        self._outputs = sum(example(each.result.shape[-1]) for each in members) if is_plain else 0

    def on_its_input(self) -> Callable[..., Any]:
        def run(x: Tensor, *tensors: Any) -> Any:
            return self._run(x, tensors)

        return self.fp8.choosing(lambda x, *tensors: self._run_in_fp8(x, tensors), run) if self.fp8 else run

    def after(self, graph: Graph, source: Match, dtype: Any) -> Callable[..., Any]:
        run, producer = _After(source, source.producer, dtype, self._run).run, source.producer
        if not self.fp8:
            return run
        if source.fp8_producer:
            producer = source.fp8_producer(
                saves=self.trains,
                has_adapters=bool(self._adapters),
                learns=self.learns,
                quantizes_grads=all(is_made_in_fp8(graph, each) for each in source.inputs),
            )
        return self.fp8.choosing(_After(source, producer, dtype, self._run_in_fp8).run, run)

    def _run(
        self, x: Any, tensors: Sequence[Any], producer: Producer | None = None, origins: Sequence[Any] = ()
    ) -> Sequence[Tensor] | Unfused:
        weights, residual = tensors[: self._weights], tensors[-1]
        layers = Layers(self._dense or self._made(iter(tensors[self._weights :])), self._adapters, producer)
        first = origins[0] if x is None else x
        if self._outputs and (reason := payoff.why_not_projections(first.numel() * self._outputs)):
            return Unfused(reason, one_by_one(layers, x, weights, origins, residual))
        results, reason = project(layers, x, weights, origins, residual)
        return Unfused(reason, results) if reason else results

    def _run_in_fp8(
        self, x: Any, tensors: Sequence[Any], producer: Producer | None = None, origins: Sequence[Any] = ()
    ) -> Sequence[Tensor] | Unfused:
        formats = [Fp8Layer(self._dtype, checkpoints.saves_activations()) for _ in self._formats]
        layers = Layers(formats, self._adapters, producer)
        results, reason = project(layers, x, tensors[: self._weights], origins, tensors[-1])
        return Unfused(reason, results) if reason else results

    def _made(self, tensors: Iterator[Tensor]) -> list[Format]:
        return [make(*(next(tensors) if x is ... else x for x in given)) for make, *given in self._formats]


class _After:
    """The norm or the gate, and then the layers on its result."""

    def __init__(
        self, source: Match, producer: Producer | None, dtype: Any, layers: Callable[..., Any]
    ) -> None:
        self._count, self._make, self._producer = len(source.inputs), source.run, producer
        self._dtype, self._layers = dtype, layers

    def run(self, *tensors: Any) -> Any:
        inputs, weights = tensors[: self._count], tensors[self._count :]
        producer = self._producer
        producer = producer if producer and (producer.forward or checkpoints.saves_activations()) else None
        if producer and producer.backward:
            return self._layers(None, weights, producer, inputs)
        if (made := self._make(*inputs)) is None:
            return None
        x = made[0] if made[0].dtype == self._dtype else made[0].to(self._dtype)
        origins: Any = ()
        if producer:
            row, residual, *parameters = inputs
            origins = (row if residual is None else made[1], *parameters)
        found = self._layers(x, weights, producer, origins)
        return Unfused(found.reason, [*found.results, *made]) if type(found) is Unfused else [*found, *made]


def _holds_an_adapter(module: nn.Module) -> bool:
    """Matrices of (rank, inputs) and (outputs, rank), and a layer from those inputs to those outputs."""
    shapes = {x.shape for x in module.parameters() if not nn.parameter.is_lazy(x) and x.ndim == 2}
    # A quantised weight has another shape than its layer.
    sizes = ((vars(x).get("out_features"), vars(x).get("in_features")) for x in module.modules())
    layers = {*map(tuple, shapes), *sizes}
    return any(
        rank == same and rank < min(inputs, outputs) and (outputs, inputs) in layers
        for (rank, inputs), (outputs, same) in itertools.product(shapes, shapes)
    )


PROJECTIONS = Pattern(_find, frozenset(), may_be_in=_holds_an_adapter)
