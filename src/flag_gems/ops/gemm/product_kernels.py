# mypy: allow-untyped-defs, allow-incomplete-defs
"""One step of a matrix product. PRECISION is `tl.dot`'s, or "fp64" or "int64" for sums made without it."""

import triton
import triton.language as tl


@triton.jit
def empty_sum(ROWS: tl.constexpr, COLS: tl.constexpr, PRECISION: tl.constexpr):
    if PRECISION == "fp64":
        acc = tl.zeros((ROWS, COLS), tl.float64)
    elif PRECISION == "int64":
        acc = tl.zeros((ROWS, COLS), tl.int64)
    else:
        acc = tl.zeros((ROWS, COLS), tl.float32)
    return acc


@triton.jit
def add_product(acc, x, y, PRECISION: tl.constexpr):
    if acc.dtype == tl.float32:
        acc = tl.dot(x, y, acc, input_precision=PRECISION)
    else:
        acc += tl.sum(x.to(acc.dtype)[:, :, None] * y.to(acc.dtype)[None, :, :], 1)
    return acc
