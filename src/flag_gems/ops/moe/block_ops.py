"""The steps before and after an engine's own expert kernel, with vLLM's arguments."""

import torch
from torch import Tensor

from flag_gems.ops.moe import kernels, workloads
from flag_gems.ops.moe.ops import ID_DTYPES, check_argument, elements
from flag_gems.ops.moe.slots import collect, sort_slots
from flag_gems.runtime.context import INT32_LIMIT, Context
from flag_gems.runtime.declaration import Gradient, SymInt, declare
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.mapping import contiguous
from flag_gems.templates.sizes import FLOATS, ceil_div, power_of_two

_MOST_EXPERTS, _MOST_PAIRS = 1024, 2**14


def moe_sum_reference(rows: Tensor, out: Tensor | None = None) -> Tensor:
    return rows.sum(1) if out is None else out.copy_(rows.sum(1))


@declare(
    "moe_sum",
    reference=moe_sum_reference,
    cases=workloads.moe_sum,
    writes=("out",),
    gradient=Gradient(
        lambda call, total: {"k": call.rows.shape[1]},
        lambda saved, needs, grad: {"rows": grad[:, None].expand(-1, saved.k, -1)},
    ),
)
def moe_sum_op(ctx: Context, rows: TensorSpec, out: TensorSpec | None = None) -> TensorSpec:
    ctx.require_dtypes(FLOATS, rows)
    require(rows.ndim == 3, "the rows are not (tokens, k, hidden)")
    out = ctx.output(out, rows.shape[::2], rows.dtype)
    ctx.require_writable(out, rows)
    collect(ctx, out, contiguous(ctx, rows), None, None)
    return out


@moe_sum_op.public
def moe_sum(input: Tensor, output: Tensor) -> None:
    """Writes the sum over k of (tokens, k, hidden) to (tokens, hidden)."""
    check_argument("input", input, ("tokens", "k", "hidden"))
    check_argument("output", output, input.shape[::2])
    if not moe_sum_op.attempt_in_place((output,), input, output):
        output.copy_(moe_sum_op(input))


def align_blocks_reference(
    ids: Tensor, experts: int, block: int, expert_map: Tensor | None, length: int, blocks: int, *outs: Tensor
) -> tuple[Tensor, ...]:
    torch._assert_async(((ids >= -1) & (ids < experts)).all(), "topk_ids holds an id that is no expert's")
    ascending, order = ids.flatten().long().clamp(-1, experts - 1).sort(stable=True)
    kept, ascending = ascending >= 0, ascending.clamp(min=0)
    counts = ascending.new_zeros(experts).index_add_(0, ascending, kept.long())
    spare = -counts % block
    places = kept.cumsum(0) - 1 + (spare.cumsum(0) - spare)[ascending]
    # Selecting the kept slots would wait for the device, so the others go to one more entry at the end.
    padded = order.new_full((length + 1,), ids.numel()).index_put_((places.where(kept, length),), order)
    named = ascending if expert_map is None else expert_map[ascending].long()
    owners = order.new_full((blocks + 1,), -1).index_put_(((places // block).where(kept, blocks),), named)
    results = padded[:-1].int(), owners[:-1].int(), (counts + spare).sum(0, keepdim=True).int()
    return tuple(map(Tensor.copy_, outs, results)) if outs else results


def _most_blocks(slots: int, experts: int, block: int) -> int:
    return min(slots, (slots + experts * (block - 1)) // block)


@declare(
    "moe_align_block_size",
    aliases=("moe_align_block_size_triton",),
    reference=align_blocks_reference,
    cases=workloads.align_blocks,
    writes=("padded", "block_experts", "total"),
    custom_op=True,
)
def align_blocks_op(
    ctx: Context,
    ids: TensorSpec,
    experts: int,
    block: int,
    expert_map: TensorSpec | None,
    length: SymInt,
    blocks: SymInt,
    padded: TensorSpec | None = None,
    block_experts: TensorSpec | None = None,
    total: TensorSpec | None = None,
) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    """`length` slots sorted by expert and padded to whole blocks, the experts of `blocks`, and the count."""
    ctx.require_dtypes(ID_DTYPES, ids, expert_map)
    require(ids.ndim == 2 and block > 0, "the ids are not a matrix, or blocks are empty")
    require(0 < experts <= _MOST_EXPERTS, f"there are not 1 to {_MOST_EXPERTS} experts")
    require(not expert_map or expert_map.shape == (experts,), "the expert map has another shape")
    require(
        min(length // block, blocks) >= _most_blocks(ids.numel, experts, block), "the results are too short"
    )
    require(max(length, blocks * block) < INT32_LIMIT // 2, "too many tokens")
    sizes = ((padded, length), (block_experts, blocks), (total, 1))
    padded, block_experts, total = outs = [ctx.output(x, (size,), torch.int32) for x, size in sizes]
    require(all(x.contiguous for x in outs), "a result is strided")
    for place, out in enumerate(outs):
        ctx.require_writable(out, ids, expert_map, *outs[:place])

    ids = contiguous(ctx, ids)
    order, width = sort_slots(ctx, ids, None, experts), power_of_two(experts, 32)
    cols = power_of_two(block, most=128)
    covered = max(blocks, ceil_div(length, block), 1)
    height = max(min(elements(ctx.target), _MOST_PAIRS) // max(width, cols), 2)
    ctx.launch(
        kernels.pad_blocks,
        ceil_div(covered, height),
        checks_indices=True,
        ids=ids,
        slot_at=order.slot_at,
        ends=order.ends,
        expert_map=expert_map and contiguous(ctx, expert_map),
        padded=padded,
        block_experts=block_experts,
        total=total,
        slots=ids.numel,
        experts=experts,
        length=length,
        blocks=blocks,
        BLOCK=block,
        BLOCKS=height,
        EXPERTS=width,
        COLS=cols,
    )
    return padded, block_experts, total


def _check_routing(topk_ids: Tensor, num_experts: int, block_size: int) -> None:
    check_argument("topk_ids", topk_ids, ("tokens", "k"), integer=True)
    if min(num_experts, block_size) < 1:
        raise ValueError(f"num_experts and block_size must be positive; found {num_experts} and {block_size}")


@align_blocks_op.public
def moe_align_block_size(
    topk_ids: Tensor,
    block_size: int,
    num_experts: int,
    expert_map: Tensor | None = None,
    pad_sorted_ids: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The positions in `topk_ids`, sorted by expert; each block's expert; and how many entries are in use.

    Each expert's last block is filled up with `topk_ids.numel()`. An id of -1 is left out, and an unused
    block's expert is -1.
    """
    _check_routing(topk_ids, num_experts, block_size)
    if expert_map is not None:
        check_argument("expert_map", expert_map, (num_experts,), integer=True)
    length = topk_ids.numel() + num_experts * (block_size - 1)
    blocks = (length + block_size - 1) // block_size
    length = blocks * block_size if pad_sorted_ids else length
    return align_blocks_op(topk_ids, num_experts, block_size, expert_map, length, blocks)


@align_blocks_op.public
def moe_align_block_size_triton(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
) -> None:
    """`moe_align_block_size`, into the last three."""
    _check_routing(topk_ids, num_experts, block_size)
    check_argument("num_tokens_post_pad", num_tokens_post_pad, (1,), integer=True)
    blocks = _most_blocks(topk_ids.numel(), num_experts, block_size)
    for name, x, least in (
        ("sorted_token_ids", sorted_token_ids, blocks * block_size),
        ("expert_ids", expert_ids, blocks),
    ):
        check_argument(name, x, ("length",), integer=True)
        if len(x) < least:
            raise ValueError(f"{name} has {len(x)} entries, and this routing may need {least}")
    outs = sorted_token_ids, expert_ids, num_tokens_post_pad
    args = topk_ids, num_experts, block_size, None, sorted_token_ids.shape[0], expert_ids.shape[0]
    if not align_blocks_op.attempt_in_place(outs, *args, *outs):
        for out, result in zip(outs, align_blocks_op(*args), strict=True):
            out.copy_(result)
