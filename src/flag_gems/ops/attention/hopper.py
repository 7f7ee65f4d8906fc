"""The launches of the Hopper form: warp-specialised kernels for 16-bit heads of 64 and 128."""

import math
from dataclasses import replace
from typing import Any

import torch

from flag_gems.ops.attention import (
    arguments,
    grad_q_kernels,
    hopper_backward_kernels,
    hopper_forward_kernels,
    sequence_kernels,
    tiles,
)
from flag_gems.ops.attention.call import Call, Gradients
from flag_gems.runtime.context import Context
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import DescriptorSpec, TensorSpec, describable
from flag_gems.runtime.triton_adapter.gluon import why_no_gluon
from flag_gems.templates.mapping import contiguous, zeros
from flag_gems.templates.sizes import ceil_div

_OWNED = tiles.SPECIALISED.owned
_HALF = _OWNED // 2
_SWIZZLE = 128
_LONGEST = 2**28
"""Positions are 32-bit integers, of which these kernels add four. So are the statistics' coordinates."""
_WAVES_A_SECTION = 2


def why_not(ctx: Context, call: Call, moved: list[TensorSpec], is_backward: bool) -> str | None:
    """`moved` are the tensors that it would read and write through TMA."""
    q, k, v = call.q, call.k, call.v
    if ctx.target.arch != 90 or not ctx.target.descriptors or ctx.conditions.on_cpu:
        return "it runs only on a Hopper GPU"
    if q.dtype.itemsize != 2 or q.shape[3] != v.shape[3] or q.shape[3] not in (64, 128):
        return "it takes 16-bit heads of 64 or 128"
    others = set(call.options) - {"window", "packed", "segments"}
    if others or call.mask or call.dropout_p or call.planes > 1:
        return "it takes no option but a window, packing and segments"
    if not all(map(describable, moved)):
        return "TMA cannot address the operands"
    padded = q.shape[2] + _OWNED * (call.sequences.count + 2 if call.sequences else 1)
    if ctx.sizes or max(q.shape[0] * q.shape[1] * padded, k.shape[2] + abs(call.offset)) >= _LONGEST:
        return "a length grows, or is too long"
    if call.lengths[0] <= tiles.FEW_QUERIES or (call.q_segments and max(call.lengths) <= _OWNED):
        return "the queries are too few"
    if is_backward and (ctx.conditions.deterministic or call.deterministic):
        return "it adds grad_q up in no fixed order"
    return why_no_gluon()


def forward(
    ctx: Context, call: Call, out: TensorSpec, rows: TensorSpec, lse: TensorSpec | None, swizzle: int
) -> None:
    q = call.q
    units, count = q.shape[0] * q.shape[1], call.tiles(q.shape[2], _OWNED)
    # A diagonal that follows the tiles' corners crosses only the last tile of each walk.
    is_ragged = call.right is not None and bool(call.sequences or (call.offset + call.right) % _OWNED)
    ctx.launch(
        hopper_forward_kernels.hopper_attention,
        min(units * count, ctx.target.processors),
        contracts=False,
        **_descriptors(ctx, call, _HALF, q=q, out=out),
        **_descriptors(ctx, call, _OWNED, k=call.k, v=call.v),
        **_sizes_and_tables(ctx, call, count, _OWNED, by_keys=False),
        log_sums=arguments.statistics(rows).log_sums,
        lse=lse,
        # Each call has its own, so that streams and replayed graphs share none.
        counter=zeros(ctx, (1,), torch.int32),
        scale=call.scale / math.log(2),
        units=units,
        swizzle=min(swizzle, units),
        STAGES=2 if q.shape[3] == 128 else 3,
        EDGES=is_ragged or call.left is not None or call.q_segments is not None,
    )


def backward(
    ctx: Context,
    call: Call,
    grad: TensorSpec,
    out: TensorSpec,
    rows: TensorSpec,
    grads: Gradients,
    grad_lse: TensorSpec | None,
    shares: int,
) -> None:
    """With several `shares`, the gradients of k and v are fp32 and have a head for each."""
    q, k = call.q, call.k
    batch, heads, queries, dim = q.shape
    walked = 2 * 64 * 64 // dim
    blocks = call.tiles(queries, walked)
    stats = ctx.empty((batch * heads * blocks * 2 * walked,), torch.float32)
    sums = ctx.empty((batch * heads * blocks * walked * dim // 32, 32), torch.float32)
    rows_of = arguments.RowGroups(ctx, ctx.index_type(out, grad, grads.q), False, bool(call.sequences))
    by_block: dict[str, Any] = {
        "sums": sums,
        "packing": arguments.packing(call),
        "heads": heads,
        "queries": queries,
        "blocks": blocks,
        "BLOCK_Q": walked,
    }
    ctx.launch(
        grad_q_kernels.prepare_gradients,
        batch * heads * blocks,
        warps=8,
        **by_block,
        **rows_of(out=out, grad=grad),
        log_sums=arguments.statistics(rows).log_sums,
        grad_lse=grad_lse and contiguous(ctx, grad_lse),
        stats=stats,
    )
    units, count = batch * k.shape[1] * shares, call.tiles(k.shape[2], _OWNED)
    sections = max(round(units * count / (_WAVES_A_SECTION * ctx.target.processors)), 1)
    written: dict[str, Any] = {"grad_k": grads.k, "grad_v": grads.v}
    ctx.launch(
        hopper_backward_kernels.hopper_attention_backward,
        units * count,
        contracts=False,  # A large score less its own rounded value must be 0.
        **_descriptors(ctx, call, walked, q=q, grad=grad),
        **_descriptors(ctx, call, _HALF, k=k, v=call.v),
        **(written if shares > 1 else _descriptors(ctx, call, _HALF, **written)),
        **_sizes_and_tables(ctx, call, count, walked, by_keys=True),
        stats=DescriptorSpec(stats, (walked,), swizzle=0),
        sums=DescriptorSpec(sums, (128, 32), swizzle=_SWIZZLE),
        scale=float(call.scale),
        base_2_scale=call.scale / math.log(2),
        blocks=blocks,
        members=call.group // shares,
        units=units,
        swizzle=ceil_div(units, sections),
        IN_SHARES=shares > 1,
    )
    ctx.launch(
        grad_q_kernels.finish_grad_q,
        2 * batch * heads * blocks,
        **by_block,
        **rows_of(grad_q=grads.q),
        scale=float(call.scale),
    )


def _descriptors(ctx: Context, call: Call, height: int, **tensors: TensorSpec) -> dict[str, Any]:
    described = {
        name: arguments.describe_rows(ctx, x, height, x.shape[3], bool(call.sequences))
        for name, x in tensors.items()
    }
    return {name: replace(x, swizzle=_SWIZZLE) for name, x in described.items()}


def _sizes_and_tables(ctx: Context, call: Call, count: int, walked: int, by_keys: bool) -> dict[str, Any]:
    """The fields of `hopper_kernels.Sizes` that both passes fill alike, and those of `Tables`."""
    queries, keys = call.q.shape[2], call.k.shape[2]
    visibility = arguments.visibility(call)
    sides = (walked, _OWNED) if by_keys else (_OWNED, walked)
    listed = arguments.list_tiles(ctx, call, visibility, count, *sides, by_keys=by_keys)
    require(listed.base or not call.q_segments, "the Hopper form reads segments only along a list of tiles")
    return {
        "heads": call.q.shape[1],
        "group": call.group,
        "queries": queries,
        "keys": keys,
        "offset": call.offset,
        "right": queries + keys + abs(call.offset) if call.right is None else call.right,
        "left": call.left,
        "tiles": count,
        "spans": _list_spans(ctx, call, count, by_keys),
        "listed": listed,
        "segments": visibility["segments"],
    }


def _list_spans(ctx: Context, call: Call, count: int, by_keys: bool) -> TensorSpec | None:
    if (packed := call.sequences) is None:
        return None
    sides = [(packed.q_starts, call.q.shape[2]), (packed.k_starts, call.k.shape[2])]
    (starts, total), (other_starts, other_total) = sides[::-1] if by_keys else sides
    spans = ctx.empty((count, sequence_kernels.SPAN_FIELDS.value), torch.int32)
    ctx.launch(
        sequence_kernels.list_spans,
        count,
        spans=spans,
        starts=starts,
        total=total,
        other_starts=other_starts,
        other_total=other_total,
        sequences=packed.count,
        BLOCK=_OWNED,
    )
    return spans
