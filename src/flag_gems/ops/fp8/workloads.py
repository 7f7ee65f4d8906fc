"""The calls of Llama-3-8B's layers on 4,096 tokens, and of Qwen3-30B-A3B's and gpt-oss's experts."""

import functools
from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense
_quantizing = functools.partial(Case, result_dtype=torch.float8_e4m3fn)
_CLAMP = [1.702, 7.0, -7.0, 7.0, 1.0]


def _rows(*shape: int) -> tuple[TensorSpec, TensorSpec]:
    return dense(shape, torch.float8_e4m3fn), dense((*shape[:-1], 1), torch.float32)


def _sizes(tiny: bool) -> tuple[int, int, int]:
    return (20, 48, 80) if tiny else (4096, 4096, 14336)


def fp8_norm(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width, _ = _sizes(tiny)
    x, weight = dense((tokens, width), dtype), dense((width,), dtype)
    yield _quantizing("RMSNorm residual", (x, x, weight, None, 1e-5, False, True, dtype, True, True))
    yield _quantizing("LayerNorm", (x, None, weight, weight, 1e-5, True, False, dtype, True, False))


def fp8_norm_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width, _ = _sizes(tiny)
    x, weight, rstd = dense((tokens, width), dtype), dense((width,), dtype), dense((tokens, 1), torch.float32)
    yield _quantizing("RMSNorm residual", (x, x, x, weight, None, None, rstd, [True, False], True))
    yield _quantizing("LayerNorm", (x, None, x, weight, weight, rstd, rstd, [True, True], True))


def _gates(tiny: bool) -> Iterator[tuple[str, int, int, list[float], bool]]:
    """A label, the tokens, the width, the clamp, and whether the next layer has an adapter."""
    tokens, _, width = _sizes(tiny)
    yield "SwiGLU LoRA", tokens, width, [], True
    yield "SwiGLU full", tokens, width if tiny else 8192, [], False
    yield "clamped wide", tokens, 2 * width, _CLAMP, True


def fp8_gated(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, tokens, width, clamp, has_adapter in _gates(tiny):
        x = dense((tokens, width), dtype)
        yield _quantizing(label, (x, x, "silu", clamp, has_adapter, True))


def fp8_gated_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, tokens, width, clamp, has_adapter in _gates(tiny):
        wanted = [True, has_adapter, not has_adapter]
        yield Case(label, (dense((tokens, width), dtype), *_rows(tokens, 2 * width), "silu", clamp, wanted))


def fp8_transpose(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width, inner = _sizes(tiny)
    yield Case("weight", (*_rows(inner, width), None, None))
    yield Case("weight gradient", (*_rows(tokens - 3, inner), *_rows(tokens - 3, width)))


def _layers(tiny: bool) -> Iterator[tuple[str, int, int, int, int, int]]:
    """A label, the tokens, the experts, each token's choices, and the two widths."""
    yield ("Qwen3-30B-A3B", 10, 3, 2, 32, 16) if tiny else ("Qwen3-30B-A3B", 8192, 128, 8, 2048, 768)
    yield ("gpt-oss", 10, 3, 2, 32, 16) if tiny else ("gpt-oss", 8192, 32, 4, 2880, 2880)


def fp8_experts(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, tokens, experts, k, width, inner in _layers(tiny):
        is_oss = label == "gpt-oss"
        matrices = *_rows(tokens, width), *_rows(experts, 2 * inner, width), *_rows(experts, width, inner)
        routes = dense((tokens, k), dtype), dense((tokens, k), torch.int64)
        bias = dense((experts, 2 * inner), dtype) if is_oss else None
        yield Case(label, (*matrices, *routes, bias, "silu", _CLAMP * is_oss, is_oss, dtype, True))


def fp8_experts_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for label, tokens, experts, k, width, inner in _layers(tiny):
        is_oss = label == "gpt-oss"
        matrices = *_rows(tokens, width) * 2, *_rows(experts, width, 2 * inner), *_rows(experts, inner, width)
        saved = *_rows(tokens * k, 2 * inner), dense((tokens, k), dtype), dense((tokens, k), torch.int64)
        options = "silu", _CLAMP * is_oss, is_oss, is_oss, dtype, dtype, [True, is_oss]
        yield Case(label, (*matrices, *saved, *options))
