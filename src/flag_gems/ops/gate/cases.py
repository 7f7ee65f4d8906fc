"""Llama-3.2-1B's MLP on 16K tokens, and halves of one projection as Phi-3 and Mixtral make them."""

from collections.abc import Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec


def gated(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width = (6, 48) if tiny else (16384, 8192)
    x, half = TensorSpec.dense((tokens, width), dtype), TensorSpec((tokens, width), (2 * width, 1), dtype)
    yield Case("SwiGLU", (x, x, "silu"))
    yield Case("SwiGLU halves", (half, half, "silu"))
    yield Case("GeGLU", (x, x, "gelu"))
    yield Case("GeGLU tanh", (x, x, "gelu_tanh"))


def gated_backward(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    for case in gated(dtype, tiny):
        yield Case(case.label, (TensorSpec.dense(case.args[0].shape, dtype), *case.args))
