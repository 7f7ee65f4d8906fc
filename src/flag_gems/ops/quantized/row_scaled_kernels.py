# mypy: allow-untyped-defs, allow-incomplete-defs
"""An FP8 matmul with a scale for each row and column, which also adds a 16-bit adapter."""

import triton
import triton.language as tl

from flag_gems.ops.quantized.matmul_kernels import line_scales
from flag_gems.templates.gemm_kernels import locate_tile, main_loop, scale_and_add, store_result
from flag_gems.templates.tile_kernels import load_tile


@triton.jit(do_not_specialize=["units", "steps"])
def gemm_row_scaled(
    a, b, c, scale_a, scale_b, hidden, up, extra, m, n, units, steps,
    hidden_stride, up_stride, c_batch, c_row, c_col, extra_row, extra_col,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
    RANK: tl.constexpr, BLOCK_RANK: tl.constexpr, UP_TRANSPOSED: tl.constexpr,
    A_ACCESS: tl.constexpr, B_ACCESS: tl.constexpr, C_ACCESS: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """c = a @ b * scale_a * scale_b + hidden @ up + extra. A program takes every `num_programs`th tile of c.

    With a second matmul in a flattened loop, ptxas would wait after every matrix instruction, so the loops
    stay nested. The adapter's strides count vectors of 8, which tells Triton that its rows are aligned.
    """
    getattr(tl, "assume")(steps > 0)  # noqa: B009
    for unit in tl.range(tl.program_id(0), units, tl.num_programs(0), disable_licm=True):
        _matrix, row, col = locate_tile(unit, m, n, GROUP, BLOCK_M, BLOCK_N)
        # Asked for now, the scales arrive while the matrix units work.
        left = line_scales(scale_a, row, m, 1, True, BLOCK_M)
        if scale_b is not None:
            right = line_scales(scale_b, col, n, 1, True, BLOCK_N)
        acc = main_loop(
            a, b, 0, row, col, 0, steps, m, n, None, 0, None, None, 0, None, None,
            BLOCK_M, BLOCK_N, BLOCK_K, A_ACCESS, B_ACCESS, PRECISION, INDEX,
        )  # fmt: skip
        x = load_tile(hidden, row, 0, m, RANK, hidden_stride * 8, 1, BLOCK_M, BLOCK_RANK, INDEX)
        if UP_TRANSPOSED:
            y = load_tile(up, 0, col, RANK, n, 1, up_stride * 8, BLOCK_RANK, BLOCK_N, INDEX)
        else:
            y = load_tile(up, 0, col, RANK, n, up_stride * 8, 1, BLOCK_RANK, BLOCK_N, INDEX)
        acc *= left[:, None]
        if scale_b is not None:
            acc *= right[None, :]
        acc = tl.dot(x, y, acc)
        acc = scale_and_add(acc, 0, row, col, m, n, extra, 0, extra_row, extra_col, None, None, INDEX)
        store_result(c, acc, 0, row, col, m, n, c_batch, c_row, c_col, C_ACCESS, INDEX)
