"""The gate at real models' shapes."""

import functools
from collections.abc import Callable, Iterator

import torch

from flag_gems.runtime.registry import Case
from flag_gems.runtime.specs import TensorSpec

# Llama-3.2-1B's MLP on 16K tokens, and halves of one projection as Phi-3 and Mixtral make them.


def gated(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width = (6, 48) if tiny else (16384, 8192)
    x, half = TensorSpec.dense((tokens, width), dtype), TensorSpec((tokens, width), (2 * width, 1), dtype)
    yield Case("SwiGLU", (x, x, "silu"))
    yield Case("SwiGLU halves", (half, half, "silu"))
    yield Case("GeGLU", (x, x, "gelu"))
    yield Case("GeGLU tanh", (x, x, "gelu_tanh"))


def clamped_gated(dtype: torch.dtype, tiny: bool = False) -> Iterator[Case]:
    tokens, width = (6, 48) if tiny else (16384, 2880)
    x, every_other = (
        TensorSpec.dense((tokens, width), dtype),
        TensorSpec((tokens, width), (2 * width, 2), dtype),
    )
    limit = 1.0 if tiny else 7.0
    yield Case("SwiGLU", (x, x, "silu", 1.0, limit, -limit, limit, 0.0))
    yield Case("gpt-oss", (every_other, every_other, "silu", 1.702, limit, -limit, limit, 1.0))


def _backward(
    forward: Callable[..., Iterator[Case]], dtype: torch.dtype, tiny: bool = False
) -> Iterator[Case]:
    for case in forward(dtype, tiny):
        yield Case(case.label, (TensorSpec.dense(case.args[0].shape, dtype), *case.args))


gated_backward = functools.partial(_backward, gated)
clamped_gated_backward = functools.partial(_backward, clamped_gated)
