# mypy: allow-untyped-defs, allow-incomplete-defs
"""Before and after the Hopper form's backward pass, which adds grad_q up in fp32, in blocks of queries."""

import triton.language as tl

from flag_gems.ops.attention.kernels import Packing
from flag_gems.ops.attention.row_kernels import Rows, head_start, load_rows
from flag_gems.ops.attention.sequence_kernels import find_sequence
from flag_gems.runtime.triton_adapter.groups import jit_with_groups
from flag_gems.templates.tile_kernels import store_tile

UNSPECIALISED = ("heads", "queries", "blocks", "packing_sequences")


@jit_with_groups
def _rows_of(block, queries, packing: Packing, BLOCK_Q: tl.constexpr):
    """The first row of one of a head's blocks, and the end of its sequence."""
    first = 0
    if packing.sequences is not None:
        _, first, queries, block = find_sequence(
            packing.q_starts, block, packing.sequences, queries, 1, BLOCK_Q
        )
    return first + block * BLOCK_Q, first + queries


@jit_with_groups(do_not_specialize=UNSPECIALISED)
def prepare_gradients(
    out: Rows, grad: Rows, log_sums, grad_lse, stats, sums, packing: Packing, heads, queries, blocks,
    BLOCK_Q: tl.constexpr,
):  # fmt: skip
    """A program zeroes one block's sums, and writes its log-sums and then its deltas into `stats`.

    Rows past the end get an infinite log-sum, and so zero weights.
    """
    program = tl.program_id(0)
    batch, head = program // blocks // heads, program // blocks % heads
    row, end = _rows_of(program % blocks, queries, packing, BLOCK_Q)
    rows = row + tl.arange(0, BLOCK_Q)
    places = (program // blocks).to(tl.int64) * queries + rows
    result, _ = load_rows(out, batch, head, row, end, BLOCK_Q, True)
    upstream, _ = load_rows(grad, batch, head, row, end, BLOCK_Q, True)
    delta = tl.sum(result.to(tl.float32) * upstream.to(tl.float32), 1)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + places, rows < end, other=0)
    stats += program * 2 * BLOCK_Q + tl.arange(0, BLOCK_Q)
    tl.store(stats, tl.load(log_sums + places, rows < end, other=float("inf")))
    tl.store(stats + BLOCK_Q, delta)
    tl.store(sums + program.to(tl.int64) * BLOCK_Q * out.DIM + tl.arange(0, BLOCK_Q * out.DIM), 0.0)


@jit_with_groups(do_not_specialize=UNSPECIALISED)
def finish_grad_q(sums, grad_q: Rows, scale, packing: Packing, heads, queries, blocks, BLOCK_Q: tl.constexpr):
    """A program scales and rounds one of a block's two pieces of 64 x 64, which lie in wgmma's order."""
    block, piece = tl.program_id(0) // 2, tl.program_id(0) % 2
    row, end = _rows_of(block % blocks, queries, packing, BLOCK_Q)
    values = tl.load(sums + tl.program_id(0).to(tl.int64) * 4096 + tl.arange(0, 4096)) * scale
    values = tl.reshape(values.to(grad_q.base.dtype.element_ty), (8, 4, 8, 4, 2, 2))
    values = tl.reshape(tl.permute(values, (1, 4, 2, 0, 3, 5)), (64, 64))
    start = head_start(grad_q, block // blocks // heads, block // blocks % heads)
    row += piece * (BLOCK_Q - 64)
    store_tile(start, values, row, piece * (grad_q.DIM - 64), end, None, grad_q.row, 1, grad_q.INDEX)
