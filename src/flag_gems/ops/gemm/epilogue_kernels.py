# mypy: allow-untyped-defs, allow-incomplete-defs
"""The named epilogues, as `finish` hooks of the GEMM template, and their gradients.

`kept`, if given, receives what the activation was applied to, for the backward pass.
"""

import triton
import triton.language as tl

from flag_gems.templates.gemm_kernels import scale_and_add
from flag_gems.templates.tile_kernels import store_tile


@triton.jit
def activation(x):
    """Replaced through `bind_hooks`."""
    return x


@triton.jit
def gelu_for_halves(x):
    """GELU in half of `erf`'s instructions, which no matmul overlaps.

    The polynomial is a minimax fit of log2 of the normal's tail, within 4e-6 of the tail up to 5.5, and
    falls on from there. That is far inside a half type's rounding.
    """
    t = tl.abs(x)
    fit = -0.00091687243 + t * (5.9744741e-05 - t * 1.7351561e-06)
    fit = -1.1512099 + t * (-0.4585619 + t * (-0.053861063 + t * (0.0084572838 + t * fit)))
    tail = tl.exp2(t * fit - 1)
    return x * tl.where(x < 0, tail, 1 - tail)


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
