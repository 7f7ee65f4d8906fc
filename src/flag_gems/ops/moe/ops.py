"""The router of a mixture of experts, with vLLM's arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flag_gems.backends import Target
from flag_gems.ops.moe import kernels, workloads
from flag_gems.runtime.calls import leave_to_pytorch
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.declaration import declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.runtime.tracing import needs_grad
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


@topk_softmax_op.public
def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
) -> None:
    """Fills the first three, of (tokens, k), from the softmax of `gating_output`, of (tokens, experts)."""
    check_argument("gating_output", gating_output, ("tokens", "experts"))
    tokens, experts = gating_output.shape
    check_argument("topk_weights", topk_weights, (tokens, "k"))
    k = topk_weights.shape[1]
    check_argument("topk_indices", topk_indices, (tokens, k), integer=True)
    check_argument("token_expert_indices", token_expert_indices, (tokens, k), integer=True)
    if not 0 < k <= experts:
        raise ValueError(f"topk_weights asks for {k} experts of {experts}; k must be from 1 to {experts}")

    args, outs = (gating_output, k, bool(renormalize)), (topk_weights, topk_indices, token_expert_indices)
    if needs_grad(args):
        leave_to_pytorch(topk_softmax_op, "a gradient is wanted")
        topk_softmax_op.reference(*args, *outs)
    elif not topk_softmax_op.attempt_in_place(outs, *args, *outs):
        for out, result in zip(outs, topk_softmax_op(*args), strict=True):
            out.copy_(result)


def check_argument(name: str, x: Tensor, shape: Sequence[int | str], integer: bool = False) -> None:
    """A word in `shape` stands for any size."""
    sizes = zip(x.shape, shape, strict=False)
    if x.ndim != len(shape) or any(not isinstance(wanted, str) and size != wanted for size, wanted in sizes):
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be ({', '.join(map(str, shape))})")
    if not (x.dtype in (torch.int32, torch.int64) if integer else x.is_floating_point() and x.itemsize > 1):
        accepted = "int32 or int64" if integer else "a floating type of 16 bits or more"
        raise TypeError(f"{name} is {x.dtype}; it must be {accepted}")
