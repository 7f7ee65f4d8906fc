# mypy: allow-untyped-defs, allow-incomplete-defs
"""Two more schedules for the GEMM's main loop, where `offsets` holds the end of each group along m or k.

Offsets are clamped to the matrix, so wrong ones cause no stray access. `check_offsets` reports them.
"""

import triton
import triton.language as tl

from flag_gems.templates.gemm_kernels import main_loop, picked_rows, scale_and_add
from flag_gems.templates.tile_kernels import grouped_tile, store_tile


@triton.jit
def _end(offsets, offsets_group, group, groups, length):
    """Group -1 ends at 0, and one more group after the last takes what is left."""
    end = tl.load(offsets + group * offsets_group, (group >= 0) & (group < groups), other=0)
    return tl.where(group < groups, tl.minimum(tl.maximum(end, 0), length), length)


@triton.jit(do_not_specialize=["first_program", "groups", "length"])
def check_offsets(offsets, first_program, groups, length, offsets_group, BLOCK: tl.constexpr):
    """A launch of its own, since an assertion would serialise the matrix instructions beside it."""
    group = (first_program + tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
    live = group < groups
    start = tl.load(offsets + (group - 1) * offsets_group, live & (group > 0), other=0)
    end = tl.load(offsets + group * offsets_group, live, other=0)
    tl.device_assert((start <= end) & (end <= length), "offs must rise from 0 to at most what it divides")


@triton.jit
def locate_band(
    offsets, offsets_group, program, groups, m, n, bands, steps,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """A program's group, the corner of its tile, where the group's rows end, and how many steps it takes.

    Group g's bands of BLOCK_M rows are numbered from `start // BLOCK_M + g`. That wastes at most one number
    for each group, and lets a program find its group by counting, with no prefix sum.
    """
    band, tile_n = grouped_tile(program, bands, tl.cdiv(n, BLOCK_N), GROUP)
    group = 0
    for first in range(0, groups, 128):
        others = first + tl.arange(0, 128)
        next_band = _end(offsets, offsets_group, others, groups, m) // BLOCK_M + others + 1
        group += tl.sum(((others < groups) & (next_band <= band)).to(tl.int32))
    start = _end(offsets, offsets_group, group - 1, groups, m)
    end = _end(offsets, offsets_group, group, groups, m)
    row = start + tl.maximum(band - start // BLOCK_M - group, 0) * BLOCK_M
    return group, row, tile_n * BLOCK_N, end, tl.where((row < end) & (group < groups), steps, 0)


@triton.jit(do_not_specialize=["first_program", "groups", "m", "bands", "steps"])
def gemm_row_groups(
    a, b, c, offsets, picks, first_program, groups, m, n, k, bands, steps,
    a_row, a_col, b_batch, b_row, b_col, c_row, c_col, offsets_group,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    A_ACCESS: tl.constexpr, B_ACCESS: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """c[rows of g] = a[rows of g] @ b[g], with zeros after the last group. A program owns one tile."""
    group, row, col, end, steps = locate_band(
        offsets, offsets_group, first_program + tl.program_id(0), groups, m, n, bands, steps,
        BLOCK_M, BLOCK_N, GROUP,
    )  # fmt: skip
    acc = main_loop(
        a if picks is None else picked_rows(a, picks, row, end, a_row, BLOCK_M, INDEX), b,
        group, row, col, 0, steps, end, n, k, 0, a_row if picks is None else 0, a_col, b_batch, b_row, b_col,
        BLOCK_M, BLOCK_N, BLOCK_K, A_ACCESS, B_ACCESS, PRECISION, INDEX,
    )  # fmt: skip
    store_tile(c, acc, row, col, end, n, c_row, c_col, INDEX)


@triton.jit(do_not_specialize=["first_program", "groups", "k"])
def gemm_depth_groups(
    a, b, c, offsets, picks, first_program, groups, m, n, k,
    a_row, a_col, b_row, b_col, c_batch, c_row, c_col, offsets_group,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """c[g] = a[:, part g] @ b[part g]. A program owns one tile. Only pointers can mask a group's end."""
    unit = first_program + tl.program_id(0)
    tiles_m = tl.cdiv(m, BLOCK_M)
    tiles_n = tl.cdiv(n, BLOCK_N)
    group = unit // (tiles_m * tiles_n)
    tile_m, tile_n = grouped_tile(unit - group * tiles_m * tiles_n, tiles_m, tiles_n, GROUP)
    row = tile_m * BLOCK_M
    col = tile_n * BLOCK_N
    start = _end(offsets, offsets_group, group - 1, groups, k)
    depth = tl.maximum(_end(offsets, offsets_group, group, groups, k) - start, 0)
    a += start.to(INDEX) * a_col
    if picks is None:
        b += start.to(INDEX) * b_row
    acc = main_loop(
        a, b, 0, row, col, 0, tl.cdiv(depth, BLOCK_K), m, n, depth, 0, a_row, a_col,
        0 if picks is None else picks + start, b_row, b_col,
        BLOCK_M, BLOCK_N, BLOCK_K, "pointers", "pointers" if picks is None else "gathered", PRECISION, INDEX,
    )  # fmt: skip
    store_tile(c + group.to(INDEX) * c_batch, acc, row, col, m, n, c_row, c_col, INDEX)


# The named epilogues, as `finish` hooks of the GEMM template, and their gradients.
#
# `kept`, if given, receives what the activation was applied to, for the backward pass.


@triton.jit
def activation(x):
    """Replaced through `bind_hooks`."""
    return x


@triton.jit
def activate(
    tile, _up, row, col, m, n, kept, kept_row, residual, residual_row, residual_col, _5, _6, _7,
    INDEX: tl.constexpr,
):  # fmt: skip
    """activation(tile) + residual."""
    if kept is not None:
        store_tile(kept, tile, row, col, m, n, kept_row, 1, INDEX)
    return scale_and_add(
        activation(tile), 0, row, col, m, n, residual, 0, residual_row, residual_col, None, None, INDEX
    )


@triton.jit
def open_gate(
    gate, up, row, col, m, n, kept, kept_row, up_bias, up_bias_col, _4, _5, _6, _7, INDEX: tl.constexpr
):
    """activation(gate) * (up + up_bias). The gate has its bias already."""
    up = scale_and_add(up, 0, row, col, m, n, up_bias, 0, None, up_bias_col, None, None, INDEX)
    if kept is not None:
        store_tile(kept, gate, row, col, m, n, kept_row, 1, INDEX)
        store_tile(kept + n, up, row, col, m, n, kept_row, 1, INDEX)
    return activation(gate) * up


@triton.jit
def relu_backward(grad, result):
    return tl.where(result <= 0, 0.0, grad)
