"""Qwen3-30B-A3B and Mixtral-8x7B, on a prompt and while decoding."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

dense = TensorSpec.dense


def topk_softmax(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens = 6 if tiny else 16384
    yield Case("8 of 128", (dense((tokens, 128), dtype), 8, True))
    yield Case("2 of 8", (dense((tokens, 8), dtype), 2, False))


def fused_experts(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    def case(label: str, tokens: int, k: int, experts: int, width: int, inner: int) -> Case:
        matrices = dense((experts, 2 * inner, width), dtype), dense((experts, width, inner), dtype)
        routing = dense((tokens, k), torch.float32), dense((tokens, k), torch.int32)
        return Case(label, (dense((tokens, width), dtype), *matrices, *routing, None, "silu", False))

    if tiny:
        yield case("tiny", 12, 2, 3, 32, 16)
    else:
        yield case("Qwen3 decoding", 32, 8, 128, 2048, 768)
        yield case("Mixtral prompt", 4096, 2, 8, 4096, 14336)
