"""Attention on (batch, heads, length, dim), with causal masks aligned top-left as in SDPA."""

from typing import Any

import torch

from flag_gems.ops.attention import backward_kernels, cases, forward_kernels, reference, tiles
from flag_gems.ops.layout.planner import with_contiguous_rows
from flag_gems.ops.tile.sizes import FLOATS, SMALLEST_DOT, ceil_div, power_of_two
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec, describable

LARGEST_HEAD = 256
_DIMS = ("batch", "head", "row")
_BAND_BYTES = 16 * 2**20
"""How much k and v the heads that run together may hold: a share of any recent L2 cache."""


def memory_order(layout: str, like: tuple[int, ...]) -> tuple[int, ...]:
    """A result's order in memory: "contiguous", "tokens" (heads inside tokens) or "input" (`like`)."""
    if layout == "input":
        return (*(dim for dim in like if dim != 3), 3)
    return (0, 2, 1, 3) if layout == "tokens" else (0, 1, 2, 3)


@declare(
    "attention",
    aten=("scaled_dot_product_attention",),
    aliases=(
        "*scaled_dot_product*attention*",
        "*flash_attention*",
        "*efficient_attention*",
        "*cudnn_attention*",
    ),
    reference=reference.attention,
    cases=cases.attention,
)
def attention(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    mask: TensorSpec | None,
    dropout_p: float,
    causal: bool,
    scale: float,
    layout: str,
) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    """Returns the result, and for backward each row's softmax statistics and the dropout seed."""
    mask = _check(ctx, q, k, v, mask, dropout_p, causal)
    apart = reference.keeps_peaks(q.dtype, mask.dtype if mask else None, scale)
    out = ctx.empty((*q.shape[:3], v.shape[3]), q.dtype, memory_order(layout, q.order))
    rows = ctx.empty((1 + apart, *q.shape[:3]), torch.float32)
    seed = ctx.seed() if dropout_p else ctx.empty((0,), torch.int64)

    q, k, v = (with_contiguous_rows(ctx, x) for x in (q, k, v))
    written = out
    if q.shape[2] == 1 and not causal and not dropout_p:
        q, written = (_heads_as_rows(x, k.shape[1]) for x in (q, out))
        mask = mask and _heads_as_rows(mask, k.shape[1])
    variant = _choose(ctx, {"q": q, "k": k, "v": v}, causal, bool(mask or dropout_p), backward=False)
    programs = q.shape[0] * q.shape[1] * ceil_div(q.shape[2], variant.owned)
    if programs < ctx.target.processors // 2 and k.shape[2] > 4 * q.shape[2]:
        ctx.weakness = "few queries on many keys leave most of the chip idle"
    if variant.chunk:
        ctx.weakness = "fp32 without TF32 needs small tiles"
    ctx.flops += _products(q, k, causal) * (q.shape[3] + v.shape[3])
    ctx.launch(
        forward_kernels.attention,
        programs,
        **_shared(ctx, q, k, v, mask, rows, seed, dropout_p, causal, scale, variant),
        **_loaded(ctx, variant, variant.owned, q=q),
        **_loaded(ctx, variant, variant.walked, k=k, v=v),
        **strided("out", written, *_DIMS),
        band=_band(k, v) * (q.shape[1] // k.shape[1]),
        BLOCK_Q=variant.owned,
        BLOCK_K=variant.walked,
        INDEX=ctx.index_type(q, k, v, mask, out, rows),
    )
    return out, rows, seed


@declare("attention_backward", reference=reference.attention_backward, cases=cases.attention_backward)
def attention_backward(
    ctx: Context,
    grad: TensorSpec,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    mask: TensorSpec | None,
    out: TensorSpec,
    rows: TensorSpec,
    seed: TensorSpec,
    dropout_p: float,
    causal: bool,
    scale: float,
    layout: str,
    needs_mask: bool,
) -> tuple[TensorSpec, TensorSpec, TensorSpec, TensorSpec | None]:
    """Gradients of q, k, v and, not yet summed over its broadcast dimensions, of an additive mask."""
    mask = _check(ctx, q, k, v, mask, dropout_p, causal)
    apart = reference.keeps_peaks(q.dtype, mask.dtype if mask else None, scale)
    expected = TensorSpec.dense((1 + apart, *q.shape[:3]), torch.float32)
    require(
        all((x.shape, x.dtype) == ((*q.shape[:3], v.shape[3]), q.dtype) for x in (grad, out))
        and (rows.shape, rows.dtype, rows.span) == (expected.shape, expected.dtype, expected.span)
        and (not rows.numel or rows.order == expected.order)
        and (seed.shape, seed.dtype) == ((int(dropout_p > 0),), torch.int64),
        "the saved tensors are not the forward pass's",
    )
    grad_q, grad_k, grad_v = (ctx.empty(x.shape, x.dtype, memory_order(layout, x.order)) for x in (q, k, v))
    grad_mask = ctx.empty(mask.shape, torch.float32) if mask and needs_mask else None

    grad, q, k, v, out = (with_contiguous_rows(ctx, x) for x in (grad, q, k, v, out))
    variant = _choose(
        ctx, {"q": q, "k": k, "v": v, "grad": grad}, causal, bool(mask or dropout_p), backward=True
    )
    ctx.flops += _products(q, k, causal) * (3 * q.shape[3] + 2 * v.shape[3])
    shared = _shared(ctx, q, k, v, mask, rows, seed, dropout_p, causal, scale, variant)
    side = max(variant.owned, variant.walked)
    padded = max(ceil_div(q.shape[2], side), 1) * side
    notes = ctx.empty((q.shape[0] * q.shape[1] * (2 + apart), padded), torch.float32)
    shared["INDEX"] = ctx.index_type(grad, q, k, v, mask, out, notes, grad_q, grad_k, grad_v, grad_mask)
    ctx.launch(
        backward_kernels.attention_grad_q,
        q.shape[0] * q.shape[1] * padded // variant.owned,
        **shared,
        **_loaded(ctx, variant, variant.owned, q=q, grad=grad),
        **_loaded(ctx, variant, variant.walked, k=k, v=v),
        **strided("out", out, *_DIMS),
        **strided("grad_q", grad_q, *_DIMS),
        grad_mask=grad_mask,
        notes=notes,
        notes_row=padded,
        band=_band(k, v) * (q.shape[1] // k.shape[1]),
        BLOCK_Q=variant.owned,
        BLOCK_K=variant.walked,
    )
    # Each stage of a pipeline must start at a multiple of 128 bytes for the copy engine to fill it.
    copies_notes = variant.tma and variant.walked * notes.dtype.itemsize % 128 == 0
    ctx.launch(
        backward_kernels.attention_grad_kv,
        k.shape[0] * k.shape[1] * ceil_div(k.shape[2], variant.owned),
        **shared,
        **_loaded(ctx, variant, variant.walked, q=q, grad=grad),
        **_loaded(ctx, variant, variant.owned, k=k, v=v),
        **strided("grad_k", grad_k, *_DIMS),
        **strided("grad_v", grad_v, *_DIMS),
        notes=ctx.descriptor(notes, (1, variant.walked)) if copies_notes else notes,
        notes_row=None if copies_notes else padded,
        band=ceil_div(_band(q, grad), q.shape[1] // k.shape[1]),
        BLOCK_Q=variant.walked,
        BLOCK_K=variant.owned,
    )
    return grad_q, grad_k, grad_v, grad_mask


def _check(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    mask: TensorSpec | None,
    dropout_p: float,
    causal: bool,
) -> TensorSpec | None:
    """Returns the mask at the shape of the scores."""
    ctx.require_dtypes(FLOATS, q)
    require(q.dtype == k.dtype == v.dtype, "dtypes differ")
    require(q.ndim == k.ndim == v.ndim == 4, "q, k and v must have 4 dimensions")
    require(
        q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3], "shapes differ"
    )
    require(min(q.shape[1], k.shape[1]) > 0 and q.shape[1] % k.shape[1] == 0, "heads do not form groups")
    require(all(0 < x.shape[3] <= LARGEST_HEAD for x in (q, v)), f"head size is not 1 to {LARGEST_HEAD}")
    require(0 <= dropout_p <= 1, "dropout_p is not a probability")
    require(max(q.shape[2], k.shape[2], q.shape[0] * q.shape[1]) < 2**30, "a dimension is too long")
    if mask is None:
        return None
    scores = (*q.shape[:3], k.shape[2])
    require(not causal, "both a mask and is_causal")
    require(
        mask.dtype in (torch.bool, torch.float32, q.dtype), "the mask's dtype is not bool, float32 or q's"
    )
    require(mask.ndim >= 2 and mask.broadcasts_to(scores), "the mask does not broadcast to the scores")
    return mask.expand(scores)


def _heads_as_rows(x: TensorSpec, kv_heads: int) -> TensorSpec:
    """When decoding, the heads of a group fill one tile's rows, so their k and v are read once."""
    batch, heads, _, width = x.shape
    group = heads // kv_heads
    return x.view(
        (batch, kv_heads, group, width), (x.strides[0], x.strides[1] * group, x.strides[1], x.strides[3])
    )


def _products(q: TensorSpec, k: TensorSpec, causal: bool) -> int:
    """Operations for each feature of one product with the scores."""
    queries, keys = q.shape[2], k.shape[2]
    diagonal = min(queries, keys)
    visible = diagonal * (diagonal + 1) // 2 + (queries - diagonal) * keys if causal else queries * keys
    return 2 * q.shape[0] * q.shape[1] * visible


def _band(*walked: TensorSpec) -> int:
    head_bytes = sum(x.shape[2] * x.shape[3] * x.dtype.itemsize for x in walked)
    return max(1, min(_BAND_BYTES // max(head_bytes, 1), walked[0].shape[0] * walked[0].shape[1]))


def _choose(
    ctx: Context, loaded: dict[str, TensorSpec], causal: bool, extras: bool, backward: bool
) -> tiles.AttentionVariant:
    q, k, v = loaded["q"], loaded["k"], loaded["v"]
    steps = [size for x in loaded.values() for size in (x.shape[3], *x.expand(x.shape).strides[:3])]
    problem = tiles.Problem(
        heads=q.shape[0] * q.shape[1],
        queries=q.shape[2],
        keys=k.shape[2],
        dim=power_of_two(max(q.shape[3], v.shape[3]), SMALLEST_DOT),
        itemsize=q.dtype.itemsize,
        exact=q.dtype == torch.float32 and ctx.dot_precision(q.dtype) == "ieee",
        causal=causal,
        extras=extras,
        vectorised=all(x.aligned for x in loaded.values()) and all(step % 16 == 0 for step in steps),
        describable=ctx.target.descriptors and all(map(describable, loaded.values())),
        backward=backward,
    )
    default = tiles.default_variant(problem, ctx.target)
    variant = ctx.choose(problem.shape_class, default, lambda: tiles.candidates(problem, ctx.target))
    require(problem.describable or not variant.tma, "the copy engine cannot address the operands")
    require(not (variant.tma and variant.chunk), "chunks are not read through the copy engine")
    return variant


def _loaded(
    ctx: Context, variant: tiles.AttentionVariant, rows: int, **tensors: TensorSpec
) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, x in tensors.items():
        arguments |= strided(name, None if variant.tma else x, *_DIMS)
        if variant.tma:
            arguments[name] = ctx.descriptor(x, (1, 1, rows, power_of_two(x.shape[3], SMALLEST_DOT)))
    return arguments


def _shared(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    mask: TensorSpec | None,
    rows: TensorSpec,
    seed: TensorSpec,
    dropout_p: float,
    causal: bool,
    scale: float,
    variant: tiles.AttentionVariant,
) -> dict[str, Any]:
    """The arguments that all three kernels take."""
    count = rows.numel // rows.shape[0]
    planes = [rows.view((count,), (1,), plane * count) for plane in range(rows.shape[0])]
    return {
        **strided("mask", mask if mask and mask.numel else None, *_DIMS, "col"),
        "warps": variant.warps,
        "stages": variant.stages,
        "seed": seed if dropout_p else None,
        "log_sums": planes[0],
        "peaks": planes[1] if len(planes) > 1 else None,
        "scale": float(scale),
        "threshold": reference.dropout_threshold(dropout_p),
        "keep_scale": reference.keep_scale(dropout_p),
        "batches": q.shape[0],
        "heads": q.shape[1],
        "group": q.shape[1] // k.shape[1],
        "queries": q.shape[2],
        "keys": k.shape[2],
        "DIM": q.shape[3],
        "V_DIM": v.shape[3],
        "BLOCK_DIM": power_of_two(q.shape[3], SMALLEST_DOT),
        "BLOCK_V_DIM": power_of_two(v.shape[3], SMALLEST_DOT),
        "CHUNK": variant.chunk or None,
        "CAUSAL": causal,
        "NATURAL": len(planes) > 1,
        # Three TF32 products are as exact as one in fp32, and are what PyTorch's own fused kernel uses.
        "PRECISION": ctx.dot_precision(q.dtype, exact="tf32x3"),
    }
