# mypy: allow-untyped-defs, allow-incomplete-defs
"""Batches of matmuls so small that one would leave nearly all of a matrix unit's tile empty."""

from typing import Any, NamedTuple

import triton.language as tl

from flag_gems.runtime.triton_adapter.groups import jit_with_groups
from flag_gems.templates.tile_kernels import number


class Matrices(NamedTuple):
    """The sizes are constants, so that the compiler can tell which elements are adjacent."""

    base: Any
    BATCH_STRIDE: tl.constexpr
    ROW_STRIDE: tl.constexpr
    COL_STRIDE: tl.constexpr
    ROWS: tl.constexpr
    COLS: tl.constexpr


@jit_with_groups
def _elements(x: Matrices, batch, live, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    row = tl.arange(0, HEIGHT).to(batch.dtype)[None, :, None]
    col = tl.arange(0, WIDTH).to(batch.dtype)[None, None, :]
    pointers = x.base + (batch * x.BATCH_STRIDE + row * x.ROW_STRIDE + col * x.COL_STRIDE)
    return pointers, live & (row < x.ROWS) & (col < x.COLS)


@jit_with_groups
def _load(x: Matrices, batch, live, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    pointers, inside = _elements(x, batch, live, HEIGHT, WIDTH)
    return tl.load(pointers, inside, other=0).to(tl.float32)


@jit_with_groups(do_not_specialize=["batches", "first_program"])
def tiny_matmuls(
    a: Matrices, b: Matrices, c: Matrices, bias: Matrices, alpha, beta, batches, first_program,
    BATCHES: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """c = alpha * a @ b + beta * bias, where None stands for 1 or for no bias. A program owns BATCHES."""
    batch = ((first_program + tl.program_id(0)).to(INDEX) * BATCHES + tl.arange(0, BATCHES))[:, None, None]
    live = batch < batches
    x = _load(a, batch, live, M, K)
    y = _load(b, batch, live, K, N)
    acc = tl.sum(x[:, :, :, None] * y[:, None, :, :], 2)
    if alpha is not None:
        acc *= number(alpha, tl.float32)
    if bias.base is not None:
        term = _load(bias, batch, live, M, N)
        acc += term if beta is None else number(beta, tl.float32) * term
    pointers, inside = _elements(c, batch, live, M, N)
    tl.store(pointers, acc.to(c.base.dtype.element_ty), inside)
