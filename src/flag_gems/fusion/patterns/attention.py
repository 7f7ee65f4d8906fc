"""Attention written out as two matmuls and a softmax, and SDPA under a mask whose window we know."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from flag_gems.fusion.sites import Graph, Match, Pattern
from flag_gems.fusion.terms import Term, either_way, fixed, is_number, narrowest, same_shape, scaled
from flag_gems.fusion.transformers.attention import attend, attend_by_rule

_SWALLOWS_SCORES = -1e9
"""A score that is filled with this or less has no weight beside any that is not."""


@dataclass(frozen=True)
class _Scores:
    q: Term
    k: Term
    scale: float
    cap: float | None = None
    mask: Term | None = None
    fill: float | None = None
    """What a boolean mask puts in place of a score."""
    hides: bool = False
    """Whether it does so where it is true."""


def _unrounded(term: Any) -> Any:
    """Scores and weights may be rounded on their way. The kernel keeps fp32."""
    return _unrounded(term.args[0]) if isinstance(term, Term) and term.op in ("widen", "round") else term


def _product(term: Any) -> _Scores | None:
    outer, term = scaled(_unrounded(term))
    match _unrounded(term):
        case Term("tanh", (inner,)) if outer > 0 and (scores := _product(inner)) and not scores.cap:
            return replace(scores, scale=scores.scale * outer, cap=outer)
        case Term("matmul", (left, right)):
            (of_q, q), (of_keys, keys) = scaled(left), scaled(right)
            if keys.op == "transpose":
                of_k, k = scaled(keys.args[0])
                return _Scores(q, k, outer * of_q * of_keys * of_k)
    return None


def _scores(term: Any) -> _Scores | None:
    match term := _unrounded(term):
        case Term("where", (mask, a, b)) if is_number(a) != is_number(b):
            fill, scores = (a, _product(b)) if is_number(a) else (b, _product(a))
            if scores and fill <= _SWALLOWS_SCORES:
                return replace(scores, mask=mask, fill=fill, hides=is_number(a))
    for product, mask in either_way(term, "add"):
        if isinstance(mask, Term) and mask.dtype.is_floating_point and (scores := _product(product)):
            return replace(scores, mask=mask)
    return _product(term)


def _softmax_of(term: Any) -> Any:
    match _unrounded(term):
        case Term("softmax", (logits,)):
            match logits := _unrounded(logits):
                case Term("sub", (x, Term("max", (same,)))) if x == same:
                    return x
            return logits
    return None


def _with_sinks(weights: Term) -> tuple[_Scores | None, Term | None]:
    match weights.op == "all but last" and _softmax_of(weights.args[0]):
        case Term("cat", (scores, Term("expand", (sinks,)))) if sinks.ndim in (3, 4):
            if [fixed(size) for size in (*sinks.shape[:-3], *sinks.shape[-2:])] == [1] * (sinks.ndim - 1):
                return _scores(scores), sinks
    return None, None


def _ungrouped(x: Term) -> Term:
    """Keys or values before each head was repeated for its group of queries."""
    match x := narrowest(x):
        case Term("repeat", (heads, _, 1)) if x.ndim == 4:
            return heads
        case Term("reshape", (Term("expand", (Term("reshape", (heads,)) as spaced,)) as copies,)):
            if heads.ndim == x.ndim == 4 and same_shape(
                spaced.shape, (*heads.shape[:2], 1, *heads.shape[2:])
            ):
                kept = (heads.shape[0], *heads.shape[2:])
                if all(same_shape(kept, (each.shape[0], *each.shape[-2:])) for each in (x, copies)):
                    return heads if same_shape(copies.shape[:2], heads.shape[:2]) else x
    return x


def _keys_and_values(k: Term, v: Term) -> tuple[Term, Term]:
    few = _ungrouped(k), _ungrouped(v)
    return few if same_shape(few[0].shape[:-1], few[1].shape[:-1]) else (k, v)


def _find_written_out(graph: Graph, term: Term) -> Iterator[Match]:
    if term.op != "matmul" or term.ndim not in (3, 4):
        return
    weights, v, obstacle = _unrounded(term.args[0]), narrowest(term.args[1]), None
    if weights.op == "dropout":
        weights, obstacle = _unrounded(weights.args[0]), "its dropout must draw PyTorch's numbers"
    scores, sinks = (
        _with_sinks(weights) if weights.op == "all but last" else (_scores(_softmax_of(weights)), None)
    )
    if scores is None or not all(same_shape(x.shape[:-2], term.shape[:-2]) for x in (scores.q, scores.k, v)):
        return
    if not same_shape(scores.q.shape[:-1], term.shape[:-1]) or (sinks and term.ndim == 3):
        return
    if scores.mask and scores.mask.value.requires_grad:
        obstacle = "its mask needs a gradient"
    inputs = (scores.q, *_keys_and_values(scores.k, v), scores.mask, sinks)
    run = functools.partial(_run, scores.scale, scores.cap, scores.fill, scores.hides)
    yield Match("attention written out", "attention", inputs, (term,), run, obstacle, saves=(*inputs, term))


def _run(scale: float, cap: float | None, fill: float | None, hides: bool, *tensors: Any) -> Any:
    q, k, v, mask, sinks = tensors
    if hides:
        mask = ~mask
    if fill is not None and fill > -math.inf and sinks is None:
        # A row that is all fill weighs every key alike, and sends no gradient to its scores.
        sees = mask.any(-1, keepdim=True)
        q, mask = q * sees, mask | ~sees
    if q.ndim == 4:
        out = attend(
            q, k, v, mask, None if sinks is None else sinks.reshape(-1).expand(q.shape[1]), cap, scale
        )
        return out if out is None else [out]
    out = attend(q[None], k[None], v[None], mask, None, cap, scale)
    return out if out is None else [out[0]]


def _find_sdpa(graph: Graph, term: Term) -> Iterator[Match]:
    match term:
        case Term("sdpa", (q, k, v, Term() as mask, scale)) if (
            mask.dtype == torch.bool and mask.ndim == q.ndim == 4
        ):
            if scale is None or is_number(scale):
                qkv, run = (q, *_keys_and_values(k, v)), functools.partial(_run_sdpa, scale)
                yield Match("", "attention", (*qkv, mask), (term,), run, saves=(*qkv, term))


def _run_sdpa(scale: float | None, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Any:
    out = attend_by_rule(q, k, v, mask, scale)
    return out if out is None else [out]


WRITTEN_OUT = Pattern(_find_written_out, frozenset(["softmax"]))
MASKED_SDPA = Pattern(_find_sdpa, frozenset())
