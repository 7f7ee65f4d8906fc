"""Rotary embeddings: (a, b) -> (a * cos - b * sin, b * cos + a * sin), for pairs of a head's features."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from flag_gems.fusion.patterns.norm import Norm, norm_in
from flag_gems.fusion.sites import Graph, Match, Pattern
from flag_gems.fusion.spellings import last_index
from flag_gems.fusion.terms import Term, either_way, fixed, name_of, narrowest, same_shape, scaled
from flag_gems.ops.norm.ops import rms_norm_op
from flag_gems.ops.rope.ops import norm_rope_op, rope_op


@dataclass(frozen=True)
class _Style:
    reads_interleaved: bool
    """Whether a pair is neighbours, and not a feature of each half."""
    writes_interleaved: bool
    backwards: bool = False


@dataclass(frozen=True)
class _Rotation:
    x: Term
    cos: Term
    sin: Term | None
    """None if `cos` is complex, and holds both."""
    style: _Style
    pairs: int
    writes: tuple[fx.Node, ...] = ()


def _pair_of(a: Any, b: Any) -> tuple[Term, bool] | None:
    """The tensor whose pairs these are the members of, and whether they are interleaved."""
    match narrowest(a), narrowest(b):
        case Term("part", (x, *first)), Term("part", (same, *second)) if narrowest(x) == narrowest(same):
            width = x.width
            if (first, second) == ([0, width // 2, 1], [width // 2, width, 1]) and width % 2 == 0:
                return narrowest(x), False
            if (first, second) == ([0, width - 1, 2], [1, width, 2]):
                return narrowest(x), True
    return None


def _products(term: Any) -> Iterator[tuple[tuple[float, Any, Any], tuple[float, Any, Any]]]:
    """Each way to read a sum or a difference as two of sign * tensor * table."""

    def readings(product: Any, sign: float) -> Iterator[tuple[float, Any, Any]]:
        outer, product = scaled(product)
        for a, b in either_way(product, "mul"):
            (first, x), (second, table) = scaled(a), scaled(b)
            if isinstance(x, Term) and isinstance(table, Term):
                yield sign * outer * first * second, x, table

    match narrowest(term):
        case Term("add" | "sub" as op, (left, right)):
            for one in readings(left, 1):
                for other in readings(right, 1 if op == "add" else -1):
                    yield from ((one, other), (other, one))


def _by_features(term: Term) -> _Rotation | None:
    """x * cos + join(-b, a) * sin, with an angle for each feature."""
    for (one, x, cos), (sign, turned, sin) in _products(term):
        if one == 1 and turned.op in ("cat", "weave") and len(turned.args) == 2:
            (of_b, b), (of_a, a) = map(scaled, turned.args)
            interleaved = turned.op == "weave"
            if (
                _pair_of(a, b) == (x, interleaved)
                and of_a == -of_b
                and abs(sign * of_a) == 1
                and cos.width == x.width
            ):
                style = _Style(interleaved, interleaved, backwards=sign * of_a < 0)
                return _Rotation(x, cos, sin, style, x.width // 2)
    return None


def _by_pairs(first: Any, second: Any, interleaved: bool) -> _Rotation | None:
    """The two members' results, with an angle for each pair."""
    for (one, a, cos), (sign, b, sin) in _products(first):
        pair = _pair_of(a, b)
        turns = one == 1 and abs(sign) == 1 and ((1, b, cos), (-sign, a, sin)) in _products(second)
        if pair and turns and cos.width == a.width:
            return _Rotation(pair[0], cos, sin, _Style(pair[1], interleaved, backwards=sign > 0), a.width)
    return None


def _complex(term: Term) -> _Rotation | None:
    if not (term.op == "reshape" and term.args[0].op == "real"):
        return None
    for z, turns in either_way(term.args[0].args[0], "mul"):
        match z:
            case Term("complex", (paired,)) if narrowest(paired).op == "reshape":
                x = narrowest(narrowest(paired).args[0])
                fits = isinstance(turns, Term) and turns.dtype.is_complex and turns.width == z.width
                if fits and z.width and same_shape(x.shape[:-1], z.shape[:-1]):
                    return _Rotation(x, turns, None, _Style(True, True), z.width)
    return None


def _assigned(graph: Graph, term: Term) -> _Rotation | None:
    """Into the even and the odd features of an empty tensor."""
    if name_of(term.node) != "empty_like":
        return None
    writes = tuple(x for x in term.node.users if name_of(x) == "setitem" and x.args[0] is term.node)
    indices = [last_index(term, x.args[1]) for x in writes]
    if indices not in ([slice(start, None, 2), slice(1, None, 2)] for start in (0, None)):
        return None
    if any(reader < writes[-1] for reader in term.node.users if reader not in writes):
        return None
    first, second = (graph.terms.get(x.args[2]) for x in writes)  # type: ignore[arg-type]
    rotation = _by_pairs(first, second, interleaved=True)
    return rotation and replace(rotation, writes=writes)


def _rotation(graph: Graph, term: Term) -> _Rotation | None:
    rotation = None
    match term:
        case Term("round", (wide,)):
            rotation = _rotation(graph, wide)
        case Term("cat" | "weave" as op, (first, second)):
            rotation = (
                _by_pairs(first, second, op == "weave")
                or (op == "cat" and _partial(graph, first, second))
                or None
            )
        case _:
            rotation = _by_features(term) or _complex(term) or _assigned(graph, term)
    return rotation if rotation and same_shape(rotation.x.shape, term.shape) else None


def _partial(graph: Graph, turned: Term, rest: Term) -> _Rotation | None:
    if (rotation := _rotation(graph, turned)) is None:
        return None
    match rotation.x, narrowest(rest):
        case Term("part", (x, 0, stop, 1)), Term("part", (same, start, end, 1)):
            is_rest = narrowest(x) == narrowest(same) and (start, end) == (stop, x.width)
            keeps_order = rotation.style.reads_interleaved == rotation.style.writes_interleaved
            if is_rest and keeps_order and not rotation.writes:
                return replace(rotation, x=narrowest(x))
    return None


def _heads_dim(rotation: _Rotation) -> int | None:
    """Counted from the end. All of the heads of a token must turn by the same angles."""
    x, cos, sin = rotation.x, rotation.cos, rotation.sin or rotation.cos
    if x.ndim not in (3, 4) or cos.ndim > x.ndim or not same_shape(cos.shape, sin.shape):
        return None
    shared = [dim for dim in (-3, -2) if cos.ndim < -dim or fixed(cos.shape[dim]) == 1]
    return max(shared, key=lambda dim: fixed(x.shape[dim]) != 1, default=None)


def _partners(graph: Graph, term: Term, rotation: _Rotation, heads: int) -> Iterator[tuple[Term, _Rotation]]:
    """Earlier rotations by the same angles, the nearest first."""

    def tokens(x: Term) -> list[Any]:
        return [size for dim, size in enumerate(x.shape, -x.ndim) if dim != heads]

    node = term.node
    while (node := node.prev).op != "root":
        other = graph.terms.get(node)
        if other and other.node is node and other.dtype == term.dtype and (found := _rotation(graph, other)):
            alike = replace(found, x=rotation.x, writes=rotation.writes) == rotation
            if alike and found.x != rotation.x and same_shape(tokens(found.x), tokens(rotation.x)):
                yield other, found


def _find(graph: Graph, term: Term) -> Iterator[Match]:
    if (k := _rotation(graph, term)) is None:
        return
    heads = _heads_dim(k)
    run = functools.partial(_run, k.style, k.pairs, heads or 0, term.dtype)
    if heads is None:
        yield Match(
            "RoPE", "rope", (k.x,), (term,), run, "its angles differ from head to head", writes=k.writes
        )
        return
    writes, tables = k.writes, (k.cos, k.sin)
    is_learned = any(x and x.value.requires_grad for x in tables)
    for other, q in itertools.islice(_partners(graph, term, k, heads), 1):
        yield from _with_norms(graph, (q, k), (other, term), heads)
        inputs: Any = (q.x, k.x, *tables)
        saves = inputs if is_learned else tables
        yield Match("RoPE", "rope", inputs, (other, term), run, writes=q.writes + writes, saves=saves)
    yield from _with_norms(graph, (k,), (term,), heads)
    inputs = (k.x, None, *tables)
    yield Match("RoPE", "rope", inputs, (term,), run, writes=writes, saves=inputs if is_learned else tables)


def _head_norm(x: Term, heads: int) -> tuple[Norm, Term, bool] | None:
    """The RMSNorm of each head that gave x, its result, and whether its input has the heads first."""
    is_transposed = x.op == "permute" and x.args[1] == (0, 2, 1, 3)
    result = narrowest(x.args[0]) if is_transposed else x
    norm = norm_in(result) if x.ndim == 4 else None
    if norm is None or norm.centred or result.dtype.itemsize < norm.x.dtype.itemsize:
        return None
    return norm, result, (heads == -3) != is_transposed


def _with_norms(
    graph: Graph, rotations: Sequence[_Rotation], outputs: Sequence[Term], heads: int
) -> Iterator[Match]:
    found = [each for rotation in rotations if (each := _head_norm(rotation.x, heads))]
    last, norms = rotations[-1], [norm for norm, _, _ in found]
    kinds = {(float(x.eps), x.rounded_to == x.x.dtype, heads_first, x.x.dtype) for x, _, heads_first in found}
    is_learned = any(x and x.value.requires_grad for x in (last.cos, last.sin))
    keeps_order = last.style.reads_interleaved == last.style.writes_interleaved
    if (
        len(found) == len(rotations)
        and len(kinds) == 1
        and keeps_order
        and not is_learned
        and "rms_norm" in graph.ops
    ):
        no_k = [None] * (2 - len(norms))
        inputs = (*(n.x for n in norms), *no_k, *(n.weight for n in norms), *no_k, last.cos, last.sin)
        run = functools.partial(
            _run_with_norms, last.style, last.pairs, heads, outputs[0].dtype, *kinds.pop()[:3]
        )
        also, writes = (
            [("RMSNorm", result) for _, result, _ in found],
            [x for each in rotations for x in each.writes],
        )
        yield Match("RoPE", "rope", inputs, outputs, run, also=also, writes=writes, saves=inputs)


def _run_with_norms(
    style: _Style,
    pairs: int,
    heads: int,
    dtype: torch.dtype,
    eps: float,
    round_first: bool,
    heads_first: bool,
    *tensors: Any,
) -> Any:
    q, k, q_weight, k_weight, cos, sin = tensors
    norms = 1 if k is None else 2
    if heads_first:
        q, k = (x if x is None else x.transpose(1, 2) for x in (q, k))
    if k is None:
        k = q.detach()[:, :, :0]
    tables = _tables(style, pairs, heads, cos, sin)
    results = norm_rope_op.attempt(
        q, k, q_weight, k_weight, *tables, eps, round_first, style.writes_interleaved, dtype
    )
    if results is None:
        return None
    # It is counted under the names by which it is selected, too.
    rope_op.counter.triton += 1
    rms_norm_op.counter.triton += norms
    return [x.transpose(1, 2) for x in results[:norms]] if heads == -3 else results


def _run(
    style: _Style, pairs: int, heads: int, dtype: torch.dtype, q: Tensor, k: Any, cos: Tensor, sin: Any
) -> Any:
    if k is None:
        k = q.detach().narrow(heads, 0, 0)
    if style.reads_interleaved != style.writes_interleaved:
        members = (pairs, 2) if style.reads_interleaved else (2, pairs)
        q, k = (x.unflatten(-1, members).mT.flatten(-2) for x in (q, k))
    tables = _tables(style, pairs, heads, cos, sin)
    options = (None, style.writes_interleaved, heads == -3, dtype)
    if q.ndim == 4:
        return rope_op.attempt(q, k, *tables, *options)
    results = rope_op.attempt(q[None], k[None], *tables, *options)
    return results and [x.squeeze(0) for x in results]


def _tables(style: _Style, pairs: int, heads: int, cos: Tensor, sin: Any) -> list[Tensor]:
    """As the kernel takes them."""
    if sin is None:
        cos, sin = torch.view_as_real(cos.resolve_conj()).unbind(-1)
    tables = [cos, -sin if style.backwards else sin]
    tables = [(x if x.ndim == 4 else x[(None,) * (4 - x.ndim)]).squeeze(heads) for x in tables]
    if cos.shape[-1] == pairs:
        return [x.unsqueeze(-1) for x in tables]
    return [x.unflatten(-1, (pairs, 2)) for x in tables] if style.writes_interleaved else tables


ROTATION = Pattern(_find, frozenset(["cat", "concat", "stack", "view_as_complex", "empty_like"]))
