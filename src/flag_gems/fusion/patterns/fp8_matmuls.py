"""Linear layers that are written as a matmul with a parameter, as GPT-2's are. Only FP8 changes them."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from flag_gems.fusion import checkpoints, choices
from flag_gems.fusion.fp8 import precision as fp8
from flag_gems.fusion.fp8.rules import linear_in
from flag_gems.fusion.sites import Graph, Match, Pattern, Unfused
from flag_gems.fusion.terms import Term
from flag_gems.ops.fp8.linear import Fp8Layer
from flag_gems.ops.linear.projections import Layers, project


def _find(graph: Graph, term: Term) -> Iterator[Match]:
    if (
        term.op != "linear"
        and (layer := linear_in(term))
        and (precision := fp8.of_linear_layers(graph, [term]))
    ):
        run: Any = functools.partial(_as_it_is, layer.is_transposed)
        if not precision.refusal:
            run = precision.choosing(functools.partial(_in_fp8, layer.is_transposed, term.dtype), run)
        yield Match("", choices.FP8, layer[:3], (term,), run, fp8_site=precision.site)


def _as_it_is(is_transposed: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    matrix = weight if is_transposed else weight.T
    return [x @ matrix if bias is None else torch.addmm(bias, x, matrix)]


def _in_fp8(is_transposed: bool, dtype: torch.dtype, x: Tensor, *parameters: Any) -> Any:
    layers = Layers([Fp8Layer(dtype, checkpoints.saves_activations(), is_transposed)])
    results, reason = project(layers, x, parameters)
    return Unfused(reason, results) if reason else results


FP8_MATMULS = Pattern(_find, frozenset())
