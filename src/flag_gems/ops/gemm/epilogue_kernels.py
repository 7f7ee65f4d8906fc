# mypy: allow-untyped-defs, allow-incomplete-defs
"""Epilogues for the GEMM template."""

import triton
import triton.language as tl

from flag_gems.ops.tile.kernels import load_tile, number


@triton.jit
def scale_and_add(
    acc, batch, row, col, m, n, bias, bias_batch, bias_row, bias_col, alpha, beta, INDEX: tl.constexpr
):  # fmt: skip
    """alpha * acc + beta * bias. None stands for a factor of 1, no bias, or a bias that all rows share."""
    if alpha is not None:
        acc *= number(alpha, acc.dtype)
    if bias is not None:
        bias += tl.cast(batch, INDEX) * bias_batch
        if bias_row is None:
            cols = (col + tl.arange(0, acc.shape[1])).to(INDEX)
            term = tl.load(bias + cols * bias_col, cols < n)[None, :]
        else:
            term = load_tile(bias, row, col, m, n, bias_row, bias_col, acc.shape[0], acc.shape[1], INDEX)
        if beta is None:
            acc += term.to(acc.dtype)
        else:
            acc += number(beta, acc.dtype) * term.to(acc.dtype)
    return acc
