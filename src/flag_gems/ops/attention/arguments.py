"""A call's tensors and options, in the groups that the kernels take."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from flag_gems.ops.attention import kernels, row_kernels, tile_list_kernels, tiles
from flag_gems.ops.attention.call import Call
from flag_gems.runtime.context import Context
from flag_gems.runtime.specs import DescriptorSpec, TensorSpec
from flag_gems.templates.sizes import SMALLEST_DOT, ceil_div, power_of_two

_LARGEST_QUICK_CAP = 128
"""The quick tanh is off by a few steps of fp32 at 1, and the cap multiplies that."""


@dataclass(frozen=True)
class RowGroups:
    """Makes the `row_kernels.Rows` of one pass."""

    ctx: Context
    index: tl.dtype
    has_tails: bool
    is_packed: bool

    def __call__(self, tma_height: int = 0, **tensors: TensorSpec | None) -> dict[str, Any]:
        """With a height, as descriptors of tiles that tall."""
        return {name: self._group(x, tma_height) for name, x in tensors.items()}

    def _group(self, x: TensorSpec | None, tma_height: int) -> Any:
        if x is None:
            return row_kernels.Rows(*[None] * len(row_kernels.Rows._fields))
        dim = x.shape[3]
        block, tail = tiles.block_and_tail(dim) if self.has_tails else (power_of_two(dim, SMALLEST_DOT), 0)
        if not tma_height:
            return row_kernels.Rows._make(
                [x, None, *x.expand(x.shape).strides[:3], dim, block, tail, False, self.index]
            )
        of_block, of_tail = (
            describe_rows(self.ctx, x, tma_height, width, self.is_packed) if width else None
            for width in (block, tail)
        )
        return row_kernels.Rows(
            of_block, of_tail, None, None, None, dim, block, tail, self.is_packed, self.index
        )


def describe_rows(ctx: Context, x: TensorSpec, height: int, width: int, is_packed: bool) -> DescriptorSpec:
    # A packed sequence must not read on into the next, whose values may not be finite.
    whole = x.view(x.shape[1:], x.strides[1:]) if is_packed else x
    return ctx.descriptor(whole, (*[1] * (whole.ndim - 2), height, width), is_packed)


def descales(call: Call) -> Any:
    factors = (x.expand(x.shape) for x in (call.k_descale, call.v_descale) if x)
    fields: list[Any] = [each for x in factors for each in (x, *x.strides)]
    return kernels.Descales(*fields)


def statistics(rows: TensorSpec) -> Any:
    count = rows.numel // rows.shape[0]
    peaks = rows.view((count,), (1,), count) if rows.shape[0] > 1 else None
    return kernels.Statistics(rows.view((count,), (1,)), peaks)


def pages(call: Call, widens_first: bool = False) -> Any:
    if not (call.sequences and (table := call.table)):
        return kernels.Pages()
    total, _, size, _ = call.k.shape
    of_row = table.expand(table.shape).strides[0]
    return kernels.Pages(table, of_row, call.sequences.k_lengths, total, size, widens_first)


def packing(call: Call) -> Any:
    packed = call.sequences
    return kernels.Packing(packed.q_starts, packed.k_starts, packed.count) if packed else kernels.Packing()


def visibility(call: Call) -> dict[str, Any]:
    """The arguments that say which keys a query sees."""
    mask = call.mask
    ids: list[Any] = [
        y for x in (call.q_segments, call.k_segments) if x for y in (x, x.expand(x.shape).strides[0])
    ]
    return {
        "mask": kernels.Mask(mask, *mask.expand(mask.shape).strides)
        if mask and mask.numel
        else kernels.Mask(),
        "segments": kernels.Segments(*ids),
        "window": kernels.Window(call.offset or None, call.right or None, call.left, call.right is not None),
        "queries": call.q.shape[2],
        "keys": call.keys,
    }


def _flushes(ctx: Context, call: Call) -> bool:
    """Keeping weights below 2^-126 makes exp2 four instructions in place of one. A hook may need subnormals.

    Tiles are fitted to the registers that this takes only on Hopper, and decoding has few exponentials.
    """
    is_hopper = ctx.target.has_warpgroups and not ctx.target.has_tensor_memory
    is_prompt = call.q.dtype.itemsize == 2 and call.lengths[0] > tiles.FEW_QUERIES
    return is_hopper and is_prompt and not (call.hooks.given or call.is_latent)


def shared_by_all(
    ctx: Context, call: Call, seed: TensorSpec | None, variant: tiles.AttentionVariant, index: tl.dtype
) -> dict[str, Any]:
    """The arguments that all three kernels take."""
    q, hooks = call.q, call.hooks
    slopes = call.slopes and call.slopes.expand((1, *call.slopes.shape)[-2:])
    return {
        "warps": variant.warps,
        "stages": variant.stages,
        # Contracted, a large score less its own rounded value is not 0, and its exponential may overflow.
        "contracts": False,
        "flushes": _flushes(ctx, call),
        "sinks": call.sinks,
        **visibility(call),
        "scoring": kernels.Scoring(
            scale=float(call.scale),
            softcap=call.softcap and float(call.softcap),
            slopes=slopes,
            slopes_batch=slopes.strides[0] if slopes else None,
            NATURAL=call.planes > 1,
            QUICK_CAP=q.dtype != torch.float32 and (call.softcap or 0) <= _LARGEST_QUICK_CAP,
            SCORE_MOD=hooks.score_mod is not None,
            MASK_MOD=hooks.mask_mod is not None,
            PROB_MOD=hooks.prob_mod is not None,
        ),
        "dropout": kernels.Dropout(seed if call.dropout_p else None, call.dropout_threshold, call.keep_scale),
        "packing": packing(call),
        "batches": q.shape[0],
        "heads": q.shape[1],
        "group": call.group,
        "CHUNK": variant.chunk or None,
        # Three TF32 matmuls are as exact as one in fp32, and are what PyTorch's own fused kernel uses.
        "PRECISION": ctx.dot_precision(q.dtype, exact="tf32x3"),
        "INDEX": index,
    }


def list_tiles(
    ctx: Context,
    call: Call,
    shared: dict[str, Any],
    owned_tiles: int,
    block_q: int,
    block_k: int,
    by_keys: bool = False,
) -> Any:
    """Launches what finds the tiles that a boolean mask or segments leave, unless that would not pay."""
    mask, (batch, heads, queries, _) = shared["mask"], call.q.shape
    mask = mask if mask.base and mask.base.dtype == torch.bool else kernels.Mask()
    is_small = queries <= tiles.FEW_QUERIES or (queries <= block_q and call.keys <= block_k)
    # An additive mask must be read in every tile, and Ascend's compiler takes no address from a loaded value.
    if (
        mask != shared["mask"]
        or not (mask.base or call.q_segments)
        or is_small
        or ctx.target.has_vector_buffer
    ):
        return kernels.TileList()
    group = call.group if by_keys and mask.head else 1
    walked = ceil_div(queries, block_q) if by_keys else ceil_div(call.keys, block_k)
    shape = (
        batch if mask.batch or call.q_segments else 1,
        heads // group if mask.head else 1,
        owned_tiles,
        2 * walked + 4,
    )
    table = ctx.empty(shape, torch.int32)
    of_batch, of_head, _, _ = table.expand(shape).strides
    listed = kernels.TileList(table, of_batch, of_head, shape[3])
    ctx.launch(
        tile_list_kernels.list_tiles,
        math.prod(shape[:3]),
        **{name: shared[name] for name in ("mask", "segments", "window", "queries", "keys")},
        warps=8,
        fills=None if mask.base else table,
        listed=listed,
        heads=shape[1],
        group=group,
        tiles=owned_tiles,
        BLOCK_Q=block_q,
        BLOCK_K=block_k,
        BY_KEYS=by_keys,
        INDEX=ctx.index_type(table, mask.base, call.q_segments, call.k_segments),
    )
    return listed


def masks_every_tile(shared: dict[str, Any], listed: Any) -> bool:
    return bool(shared["mask"].base or shared["segments"].q) and not listed.base
