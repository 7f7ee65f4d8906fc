# mypy: allow-untyped-defs, allow-incomplete-defs
"""The experts' matmuls in FP8, where `offsets` holds the end of each expert's places.

For a weight's gradient, both operands are transposed first. Each expert's places then start a new tile, and
zeros fill its last one.
"""

import triton
import triton.language as tl

from flag_gems.ops.fp8.transpose_kernels import TILE, first_tile, picked, rescaled_transpose
from flag_gems.ops.gemm.kernels import locate_group_tile
from flag_gems.ops.quantized.matmul_kernels import line_scales
from flag_gems.templates.gemm_kernels import locate_tile, main_loop, picked_rows, store_result
from flag_gems.templates.tile_kernels import store_tile


@triton.jit(do_not_specialize=["first_program", "groups", "m", "tiles_m", "steps"])
def scaled_row_groups(
    a, b, c, a_scales, b_scales, bias, offsets, picks, first_program, groups, m, n, k, tiles_m, steps,
    a_row, a_col, b_batch, b_row, b_col, c_row, c_col, offsets_group,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    A_ACCESS: tl.constexpr, B_ACCESS: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """c[rows of g] = a[rows of g] @ b[g] * scales + bias[g], with zeros after the last group."""
    group, row, col, end, steps = locate_group_tile(
        offsets, offsets_group, first_program + tl.program_id(0), groups, m, n, tiles_m, steps,
        BLOCK_M, BLOCK_N, GROUP,
    )  # fmt: skip
    # The places after the last group have no picks.
    last = tl.where(group < groups, end, 0)
    acc = main_loop(
        a if picks is None else picked_rows(a, picks, row, last, a_row, BLOCK_M, INDEX), b,
        group, row, col, 0, steps, end, n, k, 0, a_row if picks is None else 0, a_col, b_batch, b_row, b_col,
        BLOCK_M, BLOCK_N, BLOCK_K, A_ACCESS, B_ACCESS, PRECISION, INDEX,
    )  # fmt: skip
    places = row + tl.arange(0, BLOCK_M)
    acc *= tl.load(a_scales + picked(picks, places, places < last), places < last, other=0)[:, None]
    acc *= line_scales(b_scales + group * n, col, n, 1, group < groups, BLOCK_N)[None, :]
    if bias is not None:
        acc += line_scales(bias + group * n, col, n, 1, group < groups, BLOCK_N)[None, :]
    store_tile(c, acc, row, col, end, n, c_row, c_col, INDEX)


@triton.jit
def _start(offsets, group):
    return tl.load(offsets + (group - 1), group > 0, other=0)


@triton.jit(do_not_specialize=["first_program", "groups", "slots", "tiles"])
def transpose_places(
    x, picks, factors, offsets, out, first_program, groups, slots, tiles, cols, x_row, out_row,
    INDEX: tl.constexpr,
):  # fmt: skip
    """A program owns one tile."""
    group, row, col, end, steps = locate_group_tile(
        offsets, 1, first_program + tl.program_id(0), groups, slots, cols, tiles, 1, TILE, TILE, 8
    )
    if steps > 0:
        start = _start(offsets, group)
        tile = first_tile(start, group) + (row - start) // TILE
        values = rescaled_transpose(x, picks, factors, tile, row, end, col, cols, x_row, INDEX)
        store_tile(out, values, col, tile * TILE, cols, None, out_row, 1, INDEX)


@triton.jit(do_not_specialize=["first_program"])
def scaled_depth_groups(
    a, b, c, common, offsets, first_program, m, n, a_row, a_col, b_row, b_col, c_batch, c_row, c_col,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    A_ACCESS: tl.constexpr, B_ACCESS: tl.constexpr, C_ACCESS: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """c[g] = a[:, tiles of g] @ b[tiles of g] * common[g]^2. A program owns one tile of c."""
    group, row, col = locate_tile(first_program + tl.program_id(0), m, n, GROUP, BLOCK_M, BLOCK_N)
    start = _start(offsets, group)
    first_step, steps = (
        first_tile(start, group) * (TILE // BLOCK_K),
        tl.cdiv(tl.load(offsets + group) - start, BLOCK_K),
    )
    acc = main_loop(
        a, b, 0, row, col, first_step, steps, m, n, None, 0, a_row, a_col, 0, b_row, b_col,
        BLOCK_M, BLOCK_N, BLOCK_K, A_ACCESS, B_ACCESS, PRECISION, INDEX,
    )  # fmt: skip
    scale = tl.load(common + group)
    store_result(c, acc * scale * scale, group, row, col, m, n, c_batch, c_row, c_col, C_ACCESS, INDEX)
