# mypy: allow-untyped-defs, allow-incomplete-defs
"""LoRA's kernels. The matmuls' operands are TMA descriptors, which read zeros past the rank."""

import triton
import triton.language as tl

from flag_gems.templates.gemm_kernels import load_operand, locate_tile, scale_and_add, store_result
from flag_gems.templates.tile_kernels import store_tile


@triton.jit(do_not_specialize=["units", "steps", "adapter_steps"])
def gemm_with_adapter(
    a, b, hidden, up, c, extra, m, n, units, steps, adapter_steps,
    c_batch, c_row, c_col, extra_row, extra_col,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    A_ACCESS: tl.constexpr, B_ACCESS: tl.constexpr, C_ACCESS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """c = a @ b + hidden @ up + extra. A program takes every `num_programs`th tile of c.

    `hidden` is laid out as a, and `up` as b. So the last steps through k only switch descriptors, and their
    loads are in the same pipeline as the others'.
    """
    all_steps = steps + adapter_steps
    getattr(tl, "assume")(all_steps > 0)  # noqa: B009
    for unit in tl.range(tl.program_id(0), units, tl.num_programs(0), flatten=True):
        _matrix, row, col = locate_tile(unit, m, n, GROUP, BLOCK_M, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(all_steps):
            if step < steps:
                left, right, depth = a, b, step * BLOCK_K
            else:
                left, right, depth = hidden, up, (step - steps) * BLOCK_K
            x = load_operand(left, 0, row, depth, m, None, 0, None, None, BLOCK_M, BLOCK_K, A_ACCESS, INDEX)
            y = load_operand(right, 0, depth, col, None, n, 0, None, None, BLOCK_K, BLOCK_N, B_ACCESS, INDEX)
            acc = tl.dot(x, y, acc)
        acc = scale_and_add(acc, 0, row, col, m, n, extra, 0, extra_row, extra_col, None, None, INDEX)
        store_result(c, acc, 0, row, col, m, n, c_batch, c_row, c_col, C_ACCESS, INDEX)


@triton.jit(do_not_specialize=["m", "steps"])
def through_up(
    grad, hidden, up, hidden_parts, up_parts, m, n, steps,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, RANK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """grad @ up and grad^T @ hidden from one read of grad, which is (m, n).

    A program walks down `steps` tiles of one column of tiles. Each result sums along another side of grad, so
    both are left in parts: (programs across, m, RANK) and (programs down, n, RANK).
    """
    down = tl.program_id(0) // tl.cdiv(n, BLOCK_N)
    across = tl.program_id(0) % tl.cdiv(n, BLOCK_N)
    col = across * BLOCK_N
    weights = up.load([col, 0])
    hidden_parts += across.to(INDEX) * m * RANK
    grad_up = tl.zeros((BLOCK_N, RANK), tl.float32)
    for step in range(steps):
        row = (down * steps + step) * BLOCK_M
        tile = grad.load([row, col])
        grad_up = tl.dot(tl.trans(tile), hidden.load([row, 0]), grad_up)
        store_tile(hidden_parts, tl.dot(tile, weights), row, 0, m, None, RANK, 1, INDEX)
    store_tile(up_parts + down.to(INDEX) * n * RANK, grad_up, col, 0, n, None, RANK, 1, INDEX)


@triton.jit
def _sum_parts(
    parts, out, block, count, lines, rank, out_row, factor,
    BLOCK: tl.constexpr, RANK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Sixteen parts at a time, so that their loads wait together."""
    places = block.to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    size = lines.to(INDEX) * RANK
    sums = tl.zeros((16, BLOCK), tl.float32)
    for first in range(0, count, 16):
        part = first + tl.arange(0, 16)[:, None]
        sums += tl.load(
            parts + part * size + places[None, :], (part < count) & (places[None, :] < size), other=0
        )
    line, col = places // RANK, places % RANK
    tl.store(out + line * out_row + col, tl.sum(sums, 0) * factor, (line < lines) & (col < rank))


@triton.jit(do_not_specialize=["m", "n", "across", "down"])
def sum_adapter_parts(
    hidden_parts, up_parts, grad_hidden, grad_up, m, n, rank, across, down, grad_hidden_row,
    hidden_factor, up_factor, BLOCK: tl.constexpr, RANK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Finishes `through_up`, in a fixed order. The first programs take grad_hidden and the rest grad_up."""
    block = tl.program_id(0)
    blocks = tl.cdiv(m, BLOCK // RANK)
    if block < blocks:
        _sum_parts(
            hidden_parts,
            grad_hidden,
            block,
            across,
            m,
            rank,
            grad_hidden_row,
            hidden_factor,
            BLOCK,
            RANK,
            INDEX,
        )
    else:
        _sum_parts(up_parts, grad_up, block - blocks, down, n, rank, rank, up_factor, BLOCK, RANK, INDEX)


@triton.jit
def cast_block(program, x, out, size, BLOCK: tl.constexpr):
    """Only a block with no mask is sure to move in vectors."""
    start = program * BLOCK
    if start + BLOCK <= size:
        whole = start + tl.arange(0, BLOCK)
        tl.store(out + whole, tl.load(x + whole).to(tl.float32))
    else:
        for first in range(start, size, 128):
            tail = first + tl.arange(0, 128)
            tl.store(out + tail, tl.load(x + tail, tail < size).to(tl.float32), tail < size)
