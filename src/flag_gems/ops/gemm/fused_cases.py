"""Products with an epilogue, in Llama-3-8B's MLP and BERT's."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense


def _sizes(tiny: bool) -> tuple[int, int, int]:
    return (72, 32, 48) if tiny else (4096, 4096, 14336)


def gemm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width, inner = _sizes(tiny)
    x, hidden = dense((tokens, width), dtype), dense((tokens, inner), dtype)
    up, down, both = (
        dense(shape, dtype, (1, 0)) for shape in ((width, inner), (inner, width), (width, 2 * inner))
    )
    yield Case("swiglu training", (x, both, None, None, "swiglu", dtype, True, None))
    yield Case("residual", (hidden, down, None, x, None, dtype, False, None))
    yield Case("gelu training", (x, up, dense((inner,), dtype), None, "gelu", dtype, True, None))
    yield Case("relu", (x, up, dense((inner,), dtype), None, "relu", dtype, False, None))


def epilogue_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, _, inner = _sizes(tiny)
    grad = dense((tokens, inner), dtype)
    yield Case("swiglu", (grad, dense((tokens, 2 * inner), dtype), "swiglu", dtype))
    yield Case("relu", (grad, grad, "relu", dtype))


def gated_gemm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width, inner = _sizes(tiny)
    weight = dense((inner, width), dtype)
    for rows in (tokens, 16):
        yield Case(
            f"SwiGLU {rows} rows", (dense((1, rows, width), dtype), weight, weight, None, None, "silu")
        )
