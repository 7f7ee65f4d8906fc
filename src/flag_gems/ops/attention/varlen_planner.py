"""Attention on sequences packed as (tokens, heads, dim), whose keys are packed too or lie in pages.

Masks align bottom-right: a sequence's last query is at its last key.
"""

import torch

from flag_gems.ops.attention import launches, option_cases, sequence_kernels, varlen_reference
from flag_gems.ops.attention.call import Call, Sequences, check, check_saved
from flag_gems.ops.layout.planner import with_contiguous_rows
from flag_gems.ops.tile.sizes import ceil_div
from flag_gems.runtime.context import Context, strided
from flag_gems.runtime.plan import require
from flag_gems.runtime.registry import declare
from flag_gems.runtime.specs import TensorSpec

_CHECKED_SEQUENCES, _CHECKED_PAGES = 256, (8, 128)


@declare("varlen_attention", reference=varlen_reference.varlen, writes=("out",), cases=option_cases.varlen)
def varlen_attention(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    slopes: TensorSpec | None,
    sinks: TensorSpec | None,
    q_starts: TensorSpec,
    k_bounds: TensorSpec,
    table: TensorSpec | None,
    most_queries: int,
    most_keys: int,
    left: int | None,
    right: int | None,
    softcap: float | None,
    scale: float,
    out: TensorSpec | None = None,
) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    """Returns the result, the log-sum-exp as (heads, tokens), and statistics for backward.

    `k_bounds` has where each sequence's keys start or, with a `table` of pages, how many they are.
    """
    sequences = _sequences(ctx, q_starts, k_bounds, table, most_queries, most_keys)
    call = _call(ctx, q, k, v, slopes, sinks, sequences, left, right, softcap, scale)
    tokens, heads, _ = q.shape
    if out is not None:
        require(out.shape == (tokens, heads, v.shape[-1]) and out.strides[2] == 1, "out has another layout")
        ctx.require_writable(out, q, k, v, slopes, sinks)
    out = ctx.output(out, (tokens, heads, v.shape[-1]), q.dtype)
    lse = ctx.empty((heads, tokens), torch.float32)
    rows = ctx.empty((call.planes, 1, heads, tokens), torch.float32)
    _check_on_device(ctx, call, sequences)
    launches.forward(ctx, call, _as_batch(out), rows, lse=lse)
    return out, lse, rows


@declare(
    "varlen_attention_backward",
    reference=varlen_reference.varlen_backward,
    cases=option_cases.varlen_backward,
)
def varlen_attention_backward(
    ctx: Context,
    grad: TensorSpec,
    grad_lse: TensorSpec | None,
    out: TensorSpec,
    rows: TensorSpec,
    needs_slopes: bool,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    slopes: TensorSpec | None,
    sinks: TensorSpec | None,
    q_starts: TensorSpec,
    k_bounds: TensorSpec,
    table: TensorSpec | None,
    most_queries: int,
    most_keys: int,
    left: int | None,
    right: int | None,
    softcap: float | None,
    scale: float,
) -> tuple[TensorSpec, TensorSpec, TensorSpec, TensorSpec | None, TensorSpec | None]:
    """Gradients of q, k and v; and those of the slopes and the sinks, as (heads, tokens) terms."""
    require(table is None, "pages have no gradient")
    sequences = _sequences(ctx, q_starts, k_bounds, table, most_queries, most_keys)
    call = _call(ctx, q, k, v, slopes, sinks, sequences, left, right, softcap, scale)
    check_saved(call, _as_batch(grad), _as_batch(out), rows)
    terms = (q.shape[1], q.shape[0])
    require(not grad_lse or grad_lse.shape == terms, "grad_lse has another shape")
    grad_q, grad_k, grad_v = (ctx.empty(x.shape, x.dtype) for x in (q, k, v))
    of_slopes, of_sinks = (
        ctx.empty(terms, torch.float32) if x else None for x in (needs_slopes and slopes, sinks)
    )
    grads = launches.Gradients(
        _as_batch(grad_q), _as_batch(grad_k), _as_batch(grad_v), None, of_slopes, of_sinks
    )
    launches.backward(ctx, call, _as_batch(grad), _as_batch(out), rows, grads, grad_lse=grad_lse)
    return grad_q, grad_k, grad_v, of_slopes, of_sinks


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
        PAGE=table and call.k.shape[2],
        ROWS=rows,
        COLS=cols,
    )


def _as_batch(x: TensorSpec) -> TensorSpec:
    return (x.unsqueeze(0) if x.ndim == 3 else x).transpose(1, 2)


def _sequences(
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


def _call(
    ctx: Context,
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    slopes: TensorSpec | None,
    sinks: TensorSpec | None,
    sequences: Sequences,
    left: int | None,
    right: int | None,
    softcap: float | None,
    scale: float,
) -> Call:
    require(q.ndim == 3, "q must be (tokens, heads, dim)")
    if sequences.table:
        paged = k.ndim == v.ndim == 4 and k.shape[1] > 0
        require(paged, "with a block_table, k and v must be (blocks, block_size, heads, dim)")
    else:
        require(k.ndim == v.ndim == 3, "without a block_table, k and v must be (tokens, heads, dim)")
    q, k, v = map(_as_batch, (q, k, v))
    call = Call(
        q,
        k,
        v,
        scale,
        left=left,
        right=right,
        softcap=softcap,
        slopes=slopes,
        sinks=sinks,
        sequences=sequences,
    )
    check(ctx, call)
    return call
