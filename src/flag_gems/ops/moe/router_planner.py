import torch

from flag_gems.ops.moe import cases, reference, router_kernels, tiles
from flag_gems.ops.tile.sizes import FLOATS, ceil_div, gather_cost, power_of_two
from flag_gems.runtime.context import INT32_LIMIT, Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec

ID_DTYPES = (torch.int32, torch.int64)


@declare(
    "topk_softmax",
    writes=("weights", "ids", "sources"),
    reference=reference.topk_softmax,
    cases=cases.topk_softmax,
)
def topk_softmax(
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
    require(experts <= tiles.longest_row(ctx.target), "too many experts for one tile")
    require(tokens * k < INT32_LIMIT, "too many tokens")
    weights = ctx.output(weights, (tokens, k), weights.dtype if weights else torch.float32)
    ids, sources = (ctx.output(x, (tokens, k), x.dtype if x else torch.int32) for x in (ids, sources))
    ctx.require_writable(weights, logits, ids, sources)
    ctx.require_writable(ids, logits, sources)
    ctx.require_writable(sources, logits)

    rows, cols = tiles.row_tile(tokens, experts, ctx.target)
    rows = ceil_div(rows, gather_cost(ctx.target))
    ctx.launch(
        router_kernels.pick_experts,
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
