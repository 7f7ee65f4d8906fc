# mypy: allow-untyped-defs, allow-incomplete-defs
"""One step of a matrix product.

PRECISION is `tl.dot`'s; "fp8", "fp8_fast" or "int8" for those operands; or "fp64" or "int64" for sums made
without `tl.dot`.
"""

import triton
import triton.language as tl


@triton.jit
def empty_sum(ROWS: tl.constexpr, COLS: tl.constexpr, PRECISION: tl.constexpr):
    if PRECISION == "fp64":
        acc = tl.zeros((ROWS, COLS), tl.float64)
    elif PRECISION == "int64":
        acc = tl.zeros((ROWS, COLS), tl.int64)
    elif PRECISION == "int8":
        acc = tl.zeros((ROWS, COLS), tl.int32)
    else:
        acc = tl.zeros((ROWS, COLS), tl.float32)
    return acc


@triton.jit
def _nearest_tf32(x):
    """Matrix units drop the last 13 bits, so half of their weight is added first. That could wrap a NaN."""
    return tl.where(x == x, (x.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True), x)


@triton.jit
def dot(x, y, acc, PRECISION: tl.constexpr):
    """`tl.dot`, with TF32 operands rounded as cuBLAS rounds them. Truncated, every product would shrink."""
    if PRECISION == "tf32":
        x = _nearest_tf32(x)
        y = _nearest_tf32(y)
    return tl.dot(x, y, acc, input_precision=PRECISION)


@triton.jit
def add_product(acc, x, y, PRECISION: tl.constexpr):
    if PRECISION == "fp8":
        # Hopper's matrix units keep fewer bits than fp32 has, so each step's sum is added outside them.
        acc = tl.dot(x, y, acc, max_num_imprecise_acc=x.shape[1])
    elif PRECISION == "fp8_fast":
        acc = tl.dot(x, y, acc)
    elif PRECISION == "int8":
        acc = tl.dot(x, y, acc, out_dtype=tl.int32)
    elif acc.dtype == tl.float32:
        acc = dot(x, y, acc, PRECISION)
    else:
        acc += tl.sum(x.to(acc.dtype)[:, :, None] * y.to(acc.dtype)[None, :, :], 1)
    return acc
