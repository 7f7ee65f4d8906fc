"""Chooses, at each call of a site, between its FP8 form and its plain one, and tells `report()` which."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor, fx

from flag_gems.fusion import choices, payoff, trial
from flag_gems.fusion.fp8.rules import linear_in, why_not, why_not_weight
from flag_gems.fusion.sites import Graph, Site, Unfused
from flag_gems.fusion.terms import Term, path_of
from flag_gems.runtime.torch_adapter import FakeTensor
from flag_gems.runtime.tracing import example

DESCRIPTION = "FP8 matmul"
_MANY_TOKENS = 2**31
Run = Callable[..., Any]


def why_too_small(x: Tensor, outputs: int, choices_per_token: int = 1, matrices: int = 1) -> str | None:
    """A graph's first call and a dry run stand for calls of every length."""
    tokens = x.numel() // x.shape[-1] * choices_per_token
    is_for_all = tokens and (trial.thread.is_comparing or type(x) is FakeTensor)
    return payoff.why_not_fp8(_MANY_TOKENS if is_for_all else tokens, x.shape[-1], outputs, matrices)


class Precision:
    """Of one site. It holds no terms, whose fake tensors would keep the whole trace alive."""

    def __init__(self, results: Sequence[Term], refusal: str | None, why_not_now: Run) -> None:
        """`why_not_now` takes the site's inputs."""
        self.refusal, self._why_not_now = refusal, why_not_now
        self.site = Site([(DESCRIPTION, path_of(x.node)) for x in results], refusal, shares_a_call=True)

    def choosing(self, in_fp8: Run, as_it_is: Run) -> Run:
        def run(*inputs: Any) -> Any:
            self.site.reason = self._why_not_now(*inputs)
            if self.site.reason:
                return as_it_is(*inputs)
            if trial.thread.is_comparing:
                self.site.reason = "its only call so far was compared with its own code"
                return trial.compare_fp8(in_fp8, as_it_is, inputs)
            results = in_fp8(*inputs)
            if results is None or type(results) is Unfused:
                self.site.reason = "its kernel declined the call" if results is None else results.reason
            return results

        return run


def of_linear_layers(graph: Graph, layers: Sequence[Term]) -> Precision | None:
    """For those on one input. Their site's first input has that one's shape."""
    if choices.FP8 not in graph.ops:
        return None
    outputs = sum(example(x.shape[-1]) for x in layers)
    return Precision(layers, why_not(graph, layers[0]), lambda x, *_: why_too_small(x, outputs))


def of_experts(graph: Graph, result: Term, inputs: Sequence[Any]) -> Precision | None:
    """`inputs` are `stock_experts`' tensors."""
    if choices.FP8 not in graph.ops:
        return None
    x, _, _, w1, w2, *_ = inputs
    experts, outputs = example(w1.shape[0]), example(w1.value).numel // example(w1.shape[0] * x.shape[-1])
    refusal = why_not_weight(w1) or why_not_weight(w2)
    return Precision([result], refusal, lambda x, ids, *_: why_too_small(x, outputs, ids.shape[1], experts))


def left_over(graph: Graph, replaced: Collection[fx.Node]) -> list[Site]:
    """For the report, the linear layers whose every match was refused."""
    if choices.FP8 not in graph.ops:
        return []
    layers = (
        x for node, x in graph.terms.items() if x.node is node and node not in replaced and linear_in(x)
    )
    reason = "one of its tensors is changed in place, or its calls cannot be moved"
    return [Site([(DESCRIPTION, path_of(x.node))], why_not(graph, x) or reason) for x in layers]
