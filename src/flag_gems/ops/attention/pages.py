"""Two ways for TMA to read a paged cache: a page at a time, or from a packed copy."""

from dataclasses import replace

import torch

from flag_gems.ops.attention import arguments, page_kernels
from flag_gems.ops.attention.call import Call
from flag_gems.runtime.context import Context
from flag_gems.runtime.specs import RAGGED_ROWS, TensorSpec, describable
from flag_gems.templates.sizes import ceil_div, power_of_two

_COPIED_TILE = 2**12
_LEAST_READERS = 512
"""Rows of q for each head of k, in the mean sequence. Fewer would not repay a copy."""
_MOST_COPIED_BYTES = 2**28


def as_one_sequence(cache: TensorSpec) -> TensorSpec:
    count, heads, size, dim = cache.shape
    return cache.view((1, heads, count * size, dim), cache.strides)


def _has_tma(ctx: Context, call: Call) -> bool:
    return bool(call.table) and ctx.target.descriptors and call.q.dtype.itemsize == 2


def described_size(ctx: Context, call: Call) -> int:
    """A page's rows if TMA can address q, and the cache `as_one_sequence`; else 0."""
    if not _has_tma(ctx, call):
        return 0
    (count, _, size, _), caches = call.k.shape, (call.k, call.v)
    is_even = all(x.strides[0] == size * x.strides[2] for x in caches) and count * size <= RAGGED_ROWS
    return size if is_even and all(map(describable, (call.q, *map(as_one_sequence, caches)))) else 0


def may_copy(ctx: Context, call: Call) -> bool:
    """The host knows no lengths, so the copy needs room for all that the table could name."""
    if not (call.sequences and _has_tma(ctx, call)):
        return False
    count, features = call.sequences.count, call.k.shape[3] + call.v.shape[3]
    fits = 0 < count * call.keys * call.k.shape[1] * features * 2 <= _MOST_COPIED_BYTES
    is_prompt = call.q.shape[2] * call.group >= _LEAST_READERS * count
    return fits and is_prompt and call.left is None and not call.is_latent


def copied(ctx: Context, call: Call) -> Call:
    """The same call on packed keys and values, of q's dtype."""
    assert call.sequences is not None
    count, heads = call.sequences.count, call.k.shape[1]
    k, v = (
        ctx.empty((1, heads, count * call.keys, x.shape[3]), call.q.dtype, (0, 2, 1, 3))
        for x in (call.k, call.v)
    )
    starts, index = ctx.empty((count + 1,), torch.int32), ctx.index_type(call.k, call.v, k, v)
    rows = _COPIED_TILE // power_of_two(max(k.shape[3], v.shape[3]))
    ctx.launch(
        page_kernels.copy_pages,
        count * ceil_div(call.keys, rows) * heads,
        **arguments.RowGroups(ctx, index, False, False)(k=call.k, v=call.v, packed_k=k, packed_v=v),
        starts=starts,
        pages=arguments.pages(call),
        heads=heads,
        keys=call.keys,
        ROWS=rows,
    )
    packed = replace(call.sequences, k_starts=starts, k_lengths=None, table=None, most_keys=call.lengths[1])
    return replace(call, k=k, v=v, sequences=packed)
