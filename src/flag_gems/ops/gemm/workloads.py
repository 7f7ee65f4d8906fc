"""Matmuls at real models' shapes."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

# Matmuls at real models' shapes.

dense = TensorSpec.dense

# Llama-3-8B: (inputs, outputs).
_LINEAR = {
    "q": (4096, 4096),
    "kv": (4096, 1024),
    "up": (4096, 14336),
    "down": (14336, 4096),
    "head": (4096, 128256),
}


def mm(dtype: torch.dtype) -> Iterator[Case]:
    for name, (inputs, outputs) in _LINEAR.items():
        weight = dense((outputs, inputs), dtype)
        for tokens in (4096, 16384):
            x, grad = dense((tokens, inputs), dtype), dense((tokens, outputs), dtype)
            yield Case(f"{name} {tokens} forward", (x, weight.transpose(0, 1)))
            yield Case(f"{name} {tokens} input gradient", (grad, weight))
            yield Case(f"{name} {tokens} weight gradient", (grad.transpose(0, 1), x))
        for rows in (1, 16, 64):
            yield Case(f"{name} {rows} rows", (dense((rows, inputs), dtype), weight.transpose(0, 1)))
    for size in (2048, 4096, 8192):
        yield Case(f"square {size}", (dense((size, size), dtype),) * 2)
    square = dense((4096, 4096), dtype, order=(1, 0))
    yield Case("square 4096 both transposed", (square, square))
    grad, x = dense((16384, 512), dtype), dense((16384, 2048), dtype)
    yield Case("1B kv weight gradient", (grad.transpose(0, 1), x))
    x, weight, grad = (dense(shape, dtype) for shape in ((8192, 768), (50257, 768), (8192, 50257)))
    yield Case("gpt-2 head forward", (x, weight.transpose(0, 1)))
    yield Case("gpt-2 head input gradient", (grad, weight))
    yield Case("gpt-2 head weight gradient", (grad.transpose(0, 1), x))
    yield Case("long k", (dense((256, 65536), dtype, order=(1, 0)), dense((65536, 256), dtype)))


def addmm(dtype: torch.dtype) -> Iterator[Case]:
    for label, tokens, inputs, outputs in (
        ("bert up", 16384, 1024, 4096),
        ("qwen2 q 16 rows", 16, 3584, 3584),
    ):
        x, weight = dense((tokens, inputs), dtype), dense((inputs, outputs), dtype, order=(1, 0))
        yield Case(label, (dense((outputs,), dtype), x, weight))
    yield Case("residual 4096", (dense((4096, 4096), dtype),) * 3)


def bmm(dtype: torch.dtype) -> Iterator[Case]:
    yield Case("scores", (dense((64, 1024, 128), dtype), dense((64, 128, 1024), dtype, order=(0, 2, 1))))
    yield Case("experts", (dense((8, 1024, 4096), dtype), dense((8, 4096, 14336), dtype)))
    yield Case("vit values", (dense((768, 197, 197), dtype), dense((768, 197, 64), dtype)))
    yield Case("transforms", (dense((2**21, 4, 4), dtype),) * 2)


def grouped_mm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    experts, tokens, inputs, outputs = (3, 40, 32, 48) if tiny else (8, 8192, 4096, 14336)
    x, grad = dense((tokens, inputs), dtype), dense((tokens, outputs), dtype)
    weight, offsets = dense((experts, outputs, inputs), dtype), dense((experts,), torch.int32)
    yield Case("mixtral up forward", (x, weight.transpose(1, 2), offsets))
    yield Case("mixtral up weight gradient", (grad.transpose(0, 1), x, offsets))
    if not tiny:
        yield Case("mixtral up 32 rows", (dense((32, inputs), dtype), weight.transpose(1, 2), offsets))


def baddbmm(dtype: torch.dtype) -> Iterator[Case]:
    q, k = dense((64, 1024, 128), dtype), dense((64, 128, 1024), dtype, order=(0, 2, 1))
    yield Case("alibi scores", (dense((64, 1, 1024), dtype), q, k), {"alpha": 128**-0.5})


# Matmuls with an epilogue, in Llama-3-8B's MLP and BERT's.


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
