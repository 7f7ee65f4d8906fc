"""The router and the experts at real models' shapes."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

# Qwen3-30B-A3B and Mixtral-8x7B, on a prompt and while decoding.

dense = TensorSpec.dense


def topk_softmax(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens = 6 if tiny else 16384
    yield Case("8 of 128", (dense((tokens, 128), dtype), 8, True))
    yield Case("2 of 8", (dense((tokens, 8), dtype), 2, False))


def moe_sum(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield Case("8 of 2048", (dense((6, 8, 40) if tiny else (8192, 8, 2048), dtype),))


def align_blocks(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for tokens, experts, block in [(9, 12, 4)] if tiny else [(32, 128, 16), (8192, 128, 128)]:
        length = tokens * 8 + experts * (block - 1)
        sizes = experts, block, None, length, -(-length // block)
        yield Case(f"{tokens} tokens", (dense((tokens, 8), torch.int32), *sizes))


def _case(label: str, dtype: torch.dtype, tokens: int, k: int, experts: int, width: int, inner: int) -> Case:
    matrices = dense((experts, 2 * inner, width), dtype), dense((experts, width, inner), dtype)
    routing = dense((tokens, k), torch.float32), dense((tokens, k), torch.int32)
    return Case(label, (dense((tokens, width), dtype), *matrices, *routing, None, "silu", False))


def fused_experts(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    if tiny:
        yield _case("tiny", dtype, 12, 2, 3, 32, 16)
    else:
        yield _case("Qwen3 decoding", dtype, 32, 8, 128, 2048, 768)
        yield _case("Mixtral prompt", dtype, 4096, 2, 8, 4096, 14336)


def trained_experts(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    yield (
        _case("tiny", dtype, 12, 2, 3, 32, 16)
        if tiny
        else _case("Qwen3 training", dtype, 8192, 8, 128, 2048, 768)
    )


def trained_experts_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for case in trained_experts(dtype, tiny):
        x, w1, _, _, ids, *_ = case.args
        yield Case(case.label, (x, dense((ids.numel, w1.shape[1]), dtype), [True] * 3, *case.args))


def biased_experts(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    sizes = (12, 2, 3, 32, 16) if tiny else (8192, 4, 32, 2880, 2880)
    x, w1, w2, *routing = _case("", dtype, *sizes).args[:5]
    stored = (dense((w.shape[0], w.shape[2], w.shape[1]), dtype).transpose(1, 2) for w in (w1, w2))
    gate = "silu", True, 1.702, 7.0
    yield Case("tiny" if tiny else "gpt-oss-20b", (x, *stored, *routing, dense(w1.shape[:2], dtype), *gate))


def biased_experts_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for case in biased_experts(dtype, tiny):
        x, w1, _, _, ids, *_ = case.args
        yield Case(case.label, (x, dense((ids.numel, w1.shape[1]), dtype), [True] * 4, *case.args))
