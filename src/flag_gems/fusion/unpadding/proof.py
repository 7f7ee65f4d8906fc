"""Whether a graph that was captured on a padded batch gives the same tokens from one packed row."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from flag_gems.fusion import effects, rewriting, spellings
from flag_gems.fusion.patterns.attention import WRITTEN_OUT
from flag_gems.fusion.sites import Graph
from flag_gems.fusion.terms import fixed, name_of, value_of
from flag_gems.fusion.tokens import SDPA, Proof, TokensMeet, expression, is_symbol
from flag_gems.fusion.transformers import cache
from flag_gems.runtime.torch_adapter import tree_leaves
from flag_gems.runtime.tracing import example

_ATTENTION_DROPOUT = "attention with dropout, whose draws only PyTorch's kernel makes"


@dataclass(frozen=True)
class Tokens:
    why_padded: str | None
    draws: bool = False
    """Whether it has dropout."""


def tokens_of(graph: fx.Graph, traits: effects.Traits) -> Tokens:
    """Before the graph is rewritten, while its nodes have traced values."""
    inputs = [x for x in graph.find_nodes(op="placeholder") if isinstance(value_of(x), Tensor)]
    given = [x for x in inputs if not str(x.target).startswith("L_module_")]
    hidden = next((x for x in map(value_of, given) if x.ndim == 3 and x.is_floating_point()), None)
    if hidden is None or not is_symbol(hidden.shape[1]):
        return Tokens("works at only one length")
    batch, length = hidden.shape[:2]
    if not (is_symbol(batch) or fixed(batch) == 1) or expression(batch) == expression(length):
        return Tokens("works at only one batch size")
    if traits.written:
        return Tokens("changes an input or a buffer in place")
    if cache.indices_in(graph)[1]:
        return Tokens("asks its cache for a length")
    rewriting.drop_idle_calls(graph)
    try:
        _prove(graph, inputs, given, batch, length)
    except TokensMeet as place:
        return Tokens(f"may mix its tokens in {place}")
    return Tokens(None, draws=any(map(effects.is_dropout, graph.nodes)))


def _prove(
    graph: fx.Graph, inputs: Sequence[fx.Node], given: Sequence[fx.Node], batch: Any, length: Any
) -> None:
    proofs = [Proof(size, batch, length) for size in (length, batch) if is_symbol(size)]
    masks = [x for x in given if proofs[0].is_square(value_of(x))]
    batch, length = expression(batch), expression(length)

    def begins_with(x: Any, *shapes: tuple[Any, ...]) -> bool:
        sizes = tuple(map(expression, x.shape)) if isinstance(x, Tensor) else ()
        return any(sizes[: len(shape)] == shape for shape in shapes)

    def has_tokens(x: Any) -> bool:
        return any(proof.dim_of(x) is not None for proof in proofs)

    for node in inputs:
        is_packed = node in given and begins_with(value_of(node), (batch, length), (1, length))
        if node not in masks and not is_packed and has_tokens(value_of(node)):
            raise TokensMeet("an input that is not (batch, length, ...)")
    scores = set(_written_out_attention(graph, masks, proofs))
    for node in graph.nodes:
        if not node.op.startswith("call") or node in scores:
            continue
        if name_of(node) == SDPA:
            options = dict(zip(("attn_mask", "dropout_p"), node.args[3:], strict=False)) | dict(node.kwargs)
            if options.get("dropout_p"):
                raise TokensMeet(_ATTENTION_DROPOUT)
            if options.get("attn_mask") not in masks or options.get("is_causal"):
                raise TokensMeet("attention under another mask than the model's")
        elif "dropout" in name_of(node):
            # A mask is drawn in memory order.
            is_in_order = begins_with(value_of(node), (batch, length), (batch * length,))
            is_in_order = is_in_order and example(value_of(node.all_input_nodes[0])).contiguous
            if not (effects.is_dropout(node) and is_in_order and not effects.written_by(node)):
                raise TokensMeet("dropout whose draws we cannot repeat")
        elif "." not in name_of(node) and effects.may_draw(node):
            raise TokensMeet(name_of(node))
        for proof in proofs:
            proof.check(node, masks)
    for x in map(value_of, tree_leaves(graph.find_nodes(op="output")[0].args)):
        if not begins_with(x, (batch, length), (batch * length,)):
            raise TokensMeet("a result that has no row for each")
    for keys in (x for node in graph.nodes if cache.is_update(node) for x in value_of(node)):
        if keys.ndim != 4 or (expression(keys.shape[0]), expression(keys.shape[2])) != (batch, length):
            raise TokensMeet("its cache")


def _written_out_attention(
    graph: fx.Graph, masks: Collection[fx.Node], proofs: Sequence[Proof]
) -> Iterator[fx.Node]:
    """The calls from the scores to the result, of each attention under one of the masks."""
    if not masks or all(name_of(x) != "matmul" for x in graph.nodes):
        return
    view = Graph(spellings.read(graph), frozenset())
    for match in (x for term in set(view.terms.values()) for x in WRITTEN_OUT.find(view, term)):
        *qkv, mask, _ = match.inputs
        if match.obstacle:
            raise TokensMeet(_ATTENTION_DROPOUT if "dropout" in match.obstacle else "its mask's gradient")
        if mask and mask.node in masks and all(x.attends([y.value for y in qkv if y]) for x in proofs):
            ends, inside = {x.node for x in match.inputs if x}, set()
            pending = [match.outputs[0].node]
            while pending:
                if (node := pending.pop()) not in ends and node not in inside:
                    inside.add(node)
                    pending += node.all_input_nodes
            yield from inside
