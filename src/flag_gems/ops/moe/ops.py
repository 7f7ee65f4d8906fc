"""A mixture of experts, with vLLM's arguments and layouts."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.backends import Target
from flag_gems.ops.gate import kernels as gate_kernels
from flag_gems.ops.gate.ops import ACTIVATIONS, gated_reference
from flag_gems.ops.gemm.ops import multiply_row_groups
from flag_gems.ops.moe import kernels, workloads
from flag_gems.runtime.calls import leave_to_pytorch
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.declaration import declare, no_gradient
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tracing import needs_grad
from flag_gems.templates.mapping import As, Constant, contiguous, contiguous_copy, map_elements, zeros
from flag_gems.templates.rows import fit_tile
from flag_gems.templates.sizes import FLOATS, ceil_div, gather_cost, math_dtype, power_of_two

# The router and the experts in PyTorch. No shape depends on data, so these can be traced.


def topk_softmax_reference(logits: Tensor, k: int, renormalize: bool, *outs: Tensor) -> tuple[Tensor, ...]:
    logits, tokens = logits.to(math_dtype(logits.dtype)), logits.shape[0]
    ids = logits.sort(dim=1, descending=True, stable=True).indices[:, :k]
    weights = logits.gather(1, ids).softmax(1) if renormalize else logits.softmax(1).gather(1, ids)
    sources = torch.arange(k * tokens, dtype=torch.int32, device=logits.device).view(k, tokens).T
    results = weights, ids.int(), sources
    return tuple(map(Tensor.copy_, outs, results)) if outs else results


def fused_experts_reference(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    activation: str,
    weigh_input: bool,
    inplace: bool = False,
) -> Tensor:
    """Every expert takes every token, and what was not asked for is dropped."""
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = F.pad(expert_map, (0, 1), value=-1)[torch.where(known, ids, -1)]
    total = torch.zeros_like(x, dtype=math_dtype(x.dtype))
    weights = weights.to(total.dtype).unsqueeze(2)
    rows = (x.unsqueeze(1) * weights).to(x.dtype) if weigh_input else x.unsqueeze(1)
    for expert in range(w1.shape[0]):
        gate, up = F.linear(rows, w1[expert]).tensor_split(2, dim=2)
        terms = F.linear(gated_reference(gate, up, activation), w2[expert]).to(total.dtype)
        chosen = (ids == expert).unsqueeze(2)
        total = total + torch.where(chosen, terms if weigh_input else terms * weights, 0).sum(1)
    return x.copy_(total) if inplace else total.to(x.dtype)


# Tile sizes for routing. They are reasoned from register counts, not measured.


def elements(target: Target) -> int:
    """In one program: on a GPU, 16 bytes of a half type for each thread of four warps."""
    if target.sizes_tiles_per_call:
        return target.max_block
    return target.max_block // gather_cost(target) if target.has_vector_buffer else 4 * target.warp_size * 8


def longest_row(target: Target) -> int:
    """Where no address may come from a tensor of one element, tiles have two rows."""
    return elements(target) // (1 if target.broadcasts_addresses else 2)


def row_tile(rows: int, width: int, target: Target) -> tuple[int, int]:
    """Rows and columns. On a chip the tile does not depend on `rows`, so a new batch compiles nothing."""
    capacity = elements(target)
    height, cols = fit_tile(rows, width, capacity, capacity // longest_row(target))
    return height if target.sizes_tiles_per_call else capacity // cols, cols


ID_DTYPES = (torch.int32, torch.int64)


@declare(
    "topk_softmax",
    writes=("weights", "ids", "sources"),
    reference=topk_softmax_reference,
    cases=workloads.topk_softmax,
    custom_op=True,
)
def topk_softmax_op(
    ctx: Context,
    logits: TensorSpec,
    k: int,
    renormalize: bool,
    weights: TensorSpec | None = None,
    ids: TensorSpec | None = None,
    sources: TensorSpec | None = None,
) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    ctx.require_dtypes(FLOATS, logits, weights)
    ctx.require_dtypes(ID_DTYPES, ids, sources)
    require(logits.ndim == 2 and 0 < k <= logits.shape[1], "k is out of range")
    tokens, experts = logits.shape
    require(experts <= longest_row(ctx.target), "too many experts for one tile")
    require(tokens * k < INT32_LIMIT, "too many tokens")
    weights = ctx.output(weights, (tokens, k), weights.dtype if weights else torch.float32)
    ids, sources = (ctx.output(x, (tokens, k), x.dtype if x else torch.int32) for x in (ids, sources))
    ctx.require_writable(weights, logits, ids, sources)
    ctx.require_writable(ids, logits, sources)
    ctx.require_writable(sources, logits)

    rows, cols = row_tile(tokens, experts, ctx.target)
    rows = ceil_div(rows, gather_cost(ctx.target))
    ctx.launch(
        kernels.pick_experts,
        ceil_div(tokens, rows),
        **strided("logits", logits, "row", "col"),
        **strided("weights", weights, "row", "col"),
        **strided("ids", ids, "row", "col"),
        **strided("sources", sources, "row", "col"),
        tokens=tokens,
        experts=experts,
        k=k,
        RENORMALIZE=renormalize,
        ROWS=rows,
        EXPERTS=cols,
        K=power_of_two(k),
        INDEX=ctx.index_type(logits, weights, ids, sources),
    )
    return weights, ids, sources


# Sorts the slots by expert, runs two grouped products with the gate between, and sums each token's rows.


@declare(
    "fused_experts",
    aliases=("fused_experts_impl",),
    writes=("x",),
    reference=fused_experts_reference,
    cases=workloads.fused_experts,
    gradient=no_gradient("fused_experts_impl", "train with torch._grouped_mm, which enable() runs on Triton"),
)
def fused_experts_op(
    ctx: Context,
    x: TensorSpec,
    w1: TensorSpec,
    w2: TensorSpec,
    weights: TensorSpec,
    ids: TensorSpec,
    expert_map: TensorSpec | None,
    activation: str,
    weigh_input: bool,
    inplace: bool = False,
) -> TensorSpec:
    ctx.require_dtypes(FLOATS, x, w1, w2, weights)
    ctx.require_dtypes(ID_DTYPES, ids, expert_map)
    require(x.dtype == w1.dtype == w2.dtype, "dtypes differ")
    require(activation in ACTIVATIONS, "no such activation")
    require(w2.ndim == 3 and ids.ndim == 2, "w2 must have 3 dimensions and the ids 2")
    (experts, width, inner), slots = w2.shape, ids.numel
    shapes = (ids.shape[0], width), (experts, 2 * inner, width), ids.shape
    require((x.shape, w1.shape, weights.shape) == shapes, "shapes do not match")
    require(expert_map is None or expert_map.ndim == 1, "the expert map is not a vector")
    require(max(slots, slots * max(width, 2 * inner) // 256) < INT32_LIMIT, "too many tokens")
    if inplace:
        ctx.require_writable(x, weights)
    if not (slots and w2.numel):
        require(not inplace, "there is nothing to multiply")
        return zeros(ctx, x.shape, x.dtype)

    weights = contiguous(ctx, weights)
    places, ends = _sort_slots(ctx, ids, expert_map, experts)
    rows, projected, hidden = (ctx.empty((slots, size), x.dtype) for size in (width, 2 * inner, inner))
    _spread(ctx, x, rows, places, weights if weigh_input else None)
    multiply_row_groups(ctx, rows, w1.transpose(1, 2), projected, ends)
    halves = (As(projected.narrow(1, start, inner), torch.float32) for start in (0, inner))
    map_elements(ctx, gate_kernels.gated, [hidden], *halves, Constant(activation))
    multiply_row_groups(ctx, hidden, w2.transpose(1, 2), rows, ends)
    out = x if inplace else ctx.empty(x.shape, x.dtype)
    _collect(ctx, out, rows, places, None if weigh_input else weights)
    ctx.flops += 6 * slots * width * inner
    return out


def _sort_slots(
    ctx: Context, ids: TensorSpec, expert_map: TensorSpec | None, experts: int
) -> tuple[TensorSpec, TensorSpec]:
    """Each slot's place, and where each expert's places end."""
    places, ends = ctx.empty(ids.shape, torch.int32), ctx.empty((experts,), torch.int32)
    block = elements(ctx.target)
    ctx.launch(
        kernels.place_slots,
        experts,
        ids=contiguous(ctx, ids),
        expert_map=expert_map and contiguous(ctx, expert_map),
        places=places,
        ends=ends,
        slots=ids.numel,
        mapped=expert_map.numel if expert_map else 0,
        experts=experts,
        BLOCK=power_of_two(ids.numel, most=block) if ctx.target.sizes_tiles_per_call else block,
        INDEX=ctx.index_type(places),
    )
    return places, ends


def _spread(
    ctx: Context, x: TensorSpec, rows: TensorSpec, places: TensorSpec, weights: TensorSpec | None
) -> None:
    if x.strides[1] != 1 or not x.aligned:  # Each token is read k times, so those reads should be wide.
        x = contiguous_copy(ctx, x)
    ctx.launch(
        kernels.spread_tokens,
        **_tiling(ctx, *rows.shape),
        rows=rows,
        places=places,
        weights=weights,
        k=places.shape[1],
        **strided("x", x, "row"),
        slots=places.numel,
        INDEX=ctx.index_type(x, rows),
    )


def _collect(
    ctx: Context, out: TensorSpec, rows: TensorSpec, places: TensorSpec, weights: TensorSpec | None
) -> None:
    ctx.launch(
        kernels.collect_tokens,
        **_tiling(ctx, *out.shape),
        rows=rows,
        places=places,
        weights=weights,
        k=places.shape[1],
        **strided("out", out, "row", "col"),
        tokens=out.shape[0],
        INDEX=ctx.index_type(out, rows),
    )


def _tiling(ctx: Context, count: int, width: int) -> dict[str, Any]:
    rows, cols = row_tile(count, width, ctx.target)
    programs = ceil_div(count, rows) * ceil_div(width, cols)
    return {"programs": programs, "width": width, "ROWS": rows, "COLS": cols}


@topk_softmax_op.public
def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
) -> None:
    """Fills the first three, of (tokens, k), from the softmax of `gating_output`, of (tokens, experts)."""
    _check("gating_output", gating_output, ("tokens", "experts"))
    tokens, experts = gating_output.shape
    _check("topk_weights", topk_weights, (tokens, "k"))
    k = topk_weights.shape[1]
    _check("topk_indices", topk_indices, (tokens, k), integer=True)
    _check("token_expert_indices", token_expert_indices, (tokens, k), integer=True)
    if not 0 < k <= experts:
        raise ValueError(f"topk_weights asks for {k} experts of {experts}; k must be from 1 to {experts}")

    args, outs = (gating_output, k, bool(renormalize)), (topk_weights, topk_indices, token_expert_indices)
    if needs_grad(args):
        leave_to_pytorch(topk_softmax_op, "a gradient is wanted")
        topk_softmax_op.reference(*args, *outs)
    elif not topk_softmax_op.attempt_in_place(outs, *args, *outs):
        for out, result in zip(outs, topk_softmax_op(*args), strict=True):
            out.copy_(result)


@fused_experts_op.public
def fused_experts_impl(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    inplace: bool = False,
    activation: str = "silu",
    apply_router_weight_on_input: bool = False,
    *,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    **options: object,
) -> Tensor:
    """Each token's weighted sum of `w2[e] @ (activation(gate) * up)`, where `gate, up = w1[e] @ token`.

    An id that names no expert adds nothing. vLLM's other options may be passed as None or False.
    """
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"fused_experts_impl does not support {name}")
    if activation not in ACTIVATIONS:
        raise NotImplementedError(f"activation is {activation!r}; it must be one of {', '.join(ACTIVATIONS)}")
    _check("hidden_states", hidden_states, ("tokens", "hidden"))
    tokens, width = hidden_states.shape
    _check("w2", w2, ("experts", width, "intermediate"))
    _check("w1", w1, (w2.shape[0], 2 * w2.shape[2], width))
    _check("topk_ids", topk_ids, (tokens, "k"), integer=True)
    _check("topk_weights", topk_weights, topk_ids.shape)
    if not hidden_states.dtype == w1.dtype == w2.dtype:
        raise TypeError(
            f"hidden_states, w1 and w2 must share a dtype: {hidden_states.dtype}, {w1.dtype}, {w2.dtype}"
        )
    if expert_map is not None:
        length = "global experts" if global_num_experts == -1 else global_num_experts
        _check("expert_map", expert_map, (length,), integer=True)
    elif global_num_experts not in (-1, w1.shape[0]):
        raise ValueError(f"global_num_experts is {global_num_experts} and w1 has {len(w1)}; pass expert_map")

    weigh_input = bool(apply_router_weight_on_input)
    args = hidden_states, w1, w2, topk_weights, topk_ids, expert_map, activation, weigh_input
    if not inplace:
        return fused_experts_op(*args)
    if not fused_experts_op.attempt_in_place([hidden_states], *args, True):
        hidden_states.copy_(fused_experts_op(*args))
    return hidden_states


def _check(name: str, x: Tensor, shape: Sequence[int | str], integer: bool = False) -> None:
    """A word in `shape` stands for any size."""
    sizes = zip(x.shape, shape, strict=False)
    if x.ndim != len(shape) or any(not isinstance(wanted, str) and size != wanted for size, wanted in sizes):
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be ({', '.join(map(str, shape))})")
    if not (x.dtype in (torch.int32, torch.int64) if integer else x.is_floating_point() and x.itemsize > 1):
        accepted = "int32 or int64" if integer else "a floating type of 16 bits or more"
        raise TypeError(f"{name} is {x.dtype}; it must be {accepted}")
