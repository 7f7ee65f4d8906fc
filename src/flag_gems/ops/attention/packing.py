"""Plans attention on sequences packed as (tokens, heads, dim), whose keys are packed too or lie in pages."""

from typing import Any

import torch

from flag_gems.ops.attention import launches, sequence_kernels
from flag_gems.ops.attention.call import Call, Sequences, check
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.specs import TensorSpec
from flag_gems.templates.mapping import with_contiguous_rows
from flag_gems.templates.sizes import ceil_div

_CHECKED_SEQUENCES, _CHECKED_PAGES = 256, (2, 2048)


def forward(
    ctx: Context, call: Call, sequences: Sequences, out: TensorSpec | None
) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    """Returns the result, the log-sum-exp as (heads, tokens), and statistics for backward."""
    (_, heads, tokens, _), dim = call.q.shape, call.v.shape[3]
    if out is not None:
        require(out.shape == (tokens, heads, dim) and out.strides[2] == 1, "out has another layout")
        ctx.require_writable(out, call.q, call.k, call.v, call.slopes, call.sinks)
    out = ctx.output(out, (tokens, heads, dim), call.q.dtype)
    lse = ctx.empty((heads, tokens), torch.float32)
    rows = ctx.empty((call.planes, 1, heads, tokens), torch.float32)
    _check_on_device(ctx, call, sequences)
    launches.forward(ctx, call, as_batch(out), rows, lse=lse)
    return out, lse, rows


def _check_on_device(ctx: Context, call: Call, sequences: Sequences) -> None:
    table = sequences.table
    width = max(table.shape[1], 1) if table else 1
    rows, cols = _CHECKED_PAGES if table else (_CHECKED_SEQUENCES, 1)
    ctx.launch(
        sequence_kernels.check_sequences,
        ceil_div(sequences.count, rows) * ceil_div(width, cols),
        checks_indices=True,
        **strided("table", table, "row"),
        q_starts=sequences.q_starts,
        k_starts=sequences.k_starts,
        k_lengths=sequences.k_lengths,
        sequences=sequences.count,
        queries=call.q.shape[2],
        keys=call.keys,
        pages=table and call.k.shape[0],
        left=min(call.left, call.keys) if table and call.left is not None else None,
        width=table and table.shape[1],
        PAGE=table and call.k.shape[2],
        ROWS=rows,
        COLS=cols,
    )


def as_batch(x: TensorSpec) -> TensorSpec:
    return (x.unsqueeze(0) if x.ndim == 3 else x).transpose(1, 2)


def sequences_of(
    ctx: Context,
    q_starts: TensorSpec,
    k_bounds: TensorSpec,
    table: TensorSpec | None,
    most_queries: int,
    most_keys: int,
) -> Sequences:
    integers = all(x.dtype in (torch.int32, torch.int64) for x in (q_starts, k_bounds, table) if x)
    require(integers, "cu_seqlens_q, cu_seqlens_k, seqused_k and block_table must be int32 or int64")
    require(q_starts.ndim == 1 and q_starts.numel > 1, "cu_seqlens_q must be a vector of 2 elements or more")
    count = q_starts.numel - 1
    if table is None:
        require(k_bounds.shape == q_starts.shape, f"cu_seqlens_k must have the shape ({count + 1},)")
    else:
        require(k_bounds.shape == (count,), f"seqused_k must have the shape ({count},)")
        require(table.ndim == 2 and table.shape[0] == count, f"block_table must be a matrix of {count} rows")
        table = with_contiguous_rows(ctx, table)
    q_starts, k_bounds = (with_contiguous_rows(ctx, x) for x in (q_starts, k_bounds))
    k_starts, k_lengths = (None, k_bounds) if table else (k_bounds, None)
    return Sequences(q_starts, k_starts, k_lengths, table, most_queries, most_keys)


def call_of(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    scale: float,
    sequences: Sequences,
    **options: Any,
) -> Call:
    require(q.ndim == 3, "q must be (tokens, heads, dim)")
    if sequences.table:
        paged = k.ndim == v.ndim == 4 and k.shape[1] > 0
        require(paged, "with a block_table, k and v must be (blocks, block_size, heads, dim)")
    else:
        require(k.ndim == v.ndim == 3, "without a block_table, k and v must be (tokens, heads, dim)")
    q, k, v = map(as_batch, (q, k, v))
    call = Call(q, k, v, scale, sequences=sequences, **options)
    check(ctx, call)
    return call
